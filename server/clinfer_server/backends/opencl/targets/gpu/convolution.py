"""Lowering a convolution for a GPU: a window reduction, Winograd's method, or an implicit GEMM."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clinfer_server.backends.opencl.compiler.costs import Rates
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Constant,
    Tensor,
    view,
)
from clinfer_server.backends.opencl.compiler.lowering import winograd
from clinfer_server.backends.opencl.compiler.lowering.implicit_matmul import implicit_matmul, is_depthwise
from clinfer_server.backends.opencl.compiler.lowering.packed_dot import as_int8_input
from clinfer_server.backends.opencl.compiler.lowering.window_geometry import (
    WindowDimension,
    WindowedInput,
    channels_last,
    runs_along,
    with_padding,
)
from clinfer_server.backends.opencl.compiler.lowering.window_reduction import over_window
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.opencl.targets.gpu.packed_dots import dots_of
from clinfer_server.backends.opencl.targets.gpu.winograd import best_tile

_MIN_STEM_TAPS = 5
_MAX_SMALL_GROUP = 8


def lower_convolution(
    x: Tensor,
    w: Tensor,
    window: Sequence[WindowDimension],
    group: int,
    target: Target,
    rates: Rates,
    budget: int,
) -> Tensor:
    """Winograd's method may grow the weights by `budget` elements."""
    if is_depthwise(w, group) or _has_small_groups(x, w, window, group):
        return over_window("sum", x, window, x.dtype, target, w)
    if dots_of(target).int8 and (codes := as_int8_input(x, w, window)):
        return implicit_matmul(codes[0], w, codes[1], group, target, channels_inner=True)
    # The transforms would magnify the rounding of float16, and take values out of its range.
    may_transform = group == 1 and target.options.winograd and not target.half_precision
    if may_transform and (tile := best_tile(w, window, x.shape[0], rates, budget)):
        return winograd.convolve(x, w, window, tile, target)
    real_taps = window[-1].taps
    if target.half_precision and isinstance(w, Constant) and _is_stem(x, w, window[-1]):
        (x, window), w = _in_pixel_pairs(x, window), _for_pixel_pairs(w)
    # K follows the input's order in memory: a network's own input is usually channels first.
    return implicit_matmul(x, w, window, group, target, channels_inner=runs_along(x, 1), real_taps=real_taps)


def _has_small_groups(x: Tensor, w: Tensor, window: Sequence[WindowDimension], group: int) -> bool:
    """A few filters to a group would leave a matmul's tiles mostly empty."""
    filters, channels = int(w.shape[0]) // group, w.shape[1]
    if not isinstance(channels, int) or x.size == 0:
        return False
    return group > 1 and max(filters, channels) * window[-1].stride <= _MAX_SMALL_GROUP


def _is_stem(x: Tensor, w: Tensor, dim: WindowDimension) -> bool:
    """A large filter with stride 2 over an image's 3 or 4 channels, as in ResNet's first layer."""
    is_large = dim.stride == 2 and dim.dilation == 1 and dim.taps >= _MIN_STEM_TAPS
    return is_large and x.shape[1] == w.shape[1] and w.shape[1] in (3, 4) and x.dtype == ex.FLOAT32


def _in_pixel_pairs(x: Tensor, window: Sequence[WindowDimension]) -> WindowedInput:
    """Pad to four channels and an even number of taps, so that two float16 pixels are one chunk."""
    *others, last = window
    taps = last.taps + last.taps % 2
    last = replace(last, taps=taps, after=2 * (last.outputs - 1) + taps - last.before - last.size)
    padded = view((x.shape[0], 4, *x.shape[2:]), lambda i: ex.masked(ex.within(i[1], x.shape[1]), x[i]))
    return with_padding(padded, [*others, last], channels_last(x.rank))


def _for_pixel_pairs(w: Constant) -> Constant:
    """The filters, padded with zeros to match."""
    filters, channels, *others, taps = map(int, w.shape)
    shape = (filters, 4, *others, taps + taps % 2)
    zeros = [(0, 0), (0, 4 - channels), *[(0, 0)] * len(others), (0, taps % 2)]
    return Constant((w.key, shape), shape, w.dtype, lambda: np.pad(w.make(), zeros))
