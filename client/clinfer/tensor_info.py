"""What a network declares about a tensor."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

Dimension: TypeAlias = int | str | None
"""A fixed size, the name of an open size, or an open size with no name."""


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
