"""Internal switches that turn fast paths off, so that a benchmark can measure what each one gains."""

import os
from typing import NamedTuple

from clinfer.errors import InvalidArgumentError


class FastPaths(NamedTuple):
    persistent_kernels: bool
    tile_fusion: bool
    flash_attention: bool
    overlapped_upload: bool
    packed_dots: bool
    half_arithmetic: bool
    matrix_vector: bool
    """A matmul of one or a few rows has a kernel of its own."""
    repeated_layers: bool
    """Only a few of a graph's repeated layers are compiled."""
    calibration: bool
    """The first load on a GPU with no fitted costs times its tile families and its rates."""
    padded_batches: bool
    """Requests of different lengths share a run."""
    in_place_caches: bool
    """A sequence's caches grow where they lie, instead of being copied at each step."""
    spinning: bool
    """The client polls for a GPU server's reply instead of sleeping."""
    busy_polling: bool
    """The server stays awake for a moment between the quick requests of a local caller."""
    asynchronous_runs: bool
    """A discrete GPU's runs are coroutines of the event loop, and no thread waits for them."""
    completion_queue: bool
    """The server takes gRPC's events from the queue itself, instead of giving each call a thread."""


def enabled() -> FastPaths:
    """All but those in $CLINFER_DISABLE, a comma-separated list."""
    disabled = {name.strip() for name in os.environ.get("CLINFER_DISABLE", "").split(",")} - {""}
    if unknown := sorted(disabled.difference(FastPaths._fields)):
        raise InvalidArgumentError(
            f"CLINFER_DISABLE takes names among {list(FastPaths._fields)}, got {unknown}"
        )
    return FastPaths(*(name not in disabled for name in FastPaths._fields))
