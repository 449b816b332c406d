"""Winograd convolution (Lavin and Gray, 2016): an input transform, a batched GEMM, and an output transform.

The output transform checks its own rounding: see `codegen.verified`.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Constant,
    Map,
    Tensor,
    auxiliary,
    axes_of,
    index_of,
)
from clinfer_server.backends.opencl.compiler.ir.verified import CancellationCheck, VerifiedMap
from clinfer_server.backends.opencl.compiler.lowering.contraction import contract
from clinfer_server.backends.opencl.compiler.lowering.packing import arranged
from clinfer_server.backends.opencl.compiler.lowering.window_geometry import (
    WindowDimension,
    channels_last,
    under_window,
)
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.graph import Graph

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
_MAX_PATCH_SIDE = {1: 8, 2: 6}
"""By the number of axes that are transformed. Longer patches would lose too much accuracy."""

_MIN_GAIN = 1.25
_MIN_BUDGET = 1 << 20
"""Elements by which even a small network's weights may grow."""
_MIN_NORM = 2.0**-100


class Costs(NamedTuple):
    """What the method costs on a device, in the time of a matmul's multiply-adds."""

    weight: float
    """To fetch one weight from memory."""
    transform: float
    """To transform one element."""
    least_channels: int
    """With fewer channels or filters, the transforms' lanes would be idle."""
    launches: float = 0
    """The fixed cost of the transforms' two kernels."""


class InputTransform(Map):
    """Its tile is a whole patch, whose elements share nearly all their arithmetic."""


class Transforms(NamedTuple):
    inputs: Array
    filters: Array
    outputs: Array


@cache
def _transforms(tile: int, taps: int) -> Transforms:
    """By Toom-Cook: polynomials are evaluated at some points and at infinity, and then interpolated."""
    points = _POINTS[: tile + taps - 2]
    others = [polyfromroots([other for other in points if other != point]) for point in points]

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    inputs = np.array([*(np.append(other, 0) for other in others), polyfromroots(points)])
    scales = np.array([*map(polyval, points, others), 1])
    return Transforms(inputs, powers(taps) / scales[:, None], powers(tile).T)


