"""Inputs for timing a network: those in the user's files, and dummy ones for the rest."""

import sys
from collections.abc import Mapping, Sequence

import numpy as np

from clinfer.descriptions import Shape
from clinfer.errors import InvalidArgumentError
from clinfer.shapes import guess_shape, narrowed
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.cli.output import printable
from clinfer_server.cli.tensor_files import read_inputs

USUAL_SIZE = 128
"""A sentence's tokens or an image's side. At size 1 a time would say little, and many networks fail."""


def timing_inputs(
    inputs: Sequence[TensorInfo], files: Sequence[str], shapes: Mapping[str, Shape]
) -> dict[str, Array]:
    names = [tensor.name for tensor in inputs]
    if unknown := sorted(shapes.keys() - names):
        raise InvalidArgumentError(f"--shape names {unknown}, but the inputs are {names}")
    arrays = read_inputs(files, names)
    known = {**shapes, **{name: array.shape for name, array in arrays.items()}}
    random = np.random.default_rng(0)
    for tensor in inputs:
        if tensor.name not in arrays:
            known[tensor.name] = shape = _assumed_shape(narrowed(tensor, inputs, known))
            arrays[tensor.name] = _make_up(tensor, shape, random)
    return arrays


def _assumed_shape(tensor: TensorInfo) -> Shape:
    shape = guess_shape(tensor, USUAL_SIZE)
    if not tensor.is_fixed:
        option = printable(f"--shape {tensor.name}={'x'.join(map(str, shape))}")
        print(f"the model leaves sizes open, so this assumes {option}", file=sys.stderr)
    return shape


def _make_up(tensor: TensorInfo, shape: Shape, random: np.random.Generator) -> Array:
    """Floats are random. Others are zero, the one index that every table has."""
    try:
        array = np.zeros(shape, tensor.dtype)
    except (MemoryError, ValueError):
        raise InvalidArgumentError(f"the shape {list(shape)} of {tensor.name!r} is too large") from None
    if array.dtype.kind == "f":
        array[...] = random.random(shape, np.float32)
    return array
