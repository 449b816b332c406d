"""Views, such as reshape and transpose, which move no data; and broadcasting and concatenation."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from numpy.typing import DTypeLike

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.derived import MAX_HOST_ELEMENTS
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Axes,
    Join,
    Map,
    Tensor,
    View,
    axes_of,
    compute,
    copy,
    index_of,
    reads_only_weights,
    view,
)

_MAX_COORDINATES = 4
"""A concatenation of up to so many constant index tensors is inlined, and not stored."""


def describe(shape: Iterable[Size]) -> str:
    return str([ix.evaluate(size) for size in shape])


def expect(what: str, x: Tensor, shape: Sequence[Size]) -> None:
    if x.rank != len(shape) or not all(map(ix.same, x.shape, shape)):
        raise ValueError(f"{what} must have the shape {describe(shape)}, not {describe(x.shape)}")


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def replaced(items: Sequence[Size], axis: int, *new: Size) -> Shape:
    return (*items[:axis], *new, *items[axis + 1 :])


def full(shape: Iterable[Size], value: float, dtype: DTypeLike) -> Tensor:
    return view(shape, lambda _: ex.literal(value, dtype), dtype)


def scalar(x: Tensor) -> Expr:
    if not ix.same(x.size, 1):
        raise ValueError(f"it needs one value, not a tensor of {describe(x.shape)}")
    return x[(0,) * x.rank]


def stored_like(x: Tensor, model: Tensor) -> Map:
    """`x` computed once, with its axes in the order that those of `model` have in memory."""
    return copy(x, order=copy(model).order)


def positions(shape: Shape, axis: int) -> Tensor:
    """Each element's own position along the axis."""
    return view(shape, lambda i: ex.number(i[axis]))


def reshape(x: Tensor, shape: Iterable[Size]) -> Tensor:
    new = tuple(map(ix.extent, shape))
    if not ix.same(x.size, ix.product(new)):
        raise ValueError(f"cannot reshape {describe(x.shape)} to {describe(new)}")
    if x.size == 0:
        return full(new, 0, x.dtype)
    if new == x.shape:
        return x
    if len(new) == x.rank and sum(a != b for a, b in zip(new, x.shape, strict=True)) == 1:
        return view(new, x.__getitem__, x.dtype)  # one size in another form, which needs no division
    return view(new, lambda i: x[ix.unflatten(ix.flatten(i, new), x.shape)], x.dtype)


def transpose(x: Tensor, permutation: Sequence[int]) -> Tensor:
    if sorted(permutation) != list(range(x.rank)):
        raise ValueError(f"{list(permutation)} is not an order of {x.rank} axes")
    inverse = [permutation.index(axis) for axis in range(x.rank)]
    return view([x.shape[axis] for axis in permutation], lambda i: x[[i[axis] for axis in inverse]], x.dtype)


def narrow(x: Tensor, axis: int, start: Size, length: Size, step: Size = 1) -> Tensor:
    if length == x.shape[axis] and step == 1:
        return x
    return view(
        replaced(x.shape, axis, length), lambda i: x[replaced(i, axis, start + i[axis] * step)], x.dtype
    )


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Of sizes that are equal but written differently, the first is taken."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        size: Size = 1
        for other in sizes:
            if size == 1 or (other != 1 and not ix.same(size, other) and ix.same(size, 1)):
                size = other
            elif other != 1 and not ix.same(size, other) and not ix.same(other, 1):
                raise ValueError(f"cannot broadcast {' with '.join(map(describe, shapes))}")
        result.append(size)
    return tuple(reversed(result))


def broadcast_at(x: Tensor, index: Sequence[Size], shape: Shape) -> Expr:
    """The element of `x` at that index of the shape that it is broadcast to."""
    skipped = len(shape) - x.rank
    if skipped < 0 or not all(map(ix.same, broadcast_shapes(shape, x.shape), shape)):
        raise ValueError(f"cannot broadcast {describe(x.shape)} to {describe(shape)}")
    axes = zip(index[skipped:], x.shape, shape[skipped:], strict=True)
    return x[[i if own != 1 and ix.same(own, size) else 0 for i, own, size in axes]]


