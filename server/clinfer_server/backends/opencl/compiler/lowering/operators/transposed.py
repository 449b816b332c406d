"""Windows that spread their values out: each place of the input adds to the outputs under its window."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.codegen.verified import Check, VerifiedMap
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import host, views
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.reductions import reduction
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant, Tensor, axes_of, index_of, view
from clinfer_server.backends.opencl.compiler.lowering.contraction import contract
from clinfer_server.backends.opencl.compiler.lowering.operators.convolution import conv, with_bias
from clinfer_server.backends.opencl.compiler.lowering.operators.reductions import for_type
from clinfer_server.backends.opencl.compiler.lowering.operators.table import Call, operator
from clinfer_server.backends.opencl.compiler.lowering.window_geometry import (
    FEW_CHANNELS,
    Slide,
    check_auto_pad,
    kernel_of,
    slides,
)
from clinfer_server.backends.opencl.compiler.target import Target


def _overlaps(slide: Slide) -> int:
    """How many windows may cover one position."""
    return -(-slide.taps // slide.stride) if slide.dilation == 1 else slide.taps


def _covering(slide: Slide, position: Size, nth: Size) -> tuple[Size, Size, Expr]:
    """The place of the nth window that may cover a position, its tap there, and whether it exists."""
    position += slide.before
    tap = position % slide.stride + nth * slide.stride if slide.dilation == 1 else nth
    start = position - tap * slide.dilation
    place = start // slide.stride
    if slide.stride == slide.taps and slide.dilation == 1 and slide.before >= 0 and slide.after >= 0:
        return place, tap, ex.within(position, slide.outputs * slide.stride)
    exists = ex.within(place, slide.outputs) & ex.within(start % slide.stride, 1)
    return place, tap, exists if slide.taps % slide.stride == 0 else exists & ex.within(tap, slide.taps)


def overlap_add(
    leading: Shape, window: Sequence[Slide], value: Callable[[Shape, Shape, Shape], Expr], like: Tensor
) -> Tensor:
    """For each position under the windows, the sum of `value(leading index, places, taps)` that lie on it."""

    def term(i: Shape, nth: Shape) -> Expr:
        places, taps, exists = zip(*map(_covering, window, i[2:], nth), strict=True)
        return ex.guarded(reduce(Expr.__and__, exists), value(i[:2], places, taps))

    shape, overlaps = (*leading, *(slide.size for slide in window)), list(map(_overlaps, window))
    if max(overlaps) == 1:
        return view(shape, lambda i: term(i, (0,) * len(window)), like.dtype)
    return reduction(for_type("sum", like.dtype), shape, overlaps, term, like.dtype)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    call: Call,
) -> Tensor:
    if (
        x.rank < 3
        or x.rank != w.rank
        or not ix.same(x.shape[1], w.shape[0])
        or group < 1
        or int(w.shape[0]) % group
    ):
        raise ValueError(
            f"{views.describe(x.shape)} does not suit weights of {views.describe(w.shape)} in {group} groups"
        )
    rank = x.rank - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads, extra = pads or [0] * 2 * rank, output_padding or [0] * rank
    if (
        {len(strides), len(dilations), len(pads) / 2, len(extra)} != {rank}
        or min(*strides, *dilations) < 1
        or 0 < len(output_shape) < rank
    ):
        raise ValueError(f"its strides, dilations, pads or output shape do not suit {rank} spatial axes")
    check_auto_pad(auto_pad)
    window = []
    for axis, (places, taps) in enumerate(zip(x.shape[2:], kernel_of(w, kernel_shape), strict=True)):
        whole = (places - 1) * strides[axis] + (taps - 1) * dilations[axis] + 1 + extra[axis]
        before: Size = 0 if auto_pad == "VALID" else pads[axis]
        size = whole if auto_pad == "VALID" else whole - before - pads[rank + axis]
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[axis - rank] if output_shape else min(places * strides[axis], whole)
            before = (max(whole - size, 0) + (auto_pad != "SAME_UPPER")) // 2
        if size < 1:
            raise ValueError(f"its pads leave nothing of axis {axis + 2}")
        after = whole - extra[axis] - before - size
        window.append(Slide(ix.extent(size), taps, strides[axis], dilations[axis], before, after, places))
    is_narrow = call.target.is_cpu and group == 1 and ix.evaluate(w.shape[1]) < FEW_CHANNELS
    overlap = max(dilations) == 1 and max(map(_overlaps, window)) > 1 and all(s.before >= 0 for s in window)
    if is_narrow and overlap and isinstance(w, Constant) and ex.working_type(w.dtype) == ex.FLOAT32:
        return with_bias(_by_phases(x, w, window, call), bias)
    return with_bias(_tap_by_tap(x, w, window, group, call.target), bias)


def _by_phases(x: Tensor, w: Constant, window: Sequence[Slide], call: Call) -> Tensor:
    """Few filters would leave a CPU's vectors empty, so each offset in a stride counts as more of them."""
    (channels, filters), rank = map(int, w.shape[:2]), len(window)
    overlaps, strides = list(map(_overlaps, window)), [slide.stride for slide in window]
    shape = (math.prod(strides) * filters, channels, *overlaps)

    def make() -> Array:
        spare = [
            (0, count * slide.stride - slide.taps) for count, slide in zip(overlaps, window, strict=True)
        ]
        sides = itertools.chain(*zip(overlaps, strides, strict=True))
        taps = np.pad(w.make(), [(0, 0), (0, 0), *spare]).reshape(channels, filters, *sides)
        windows, phases = (range(first, 2 + 2 * rank, 2) for first in (2, 3))
        return np.flip(taps, tuple(windows)).transpose(*phases, 1, 0, *windows).reshape(shape)

    after = [(slide.before + slide.size - 1) // slide.stride + 1 - slide.outputs for slide in window]
    pads = [*(count - 1 for count in overlaps), *(pad if pad > 0 else 0 for pad in after)]
    phased = conv(x, Constant((w.key, "phases", *strides), shape, w.dtype, make), pads=pads, call=call)

    def element(i: Shape) -> Expr:
        positions = [place + slide.before for place, slide in zip(i[2:], window, strict=True)]
        places, phase = zip(*((p // n, p % n) for p, n in zip(positions, strides, strict=True)), strict=True)
        return phased[(i[0], ix.flatten((*phase, i[1]), (*strides, filters)), *places)]

    result = view((x.shape[0], filters, *(slide.size for slide in window)), element, x.dtype)
    return _without_spare_taps(result, x, w, window) if any(s.taps % s.stride for s in window) else result


def _without_spare_taps(phased: Tensor, x: Tensor, w: Tensor, window: Sequence[Slide]) -> Tensor:
    """The zeros that fill up the shorter phases spread a NaN or an infinity, so such sums are done again."""
    axes, depth = axes_of(phased.shape), axes_of((*map(_overlaps, window), x.shape[1]))
    (n, f, *positions), (*nth, c) = index_of(axes), index_of(depth)
    places, taps, exists = zip(*map(_covering, window, positions, nth), strict=True)
    term = ex.guarded(reduce(Expr.__and__, exists), x[(n, c, *places)] * w[(c, f, *taps)])
    value = phased[index_of(axes)]
    check = Check(term, ex.apply("fabs", value))
    return VerifiedMap(axes, value, check, depth, x.dtype, order=tuple(range(x.rank)), method="phases")


def _tap_by_tap(x: Tensor, w: Tensor, window: Sequence[Slide], group: int, target: Target) -> Tensor:
    """One product gives every tap of every place, so no inserted zero is ever multiplied."""
    rank, channels, filters = len(window), w.shape[0] // group, w.shape[1]
    # With each tap beside its place, windows that do not overlap are a reshape, which fusion sees through.
    order = list(range(2 * rank + 3))
    if target.is_cpu:
        order = [
            0,
            *(1 + axis + shift for axis in range(rank) for shift in (0, rank + 1)),
            rank + 1,
            order[-1],
        ]
    shape, back = (
        (x.shape[0], *x.shape[2:], group, *w.shape[2:], filters),
        list(map(order.index, sorted(order))),
    )

    def left(index: Shape, k: Shape) -> Expr:
        i = [index[axis] for axis in back]
        return x[(i[0], i[rank + 1] * channels + k[0], *i[1 : rank + 1])]

    def right(index: Shape, k: Shape) -> Expr:
        i = [index[axis] for axis in back]
        return w[(i[rank + 1] * channels + k[0], i[-1], *i[rank + 2 : -1])]

    product = contract(
        [shape[axis] for axis in order], [channels], left, right, ex.working_type(x.dtype), target
    )
    spread = views.transpose(product, back)

    def value(i: Shape, places: Shape, taps: Shape) -> Expr:
        return spread[(i[0], *places, i[1] // filters, *taps, i[1] % filters)]

    return overlap_add((x.shape[0], group * filters), window, value, x)


@operator("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Tensor:
    block = host.ints(block_shape)
    image = tuple(map(ix.extent, host.sizes(image_shape)))
    window = slides(image, block, strides=strides, dilations=dilations, pads=pads)
    batch, rows, _ = x.shape
    leading = (batch, rows // math.prod(block))
    blocks = views.reshape(x, (*leading, *block, *(slide.outputs for slide in window)))
    return overlap_add(leading, window, lambda i, places, taps: blocks[(*i, *taps, *places)], x)
