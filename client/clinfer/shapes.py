"""Input shapes, where a model leaves sizes open."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from clinfer.descriptions import Shape
from clinfer.tensor_info import TensorInfo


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
    named = {
        name: size
        for other in inputs
        for name, size in zip(other.shape or (), given.get(other.name, ()), strict=False)
        if isinstance(name, str)
    }
    shared = tensor.shape and tuple(named.get(s, s) if isinstance(s, str) else s for s in tensor.shape)
    return replace(tensor, shape=given.get(tensor.name, shared))