def weight_budget(graph: Graph) -> int:
    """By how many elements the transform may grow each layer's weights; by half of a network's in all."""
    convolutions = (n for n in graph.nodes if n.op == "Conv" and 1 in (n.attributes.get("strides") or [1]))
    filters = (graph.constants.get(node.inputs[1]) for node in convolutions)
    layers = sum(w is not None and w.ndim > 2 and w.shape[1] > 1 and max(w.shape[2:]) > 1 for w in filters)
    return max(_MIN_BUDGET, sum(array.size for array in graph.constants.values()) // 2) // (layers or 1)


def best_tile(
    w: Tensor, window: Sequence[WindowDimension], costs: Costs, budget: int
) -> tuple[int, ...] | None:
    """The shape of the output tile that is quickest, or None if the direct method is about as quick.

    The transformed weights may have `budget` more elements than the plain ones.
    """
    if not (isinstance(w, Constant) and w.dtype == ex.FLOAT32):
        return None
    filters, channels = map(int, w.shape[:2])
    most = _MAX_PATCH_SIDE.get(sum(dim.taps > 1 for dim in window))
    if not most or any(dim.taps > 1 and (dim.stride, dim.dilation) != (1, 1) for dim in window):
        return None
    if min(filters, channels) < costs.least_channels:
        return None
    outputs, taps = [ix.evaluate(dim.outputs) for dim in window], math.prod(s.taps for s in window)

    def points(tile: Sequence[int]) -> int:
        return math.prod(length + dim.taps - 1 for length, dim in zip(tile, window, strict=True))

    def cost(tile: Sequence[int]) -> float:
        tiles = math.prod(-(-size // length) for size, length in zip(outputs, tile, strict=True))
        per_point = tiles * (1 + costs.transform * (1 / filters + 1 / channels)) + costs.weight
        return points(tile) * per_point + costs.launches / (filters * channels)

    lengths = ([1] if s.taps == 1 else [n for n in (2, 4, 6) if n + s.taps - 1 <= most] for s in window)
    tiles = [t for t in itertools.product(*lengths) if (points(t) - taps) * filters * channels <= budget]
    tile = min(tiles, key=cost, default=None)
    return tile if tile and cost(tile) * _MIN_GAIN < taps * (math.prod(outputs) + costs.weight) else None


def convolve(
    x: Tensor, w: Tensor, window: Sequence[WindowDimension], tile: Sequence[int], target: Target
) -> Tensor:
    assert isinstance(w, Constant)
    method, rank = f"winograd {'x'.join(map(str, tile))}", len(window)
    for_inputs, for_filters, for_outputs = zip(*map(_transforms, tile, (s.taps for s in window)), strict=True)
    filters, channels = map(int, w.shape[:2])
    patches = [
        replace(s, taps=s.taps + n - 1, stride=s.stride * n, outputs=ix.extent(ix.ceil_div(s.outputs, n)))
        for s, n in zip(window, tile, strict=True)
    ]
    tiles = (x.shape[0], *(patch.outputs for patch in patches))
    offsets = list(itertools.product(*(range(patch.taps) for patch in patches)))
    count = len(offsets)

    axes = axes_of((*tiles, count, channels))
    n, *place, point, c = index_of(axes)
    patch = [under_window(x, (n, c), patches, tuple(place), offset) for offset in offsets]
    spread = ex.choose(point, _transformed(for_inputs, patch))
    order = tuple(range(rank + 3))
    inputs = auxiliary(
        InputTransform(
            axes, spread, order=order, tile={rank + 1: count}, is_anchor=True, method=f"{method} input"
        )
    )

    def transform_filters() -> Array:
        matrix = reduce(np.kron, for_filters).astype(np.float32)
        return np.asarray(matrix @ w.make().reshape(filters * channels, -1).T).reshape(-1, filters, channels)

    weights = Constant((w.key, method), (count, filters, channels), w.dtype, transform_filters)
    sums = contract(
        (*tiles, count, filters),
        [channels],
        lambda i, k: inputs[(*i[:-1], *k)],
        lambda i, k: weights[(*i[-2:], *k)],
        w.dtype,
        target,
        method,
    )

    axes = axes_of((x.shape[0], filters, *(dim.outputs for dim in window)))
    n, f, *place = index_of(axes)
    outer, inner = zip(
        *((i // length, i % length) for i, length in zip(place, tile, strict=True)), strict=True
    )
    points = [auxiliary(sums)[(n, *outer, point, f)] for point in range(count)]
    gathered = ex.choose(ix.flatten(inner, tile), _transformed(for_outputs, points))
    lengths = {axis: length for axis, length in enumerate(tile, 2) if length > 1}
    gains = [np.abs(matrix).max(axis=0, keepdims=True) for matrix in for_outputs]
    (magnitude,) = _transformed(gains, [ex.apply("fabs", each) for each in points])
    norms, summed = _norms(w), axes_of((*w.shape[2:], channels))
    *taps, c = index_of(summed)
    plain = arranged(w, (*range(2, w.rank), 1, 0))
    term = under_window(x, (n, c), window, tuple(place), tuple(taps)) * plain[(f, c, *taps)]
    patch_axes = axes_of((*(patch.taps for patch in patches), channels))
    *pixel, c = index_of(patch_axes)
    element = under_window(x, (n, c), patches, outer, tuple(pixel))
    return VerifiedMap(
        axes,
        gathered,
        CancellationCheck(term, magnitude, norms[0, f], norms[1, f], element),
        summed,
        order=channels_last(rank + 2),
        tile=lengths,
        patch_axes=patch_axes,
        method=f"{method} output",
    )


def _norms(w: Constant) -> Constant:
    """A row of each filter's Euclidean norm, and a row of their inverses."""

    def make() -> Array:
        rows = w.make().reshape(int(w.shape[0]), -1)
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)).clip(_MIN_NORM, 1 / _MIN_NORM)
        return np.array([norms, 1 / norms], np.float32)

    return Constant((w.key, "norms"), (2, int(w.shape[0])), w.dtype, make)


def _transformed(matrices: Sequence[Array], values: Sequence[Expr]) -> list[Expr]:
    """A flat patch, with each matrix applied along its own axis."""
    for matrix in reversed(matrices):
        side = matrix.shape[1]
        values = [_weighted(row, values[i : i + side]) for row in matrix for i in range(0, len(values), side)]
    return list(values)


def _weighted(weights: Array, values: Sequence[Expr]) -> Expr:
    terms = sorted(((w, v) for w, v in zip(weights, values, strict=True) if w), key=lambda term: term[0] != 1)
    first, *rest = (value * float(weight) for weight, value in terms)
    return reduce(Expr.__add__, rest, first)
