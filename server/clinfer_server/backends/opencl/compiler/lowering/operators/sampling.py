"""GridSample, AffineGrid, RoiAlign and DeformConv. Whatever the coordinates, reads stay in the image."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import host, views
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.ragged import RaggedReduce
from clinfer_server.backends.opencl.compiler.ir.reductions import combiner
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Refusal,
    Tensor,
    axes_of,
    compute,
    copy,
    index_of,
    view,
)
from clinfer_server.backends.opencl.compiler.ir.views import expect
from clinfer_server.backends.opencl.compiler.lowering.operators.convolution import conv
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import absolute, floor
from clinfer_server.backends.opencl.compiler.lowering.operators.padding import pixel
from clinfer_server.backends.opencl.compiler.lowering.operators.resize import cubic_weight, linear_weight
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, chosen, operator
from clinfer_server.backends.opencl.compiler.lowering.window_geometry import (
    channels_last,
    kernel_of,
    runs_along,
    window_dimensions,
)

_Tap = tuple[Expr, Expr]
"""A whole coordinate along one axis, and its weight."""


def _taps(at: Expr, weight: Callable[[Expr], Expr] = linear_weight, radius: int = 1) -> list[_Tap]:
    return [(floor(at) + tap, weight(at - floor(at) - tap)) for tap in range(1 - radius, 1 + radius)]


def _inside(taps: Sequence[_Tap], size: Size) -> list[_Tap]:
    return [(at, ex.where((at >= 0) & (at < ex.number(size, at.dtype)), weight, 0)) for at, weight in taps]


def _weighted(x: Tensor, leading: Shape, taps: Sequence[Sequence[_Tap]]) -> Iterator[Expr]:
    """Each pixel under the taps times its weight. A tap outside the image reads its edge.

    A weight of zero gives zero, even for a NaN or an infinity.
    """
    for corner in itertools.product(*taps):
        places, weights = zip(*corner, strict=True)
        value = x[(*leading, *map(pixel, places, x.shape[2:]))]
        weight = ex.cast(reduce(Expr.__mul__, weights), value.dtype)
        yield ex.where(ex.equal(weight, 0), 0, value) * weight


def _mirrored(at: Expr, low: float, span: Expr) -> Expr:
    distance = absolute(at - low)
    return span - absolute(distance - floor(distance / (span * 2)) * span * 2 - span) + low


@operator("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    """ONNX's function for it squeezes away a batch of one."""
    batch, _, *sides = map(ix.extent, host.shape(size))
    expect("theta", theta, (batch, len(sides), len(sides) + 1))
    dtype = ex.working_type(theta.dtype)

    def coordinate(place: Size, side: Size) -> Expr:
        if align_corners:
            return ex.number(2 * place, dtype) / ex.maximum(ex.number(side - 1, dtype), 1) - 1
        return ex.number(2 * place + 1, dtype) / ex.number(side, dtype) - 1

    def element(i: Shape) -> Expr:
        point = reversed(list(map(coordinate, i[1:-1], sides)))
        terms = (theta[i[0], i[-1], column] * value for column, value in enumerate(point))
        return reduce(Expr.__add__, terms) + theta[i[0], i[-1], len(sides)]

    return compute((batch, *sides, len(sides)), element, theta.dtype)


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    rank = x.rank - 2
    expect("grid", grid, (x.shape[0], *grid.shape[1 : rank + 1], rank))
    if x.dtype.kind != "f" or rank > 3:
        raise Refusal("GridSample has a kernel for floats, in up to three spatial axes")
    filters: dict[str, Callable[[Expr], list[_Tap]]] = {
        "nearest": lambda at: [(ex.apply("rint", at), ex.literal(1, at.dtype))],
        "linear": _taps,
        "cubic": partial(_taps, weight=cubic_weight, radius=2),
    }
    around = chosen("mode", mode.removeprefix("bi"), filters)
    low = 0 if align_corners else -0.5

    def span(size: Size) -> Expr:
        return ex.number(size - bool(align_corners), grid.dtype)

    paddings: dict[str, Callable[[list[_Tap], Size], list[_Tap]]] = {
        "zeros": _inside,
        "border": lambda taps, size: taps,
        "reflection": lambda taps, size: [(_mirrored(at, low, span(size)), weight) for at, weight in taps],
    }
    pad = chosen("padding_mode", padding_mode, paddings)

    def coordinate(fraction: Expr, size: Size) -> Expr:
        at = (fraction + 1) * 0.5 * span(size) + low
        # Further out every tap is on the border anyway, and an infinity would have NaN for weights.
        return ex.clamp(at, -2, ex.number(size + 1, at.dtype)) if padding_mode == "border" else at

    def element(i: Shape) -> Expr:
        fractions = (grid[(i[0], *i[2:], axis)] for axis in reversed(range(rank)))
        taps = [
            pad(around(coordinate(fraction, size)), size)
            for fraction, size in zip(fractions, x.shape[2:], strict=True)
        ]
        return reduce(Expr.__add__, _weighted(x, i[:2], taps))

    return views.stored_like(view((*x.shape[:2], *grid.shape[1:-1]), element, x.dtype), x)


