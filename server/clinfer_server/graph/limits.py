"""Limits on a model's opset and size. Each is far beyond what real models need."""

import math
from collections.abc import Iterable

from clinfer.errors import InvalidModelError, ResourceExhaustedError
from clinfer.tensor_info import Dimension

OLDEST_OPSET = 7
"""The first with NumPy's broadcasting, and the oldest that ONNX Runtime runs."""

MAX_NODES = 200_000
"""In the whole model: subgraphs and each call of a function count."""

MAX_NESTING = 16
"""Subgraphs and function calls inside one another."""

MAX_RANK = 32
MAX_ELEMENTS = 1 << 32

MAX_EXPANSION = 1 << 28
"""The elements that constants may gain while a file is read, as sparse weights do."""

MAX_ENTRIES = 8 * MAX_NODES
"""Nodes, tensors and other records in a file."""


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise ResourceExhaustedError(
            f"the model has more than the limit of {MAX_NODES:,} nodes; split it into smaller networks"
        )


def check_entry_count(count: int) -> None:
    if count > MAX_ENTRIES:
        raise ResourceExhaustedError(f"the file has more than the limit of {MAX_ENTRIES:,} nodes and tensors")


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ResourceExhaustedError(
            f"the model nests subgraphs or function calls deeper than the limit of {MAX_NESTING}"
        )


def check_expansion(elements: int) -> None:
    if elements > MAX_EXPANSION:
        raise ResourceExhaustedError(
            f"the model's sparse or shared constants expand by more than the limit of {MAX_EXPANSION:,} "
            "elements; export it with dense weights"
        )


def check_shape(name: str, shape: Iterable[Dimension]) -> None:
    shape = list(shape)
    if len(shape) > MAX_RANK:
        raise ResourceExhaustedError(f"tensor {name!r} has {len(shape)} dimensions; the limit is {MAX_RANK}")
    sizes = [size for size in shape if isinstance(size, int)]
    if any(size < 0 for size in sizes):
        raise InvalidModelError(f"tensor {name!r} has a negative size in its shape {shape}")
    if math.prod(size for size in sizes if size) > MAX_ELEMENTS:
        raise ResourceExhaustedError(
            f"tensor {name!r} has the shape {shape}; the limit is {MAX_ELEMENTS:,} elements in a tensor"
        )
