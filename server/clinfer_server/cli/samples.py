"""Inputs for timing a network: those in the user's files, and dummy ones for the rest."""

import sys
from collections.abc import Sequence
from itertools import islice

import numpy as np

from clinfer.aliases import aliases_of, by_name
from clinfer.descriptions import Shape
from clinfer.errors import InvalidArgumentError
from clinfer.shapes import guess_shape, narrowed
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.cli.mixed_shapes import MixedShapes, draw_shapes, is_mixed
from clinfer_server.cli.output import printable
from clinfer_server.cli.tensor_files import read_inputs

USUAL_SIZE = 128
"""A sentence's tokens or an image's side. At size 1 a time would say little, and many networks fail."""

MOST_REQUESTS, MOST_BYTES = 512, 64 << 20
"""Mixed requests are made beforehand, and every client holds them all."""
LEAST_REQUESTS = 8


def timing_requests(
    inputs: Sequence[TensorInfo], files: Sequence[str], shapes: MixedShapes, seed: int = 0
) -> list[dict[str, Array]]:
    """The inputs of one request, or of many if the shapes are mixed."""
    names = [tensor.name for tensor in inputs]
    shapes = by_name(shapes, aliases_of(inputs))
    if unknown := sorted(shapes.keys() - names):
        raise InvalidArgumentError(f"--shape names {unknown}, but the inputs are {names}")
    given = read_inputs(files, inputs)
    shapes = {**shapes, **{name: array.shape for name, array in given.items()}}
    random = np.random.default_rng(seed)
    requests: list[dict[str, Array]] = []
    total_bytes = 0
    for known in islice(draw_shapes(inputs, shapes, seed), MOST_REQUESTS if is_mixed(shapes) else 1):
        arrays = dict(given)
        for tensor in inputs:
            if tensor.name not in given:
                partly_known = narrowed(tensor, inputs, known)
                known[tensor.name] = shape = guess_shape(partly_known, USUAL_SIZE)
                if not partly_known.is_fixed and not requests:
                    _report_assumption(tensor.name, shape)
                arrays[tensor.name] = _make_up(tensor, shape, random)
                total_bytes += arrays[tensor.name].nbytes
        requests.append(arrays)
        if total_bytes > MOST_BYTES and len(requests) >= LEAST_REQUESTS:
            break
    return requests


def _report_assumption(name: str, shape: Shape) -> None:
    option = printable(f"--shape {name}={'x'.join(map(str, shape))}")
    print(f"the model leaves sizes open, so this assumes {option}", file=sys.stderr)


def _make_up(tensor: TensorInfo, shape: Shape, random: np.random.Generator) -> Array:
    """Floats are random. Strings are empty, and others are zero, the one index that every table has."""
    try:
        array = np.zeros(shape, tensor.dtype)
    except (MemoryError, ValueError):
        raise InvalidArgumentError(f"the shape {list(shape)} of {tensor.name!r} is too large") from None
    if array.dtype.kind == "f":
        array[...] = random.random(shape, np.float32)
    elif array.dtype.hasobject:
        array[...] = ""
    return array
