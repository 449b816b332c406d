"""Winograd's method for 3x3 convolution (Lavin and Gray, 2016): two transforms around a batched product."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir import index as ix
from clinfer_server.backends.opencl.ir.expr import Expr
from clinfer_server.backends.opencl.ir.products import auxiliary, contract
from clinfer_server.backends.opencl.ir.tensor import Constant, Map, Tensor, axes_of, index_of
from clinfer_server.backends.opencl.operators.windows import Slide, channels_last, under_window
from clinfer_server.backends.opencl.target import Target

Matrix = Sequence[Sequence[float]]


class Transforms(NamedTuple):
    inputs: Matrix
    filters: Matrix
    outputs: Matrix


_TRANSFORMS = {
    2: Transforms(
        inputs=[[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        filters=[[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]],
        outputs=[[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
    4: Transforms(
        inputs=[
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        filters=[
            [1 / 4, 0, 0],
            [-1 / 6, -1 / 6, -1 / 6],
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ],
        outputs=[[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
}

# In multiply-adds: fetching one weight from memory, and transforming one element.
_WEIGHT_COST = 14
_TRANSFORM_COST = 12
_LEAST_GAIN = 1.25


def best_tile(w: Tensor, window: Sequence[Slide], target: Target) -> int | None:
    """The side of the output tile that is quickest, or None if the direct method is about as quick."""
    if not (target.winograd and target.is_cpu and isinstance(w, Constant) and w.dtype == ex.FLOAT32):
        return None
    if target.bfloat16_products:  # the transforms would magnify its rounding
        return None
    if [(slide.taps, slide.stride, slide.dilation) for slide in window] != [(3, 1, 1)] * 2:
        return None
    filters, channels = map(int, w.shape[:2])
    height, width = (ix.evaluate(slide.outputs) for slide in window)

    def cost(tile: int) -> float:
        tiles = -(-height // tile) * -(-width // tile)
        return (tile + 2) ** 2 * (tiles * (1 + _TRANSFORM_COST * (1 / filters + 1 / channels)) + _WEIGHT_COST)

    if min(filters, channels) < target.vector_width:
        return None
    tile = min(_TRANSFORMS, key=cost)
    return tile if cost(tile) * _LEAST_GAIN < 9 * (height * width + _WEIGHT_COST) else None


def convolve(x: Tensor, w: Tensor, window: Sequence[Slide], tile: int, target: Target) -> Tensor:
    assert isinstance(w, Constant)
    transforms, side, method = _TRANSFORMS[tile], tile + 2, f"winograd {tile}x{tile}"
    filters, channels = map(int, w.shape[:2])
    patches = [
        replace(s, taps=side, stride=tile, outputs=ix.extent(ix.ceil_div(s.outputs, tile))) for s in window
    ]
    tiles = (x.shape[0], *(patch.outputs for patch in patches))

    axes = axes_of((*tiles, side * side, channels))
    n, row, column, point, c = index_of(axes)
    patch = [
        [under_window(x, (n, c), patches, (row, column), (i, j)) for j in range(side)] for i in range(side)
    ]
    spread = ex.choose(point, _both_ways(transforms.inputs, patch))
    inputs = auxiliary(
        Map(axes, spread, order=tuple(range(5)), tile={3: side * side}, method=f"{method} input")
    )

    def transform_filters() -> Array:
        matrix = np.kron(transforms.filters, transforms.filters).astype(np.float32)
        return np.asarray(matrix @ w.make().reshape(-1, 9).T).reshape(-1, filters, channels)

    weights = Constant((w.key, method), (side * side, filters, channels), w.dtype, transform_filters)
    shape = (*tiles, side * side, filters)
    sums = contract(
        shape,
        [channels],
        lambda i, k: inputs[(*i[:4], *k)],
        lambda i, k: weights[(*i[3:], *k)],
        w.dtype,
        target,
        method,
    )

    axes = axes_of((x.shape[0], filters, *(slide.outputs for slide in window)))
    n, f, y, z = index_of(axes)
    points = [
        [auxiliary(sums)[n, y // tile, z // tile, i * side + j, f] for j in range(side)] for i in range(side)
    ]
    gathered = ex.choose(y % tile * tile + z % tile, _both_ways(transforms.outputs, points))
    return Map(axes, gathered, order=channels_last(4), tile={2: tile, 3: tile}, method=f"{method} output")


def _both_ways(matrix: Matrix, square: Sequence[Sequence[Expr]]) -> list[Expr]:
    """`matrix @ square @ matrix.T`, row by row."""
    half = [[_weighted(row, line) for row in matrix] for line in square]
    return [_weighted(row, column) for row in matrix for column in zip(*half, strict=True)]


def _weighted(weights: Sequence[float], values: Sequence[Expr]) -> Expr:
    terms = sorted(((w, v) for w, v in zip(weights, values, strict=True) if w), key=lambda term: term[0] != 1)
    return reduce(lambda total, term: total + term[1] * term[0], terms[1:], terms[0][1] * terms[0][0])
