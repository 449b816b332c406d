"""Input shapes, where a model leaves sizes open."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from clinfer.descriptions import Shape
from clinfer.tensor_info import TensorInfo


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
