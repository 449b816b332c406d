"""Made-up inputs, for timing a network."""

from collections.abc import Mapping, Sequence

import numpy as np

from clinfer.descriptions import Shape
from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array, TensorInfo


def made_up(inputs: Sequence[TensorInfo], shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """Open sizes that are not in `shapes` are 1. Floats are random. Others are zero, a valid index."""
    names = [tensor.name for tensor in inputs]
    if unknown := sorted(shapes.keys() - names):
        raise InvalidArgumentError(f"--shape names {unknown}, but the inputs are {names}")
    random = np.random.default_rng(0)
    arrays = {}
    for tensor in inputs:
        smallest = tuple(size if isinstance(size, int) else 1 for size in tensor.shape or ())
        shape = shapes.get(tensor.name, smallest)
        try:
            arrays[tensor.name] = array = np.zeros(shape, tensor.dtype)
        except (MemoryError, ValueError):
            raise InvalidArgumentError(f"the shape {list(shape)} of {tensor.name!r} is too large") from None
        if array.dtype.kind == "f":
            array[...] = random.random(shape, np.float32)
    return arrays
