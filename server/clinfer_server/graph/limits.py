"""What a model may ask for. Each limit is far above what real models need."""

import math
from collections.abc import Iterable

from clinfer.errors import InvalidModelError, ResourceExhaustedError
from clinfer.tensor_info import Dimension

MAX_NODES = 200_000
"""In the whole model: subgraphs and each call of a function count."""

MAX_NESTING = 16
"""Subgraphs and function calls inside one another."""

MAX_RANK = 32
MAX_ELEMENTS = 1 << 32

MAX_SPARSE_ELEMENTS = 1 << 28
"""In all of a model's sparse tensors, once they are dense."""


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise ResourceExhaustedError(
            f"the model has more than the limit of {MAX_NODES:,} nodes; split it into smaller networks"
        )


def check_sparse_elements(count: int) -> None:
    if count > MAX_SPARSE_ELEMENTS:
        raise ResourceExhaustedError(
            f"the model's sparse tensors expand to more than the limit of {MAX_SPARSE_ELEMENTS:,} elements; "
            "export it with dense weights"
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
