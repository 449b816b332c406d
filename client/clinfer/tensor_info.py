"""What a network declares about a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

Dimension: TypeAlias = int | str | None
"""A fixed size, the name of an open size, or an open size with no name."""

Labels: TypeAlias = tuple[str, ...] | tuple[int, ...]


@dataclass(frozen=True)
class Quantization:
    """real = scale * (stored - zero_point), with one pair for the tensor or one for each index of `axis`."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int | None = None


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's name, element type and shape. `shape` is None when even the rank is open."""

    name: str
    dtype: DType
    shape: tuple[Dimension, ...] | None
    quantization: Quantization | None = None
    alias: str | None = None
    """A TFLite signature's name for it. Requests take either name."""
    labels: Labels = field(default=(), repr=False)
    """The name of each class: by its index on the last axis, or by the number that the tensor holds."""

    @property
    def is_fixed(self) -> bool:
        """Whether the rank and every size are known."""
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)


def type_text(dtype: DType) -> str:
    return "string" if dtype.hasobject else str(dtype)


def shape_text(shape: Sequence[Dimension] | None) -> str:
    if shape is None:
        return "any shape"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