_TAPS_OF_A_BIN = 4
"""At least."""


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
    context: NodeContext,
) -> Tensor:
    _, channels, height, width = x.shape
    expect("rois", boxes, (images.size, 4))
    kind = chosen("mode", mode, {"avg": "sum", "max": "max"})
    shifts = {"half_pixel": context.opset >= 16, "output_half_pixel": False}
    is_centred = chosen("coordinate_transformation_mode", coordinate_transformation_mode, shifts)

    # Vectors run along the channels, so a copy in that order pays unless the boxes read little of the image.
    samples_read = _TAPS_OF_A_BIN * images.size * output_height * output_width * channels
    if not runs_along(x, 1) and ix.evaluate(samples_read) > ix.evaluate(x.size):
        x = copy(x, order=channels_last(x.rank))

    def along(box: Size, side: int, size: Size, bins: int, place: Size) -> _Samples:
        start, end = (boxes[box, corner] * spatial_scale - 0.5 * is_centred for corner in (side, side + 2))
        length = (end - start if is_centred else ex.maximum(end - start, 1)) / bins
        return _Samples(start + ex.number(place, x.dtype) * length, length, sampling_ratio, size)

    def samples(box: Size, row: Size, column: Size) -> tuple[_Samples, _Samples]:
        return along(box, 1, height, output_height, row), along(box, 0, width, output_width, column)

    axes = axes_of((images.size, output_height, output_width, channels))
    box, *place, channel = index_of(axes)
    sides, image = samples(box, *place), ex.as_index(ex.checked(images[(box,)], x.shape[0]))
    loops = axes_of(side.most for side in sides)
    how = combiner(kind, x.dtype)
    taps = [side.taps(loop.index) for side, loop in zip(sides, loops, strict=True)]
    term = reduce(how.combine, _weighted(x, (image, channel), taps))
    totals = RaggedReduce(axes, {loop: s.visited for loop, s in zip(loops, sides, strict=True)}, term, how)

    def element(i: Shape) -> Expr:
        total, (rows, columns) = totals[(i[0], *i[2:], i[1])], samples(i[0], *i[2:])
        if kind == "sum":
            return total / ex.maximum(rows.count * columns.count, 1)
        # A sample beyond the image is a zero, and so is a bin with no samples.
        return ex.where(rows.is_whole & columns.is_whole, total, ex.maximum(total, 0))

    return compute((images.size, channels, output_height, output_width), element, x.dtype)


class _Samples:
    """The `count` samples along one side of a bin, of which so many are `visited` from the `first` on.

    Without a fixed ratio they are over half a pixel apart, so however long the bin is, few touch the image.
    """

    def __init__(self, start: Expr, length: Expr, ratio: int, size: Size) -> None:
        self._start, self._length, self._limit = start, length, ex.number(size, start.dtype)
        if ratio > 0:
            self.most: Size = ratio
            self.count, self._first = ex.literal(ratio, start.dtype), ex.literal(0, start.dtype)
            self.visited = ex.literal(ratio, ex.INT32)
        else:
            self.most = 2 * size + 6
            self.count = ex.maximum(ex.apply("ceil", length), 0)
            before, after = (floor((edge - start) * (self.count / length)) for edge in (-1, self._limit))
            self._first = ex.maximum(before - 1, 0)
            self.visited = ex.number(pixel(ex.minimum(after + 2, self.count) - self._first, self.most + 1))
        self.is_whole = (self.visited > 0) & ex.equal(ex.cast(self.visited, start.dtype), self.count)

    def taps(self, visit: Size) -> list[_Tap]:
        sample = self._first + ex.number(visit, self._first.dtype)
        at = self._start + (sample + 0.5) * self._length / self.count
        is_near = (at >= -1) & (at <= self._limit)
        return [
            (tap, ex.where(is_near, weight, 0)) for tap, weight in _taps(ex.clamp(at, 0, self._limit - 1))
        ]


@operator("DeformConv", attributes_of=window_dimensions)
def deformable_conv(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    context: NodeContext,
    **geometry: Any,
) -> Tensor:
    """Each output's samples are stored along a new axis, as in im2col, and a plain convolution follows."""
    kernel = kernel_of(w, kernel_shape)
    window, count = window_dimensions(x.shape[2:], kernel, **geometry), math.prod(kernel)
    (batch, channels), places = x.shape[:2], [dim.outputs for dim in window]
    sharing = views.reshape(x, (batch, offset_group, channels // offset_group, *x.shape[2:])).shape[2]
    mask = mask or views.full((batch, offset_group * count, *places), 1, x.dtype)
    expect("mask", mask, (batch, offset_group * count, *places))
    expect("offset", offsets, (batch, offset_group * count * len(kernel), *places))

    x = x if runs_along(x, 1) else copy(x, order=channels_last(x.rank))

    def sample(i: Shape) -> Expr:
        (image, channel, tap), place = i[:3], i[3:]
        row = channel // sharing * count + tap
        taps = []
        for axis, (dim, own) in enumerate(zip(window, ix.unflatten(tap, kernel), strict=True)):
            offset = offsets[(image, row * len(kernel) + axis, *place)]
            taps.append(_inside(_taps(offset + ex.number(dim.position(place[axis], own), x.dtype)), dim.size))
        return reduce(Expr.__add__, _weighted(x, i[:2], taps)) * mask[(image, row, *place)]

    samples = copy(view((batch, channels, count, *places), sample), order=(0, *range(3, x.rank + 1), 2, 1))
    filters = views.reshape(w, (*w.shape[:2], count, *[1] * len(kernel)))
    return views.reshape(
        conv(samples, filters, bias, group=group, context=context), (batch, w.shape[0], *places)
    )