def _recency(x: Tensor) -> tuple[float, float]:
    """A view is as new as what it reads, unless it enlarges that, since then it cannot fuse with it."""
    sources = x.sources if isinstance(x, View) else (x,)
    serials = (source.serial for source in sources if ix.evaluate(source.size) >= ix.evaluate(x.size))
    return max(serials, default=-1), x.serial


def elementwise(function: Callable[..., Expr], *operands: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """`function` of the operands, broadcast together. A float16 result stays float16."""
    # The newest operand's form of each size is used, so that the result can fuse with it.
    shape = broadcast_shapes(*(x.shape for x in sorted(operands, key=_recency, reverse=True)))
    axes = axes_of(shape)
    expr = function(*(broadcast_at(x, index_of(axes), shape) for x in operands))
    if dtype is None and expr.dtype == ex.FLOAT32 and any(x.dtype == ex.FLOAT16 for x in operands):
        dtype = ex.FLOAT16
    if reads_only_weights(expr):
        return View(axes, expr, dtype)
    # Along an axis where nothing changes, as in an expanded mask, one element is computed.
    varying = tuple(axis if axis in expr.variables or axis.extent in (0, 1) else Variable(1) for axis in axes)
    # Likewise for each group of repeated heads. They are a batch axis of a matmul, which can read a view.
    expr, heads, head = without_repeats(expr, varying[1:2] if len(axes) == 4 else ())
    own, index = list(varying), list(index_of(varying))
    own[1 : 1 + len(heads)], index[1 : 1 + len(heads)] = heads, head
    result = Map(tuple(own), expr, dtype)
    return result if result.axes == axes else View(axes, result[index], result.dtype)


def without_repeats(expr: Expr, axes: Axes) -> tuple[Expr, Axes, Shape]:
    """The expression over axes that count only its distinct values, those axes, and the index along them.

    Neighbours along an axis are the same if the expression knows only a quotient of it, as of grouped heads.
    """
    own, index = list(axes), list(index_of(axes))
    for position, axis in enumerate(axes):
        if isinstance(axis.extent, int) and (times := _divisor(expr, axis)) and axis.extent % times == 0:
            group, member = axes_of([axis.extent // times, times])
            if (
                member
                not in (by_group := ex.substitute(expr, {axis: ix.position((group, member))})).variables
            ):
                expr, own[position], index[position] = by_group, group, axis.index // times
    return expr, tuple(own), tuple(index)


def _divisor(expr: Expr, axis: Variable) -> int | None:
    """What the expression's indices divide the axis by."""
    indices = (i for load in ex.loads_in(expr) for i in load.index if isinstance(i, ix.Index))
    quotients = (
        a for i in indices for a in i.atoms if isinstance(a, ix.Quotient) and a.numerator == axis.index
    )
    return min((a.divisor for a in quotients if isinstance(a.divisor, int)), default=None)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A scalar or a vector, shaped to broadcast along one axis."""
    return reshape(vector, replaced((1,) * rank, axis, vector.size) if vector.size != 1 else ())


def _is_known_index(x: Tensor) -> bool:
    return x.dtype == ex.INT64 and reads_only_weights(x[index_of(axes_of(x.shape))])


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    for part in parts:
        others = zip(replaced(part.shape, axis), replaced(first.shape, axis), strict=False)
        if (part.rank, part.dtype) != (first.rank, first.dtype) or not all(
            itertools.starmap(ix.same, others)
        ):
            raise ValueError(f"cannot join {describe(first.shape)} and {describe(part.shape)} on axis {axis}")
    parts = [part for part in parts if part.shape[axis] != 0]
    if len(parts) < 2:
        return parts[0] if parts else first
    *starts, length = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    shape = replaced(first.shape, axis, length)
    is_small = isinstance(size := ix.product(shape), int) and size <= MAX_HOST_ELEMENTS
    if not (is_small or (len(parts) <= _MAX_COORDINATES and all(map(_is_known_index, parts)))):
        offsets = [replaced((0,) * first.rank, axis, start) for start in starts]
        return Join(shape, first.dtype, list(zip(map(copy, parts), offsets, strict=True)))

    def element(index: Shape) -> Expr:
        value = ex.literal(0, first.dtype)
        for part, start in zip(parts, starts, strict=True):
            inside = ex.within(index[axis] - start, part.shape[axis])
            value = ex.masked(inside, part[replaced(index, axis, index[axis] - start)], value)
        return value

    return compute(shape, element, first.dtype)
