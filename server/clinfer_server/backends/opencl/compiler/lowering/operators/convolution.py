"""Convolution: an implicit matrix product over channels-last tensors, or a window if it has few filters."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir import views
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Constant,
    Tensor,
    View,
    axes_of,
    index_of,
    memory_order,
    view,
)
from clinfer_server.backends.opencl.compiler.lowering import winograd
from clinfer_server.backends.opencl.compiler.lowering.contraction import contract, factored
from clinfer_server.backends.opencl.compiler.lowering.operators.table import Call, operator
from clinfer_server.backends.opencl.compiler.lowering.packing import can_pack
from clinfer_server.backends.opencl.compiler.lowering.window_geometry import (
    FEW_CHANNELS,
    Prepared,
    Slide,
    channels_last,
    is_padded,
    kernel_of,
    runs_along,
    slides,
    under_window,
    with_padding,
)
from clinfer_server.backends.opencl.compiler.lowering.window_reduction import is_planar, over_window
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.opencl.targets.cpu.packed_dot import centred

_WIDE_TAPS = 5
_NARROW_GROUP = 8


@operator("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[Size] = (),
    auto_pad: str = "NOTSET",
    call: Call,
) -> Tensor:
    if (
        x.rank < 3
        or x.rank != w.rank
        or not ix.same(x.shape[1], w.shape[1] * group)
        or int(w.shape[0]) % group
    ):
        raise ValueError(
            f"an input of {views.describe(x.shape)} does not suit weights of {views.describe(w.shape)}"
            f" in {group} group(s)"
        )
    kernel = kernel_of(w, kernel_shape)
    window = slides(x.shape[2:], kernel, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad)
    if (w.shape[1] == 1 and group > 1) or _is_narrow(x, w, window, group, call.target):
        result = _as_window(x, w, window, call.target)
    elif group == 1 and (tile := winograd.best_tile(w, window, call.target)):
        result = winograd.convolve(x, w, window, tile, call.target)
    else:
        result = _dense(x, w, window, group, call.target)
    return with_bias(result, bias)


def _is_narrow(x: Tensor, w: Tensor, window: Sequence[Slide], group: int, target: Target) -> bool:
    """A few filters would leave a product's vectors, or a GPU's tiles, mostly empty."""
    filters, channels = int(w.shape[0]) // group, w.shape[1]
    if not isinstance(channels, int) or x.size == 0:
        return False
    if target.is_cpu:
        return filters * 3 <= target.vector_width and is_planar(x, window, target)
    return group > 1 and max(filters, channels) * window[-1].stride <= _NARROW_GROUP


def with_bias(result: Tensor, bias: Tensor | None) -> Tensor:
    return views.elementwise(Expr.__add__, result, views.along(bias, 1, result.rank)) if bias else result


def _as_window(x: Tensor, w: Tensor, window: Sequence[Slide], target: Target) -> Tensor:
    x_scale = w_scale = None
    if target.is_cpu:
        (x, x_scale), (w, w_scale) = _unscaled(x, 0), _unscaled(w, 1)
    sums = over_window("sum", x, window, x.dtype, target, w)
    if not (x_scale or w_scale):
        return sums
    scales = [views.along(scale, 1, x.rank) for scale in (x_scale, w_scale) if scale]
    return views.elementwise(lambda total, *each: total * reduce(Expr.__mul__, each), sums, *scales)


def _unscaled(x: Tensor, kept: int) -> tuple[Tensor, Tensor | None]:
    """A float32 view without its scale, and that scale, which may differ along the first `kept` axes."""
    axes = axes_of(x.shape)
    element = x[index_of(axes)]
    steps, scale = factored(element, axes[kept:])
    if steps is element or x.dtype != ex.FLOAT32:
        return x, None
    return View(axes, steps), View(axes[:kept], scale)


def _dense(x: Tensor, w: Tensor, window: Sequence[Slide], group: int, target: Target) -> Tensor:
    filters, channels = w.shape[0] // group, w.shape[1]
    own_taps = window[-1].taps
    if target.is_cpu:
        x, window = _as_bytes(x, w, window, target) or _streamable(x, window)
    elif target.half_precision and isinstance(w, Constant) and _is_wide_over_colours(x, w, window[-1]):
        (x, window), w = _in_pixel_pairs(x, window), _for_pixel_pairs(w)
        channels = w.shape[1]

    # The depth runs as the input lies in memory: a network's own input is usually channels first.
    channel, taps = (-1, slice(-1)) if target.is_cpu or runs_along(x, 1) else (0, slice(1, None))
    depth = (*w.shape[2:], channels) if channel else w.shape[1:]

    def left(i: Shape, k: Shape) -> Expr:
        element = under_window(x, (i[0], i[-2] * channels + k[channel]), window, i[1:-2], k[taps])
        if window[-1].taps == own_taps:
            return element
        # The added tap's weight of zero would not stop a NaN or an infinity.
        return ex.where(ex.number(k[taps][-1]) < own_taps, element, 0)

    def right(i: Shape, k: Shape) -> Expr:
        return w[(i[-2] * filters + i[-1], k[channel], *k[taps])]

    places = [slide.outputs for slide in window]
    grouped = contract((x.shape[0], *places, group, filters), depth, left, right, w.dtype, target)
    return view(
        (x.shape[0], w.shape[0], *places),
        lambda i: grouped[(i[0], *i[2:], i[1] // filters, i[1] % filters)],
        w.dtype,
    )


def _is_wide_over_colours(x: Tensor, w: Tensor, slide: Slide) -> bool:
    is_wide = slide.stride == 2 and slide.dilation == 1 and slide.taps >= _WIDE_TAPS
    return is_wide and x.shape[1] == w.shape[1] and w.shape[1] in (3, 4) and x.dtype == ex.FLOAT32


def _in_pixel_pairs(x: Tensor, window: Sequence[Slide]) -> Prepared:
    """Four channels and an even number of taps, so that a GPU fetches two float16 pixels as one chunk."""
    *others, last = window
    taps = last.taps + last.taps % 2
    last = replace(last, taps=taps, after=2 * (last.outputs - 1) + taps - last.before - last.size)
    colours = view((x.shape[0], 4, *x.shape[2:]), lambda i: ex.guarded(ex.within(i[1], x.shape[1]), x[i]))
    return with_padding(colours, [*others, last], channels_last(x.rank))


def _for_pixel_pairs(w: Constant) -> Constant:
    filters, channels, *others, taps = map(int, w.shape)
    shape = (filters, 4, *others, taps + taps % 2)
    zeros = [(0, 0), (0, 4 - channels), *[(0, 0)] * len(others), (0, taps % 2)]
    return Constant((w.key, shape), shape, w.dtype, lambda: np.pad(w.make(), zeros))


def _as_bytes(x: Tensor, w: Tensor, window: Sequence[Slide], target: Target) -> Prepared | None:
    """An input that stays 8-bit, for a product of bytes. Its padding is its zero point."""
    axes, taps = axes_of(x.shape), axes_of(w.shape)
    steps, scale = factored(x[index_of(axes)], axes)
    weights, _ = factored(w[index_of(taps)], taps[1:])
    if not (target.int8_products and centred(weights, taps[1:]) and can_pack(weights)):
        return None
    can_widen = w.shape[1] == x.shape[1] and ix.evaluate(x.shape[1]) >= FEW_CHANNELS
    if not (can_widen or ix.is_multiple(w.shape[1], 4)) or not (parts := centred(steps, axes)):
        return None
    codes: Tensor = View(axes, parts.code)
    if is_padded(window) or not runs_along(codes, 1):
        codes, window = with_padding(codes, window, channels_last(x.rank), parts.zero)
    zero = ex.cast(parts.zero, steps.dtype)
    return view(codes.shape, lambda i: (ex.cast(codes[i], steps.dtype) - zero) * scale), window


def _streamable(x: Tensor, window: Sequence[Slide]) -> Prepared:
    """A CPU kernel streams each pixel's channels. With few of them it reads whole rows, padded beforehand."""
    axes = axes_of(x.shape)
    element = x[index_of(axes)]
    is_plain = element.op == "load" and element.tensor.dtype == element.dtype
    if ix.evaluate(x.shape[1]) >= FEW_CHANNELS:
        return (
            (x, window) if is_plain and runs_along(x, 1) else with_padding(x, window, channels_last(x.rank))
        )
    return (
        (x, window)
        if is_plain and not is_padded(window)
        else with_padding(x, window, memory_order(axes, element))
    )
