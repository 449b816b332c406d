"""Input shapes, where a model leaves sizes open."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from clinfer.descriptions import Shape
from clinfer.errors import InvalidModelError
from clinfer.tensor_info import Dimension, TensorInfo, shape_text, type_text


def guess_shape(info: TensorInfo, size: int = 1, last_only: bool = False) -> Shape:
    """An open first axis is taken for a batch of 1, and other open axes get `size`."""
    shape = (None,) if info.shape is None else info.shape
    first_sized = max(len(shape) - 1 if last_only else 1, 1)
    return tuple(
        fixed if isinstance(fixed, int) else size if axis >= first_sized else 1
        for axis, fixed in enumerate(shape)
    )


def narrowed(tensor: TensorInfo, inputs: Iterable[TensorInfo], given: Mapping[str, Shape]) -> TensorInfo:
    """The input with its given shape, or else with the sizes that it shares by name with given inputs."""
    named = named_sizes((other, given.get(other.name)) for other in inputs)
    shared = tensor.shape and tuple(named.get(s, s) if isinstance(s, str) else s for s in tensor.shape)
    return replace(tensor, shape=given.get(tensor.name, shared))


def named_sizes(given: Iterable[tuple[TensorInfo, Sequence[Dimension] | None]]) -> dict[str, Dimension]:
    """What each name of an open size stands for, when inputs are given these shapes."""
    pairs = (pair for info, shape in given for pair in zip(info.shape or (), shape or (), strict=False))
    return {name: size for name, size in pairs if isinstance(name, str)}


def with_sizes(info: TensorInfo, sizes: Mapping[str, Dimension]) -> TensorInfo:
    """A model's tensor as its caller sees it. A name that is not in `sizes` means nothing there."""
    shape = info.shape and tuple(sizes.get(size) if isinstance(size, str) else size for size in info.shape)
    return replace(info, shape=shape)


def argument_shape(expected: TensorInfo, given: TensorInfo) -> tuple[Dimension, ...] | None:
    """The shape of `given`, with the sizes that a model's input fixes. Raises if it cannot be that input."""
    wanted = with_sizes(expected, {}).shape
    shape = wanted if given.shape is None else given.shape
    pairs = list(zip(wanted or (), shape or (), strict=False))
    fits = all(fixed in (None, size) for fixed, size in pairs if isinstance(size, int))
    if not (fits and given.dtype == expected.dtype and (wanted is None or len(wanted) == len(shape or ()))):
        raise InvalidModelError(
            f"the model's input {expected.name!r} is {_text(expected)}, "
            f"but is given {given.name!r}, which is {_text(given)}"
        )
    return shape if wanted is None else tuple(size if fixed is None else fixed for fixed, size in pairs)


def _text(info: TensorInfo) -> str:
    return f"{type_text(info.dtype)} {shape_text(info.shape)}"
