"""Resizing as two weighted sums of pixels, first along rows and then along columns.

The host works out the taps, which are small and depend only on sizes. The device applies them, so one
compiled graph serves every size, filter and crop. The filters and the rounding are Pillow's.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import DTypeLike

from clinfer.graph import Tensor
from clinfer.tensor_info import Array, Dimension

ROWS, COLUMNS = "rows", "columns"

_ONE = 1 << 22
"""Weights are fixed-point numbers. This leaves 32 bits room for a pixel and for overshoot."""


def _bicubic(x: Array) -> Array:
    d = np.abs(x)
    return np.where(
        d < 1, (1.5 * d - 2.5) * d * d + 1, np.where(d < 2, (((d - 5) * d + 8) * d - 4) * -0.5, 0)
    )


_FILTERS: dict[str, tuple[float, Callable[[Array], Array]]] = {
    "nearest": (0.5, np.ones_like),
    "box": (0.5, lambda x: ((x > -0.5) & (x <= 0.5)).astype(float)),
    "bilinear": (1, lambda x: np.maximum(1 - np.abs(x), 0)),
    "hamming": (1, lambda x: (np.abs(x) < 1) * np.sinc(x) * (0.54 + 0.46 * np.cos(np.pi * x))),
    "bicubic": (2, _bicubic),
    "lanczos": (3, lambda x: (np.abs(x) < 3) * np.sinc(x) * np.sinc(x / 3)),
}
"""Each has its radius, and its weight at a distance."""


@lru_cache(256)
def taps(size: int, resized: int, kept: int, resample: str, antialias: bool) -> Array:
    """For an axis that is resized, then cropped or padded to `kept`: [2, taps, kept], indices and weights.

    Padding has no weight.
    """
    scale = size / resized
    radius, weight_at = _FILTERS["nearest" if size == resized else resample]
    stretch = max(scale, 1) if antialias and resample != "nearest" else 1
    places = np.arange(kept) + (resized - kept) // 2
    centres = (places + 0.5) * scale
    if resample == "nearest":  # Pillow steps from one to the next, and that rounding decides a tie
        centres = np.floor(np.cumsum([scale / 2, *[scale] * resized]))[places.clip(0, resized)] + 0.5
    first, end = (np.floor(centres + side * radius * stretch + 0.5) for side in (-1, 1))
    indices = first + np.arange(math.ceil(2 * radius * stretch))[:, None]
    is_inside = (indices >= 0) & (indices < np.minimum(end, size)) & (places >= 0) & (places < resized)
    weights = weight_at((indices - centres + 0.5) * (1 / stretch)) * is_inside
    totals = weights.sum(0)
    weights /= np.where(totals, totals, 1)
    fixed = np.trunc(weights * _ONE + np.copysign(0.5, weights))
    table = np.array([indices.clip(0, size - 1), fixed], np.int32)
    table.flags.writeable = False
    return table


def resized(frames: Tensor, height: Dimension, width: Dimension, fill: int) -> Tensor:
    """From uint8 [n, height, width, 3] to [n, 3, height, width]. It adds the inputs that take the taps."""
    graph = frames.graph
    planes = graph.op("Transpose", frames, perm=[0, 3, 1, 2])
    narrow, columns = _resampled(planes, 3, graph.input(COLUMNS, (2, "column_taps", width), "int32"))
    result, rows = _resampled(narrow, 2, graph.input(ROWS, (2, "row_taps", height), "int32"))
    if not fill:
        return result
    totals = (graph.op("ReduceSum", weights, [0], keepdims=0) for weights in (rows, columns))
    is_image = graph.op("Greater", graph.op("Min", *totals), 0)
    return graph.op("Where", is_image, result, graph.constant(fill, "uint8"))


def _resampled(planes: Tensor, axis: int, table: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the weights. Taps are the outer axis, so that a vector holds neighbouring results."""
    graph = planes.graph
    indices, weights = (graph.op("Gather", table, part) for part in (0, 1))
    weights = graph.op("Unsqueeze", weights, [2]) if axis == 2 else weights
    pixels = cast(graph.op("Gather", planes, indices, axis=axis), np.int32)
    sums = graph.op("ReduceSum", pixels * weights, [axis], keepdims=0) + _ONE // 2
    return cast(graph.op("Clip", sums, 0, 255 * _ONE) / _ONE, np.uint8), weights


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    return x.graph.op("CastLike", x, x.graph.constant(0, dtype))
