"""Indices in loop nests: strides, and flattening and unflattening in row-major order."""

from collections.abc import Iterable, Sequence

from clinfer_server.backends.opencl.compiler.ir.index.algebra import (
    Shape,
    Size,
    Variable,
    polynomial,
    product,
    terms,
)


def stride_of(size: Size, variable: Variable) -> Size | None:
    """How far the size moves for each step of the variable; None if that is not the same everywhere."""
    steps = []
    for monomial, coefficient in terms(size).items():
        if any(variable in atom.variables for atom in monomial):
            if [atom for atom in monomial if not atom.on_host] != [variable]:
                return None
            steps.append((tuple(atom for atom in monomial if atom.on_host), coefficient))
    return polynomial(steps)


def continues(size: Size, outer: Variable, inner: Variable) -> bool:
    """Whether the size is contiguous across the two loops, so that they can be merged."""
    stride = stride_of(size, inner)
    return stride is not None and stride_of(size, outer) == stride * inner.extent


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    flat: Size = 0
    for coordinate, size in zip(index, shape, strict=True):
        flat = flat * size + coordinate
    return flat


def unflatten(flat: Size, shape: Sequence[Size]) -> Shape:
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(flat % size)
        flat //= size
    return (flat, *reversed(coordinates)) if shape else ()


def unflatten_loops(flat: Size, variables: Sequence[Variable]) -> dict[Variable, Size]:
    """Each nested loop's counter, given the counter of the one loop that they are merged into."""
    return dict(zip(variables, unflatten(flat, [v.extent for v in variables]), strict=True))


def count(loops: Iterable[Variable]) -> Size:
    return product(loop.extent for loop in loops)


def position(loops: Sequence[Variable]) -> Size:
    """The nested loops' counters, flattened."""
    return flatten([loop.index for loop in loops], [loop.extent for loop in loops])
