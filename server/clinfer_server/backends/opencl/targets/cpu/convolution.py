"""Lowering a convolution for a CPU: a window reduction, Winograd's method, or an implicit GEMM."""

from collections.abc import Sequence
from functools import reduce

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir import views
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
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
from clinfer_server.backends.opencl.compiler.lowering.contraction import factored
from clinfer_server.backends.opencl.compiler.lowering.implicit_matmul import implicit_matmul, is_depthwise
from clinfer_server.backends.opencl.compiler.lowering.packed_dot import PackedDots, as_int8_input
from clinfer_server.backends.opencl.compiler.lowering.window_geometry import (
    FEW_CHANNELS,
    WindowDimension,
    WindowedInput,
    channels_last,
    is_padded,
    runs_along,
    with_padding,
)
from clinfer_server.backends.opencl.compiler.lowering.window_reduction import is_planar, over_window
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.opencl.targets.cpu.narrow_floats import loads_narrow_input


def lower_convolution(
    x: Tensor,
    w: Tensor,
    window: Sequence[WindowDimension],
    group: int,
    target: Target,
    dots: PackedDots,
    budget: int,
) -> Tensor:
    """Winograd's method may grow the weights by `budget` elements."""
    if is_depthwise(w, group) or _has_few_filters(x, w, window, group, target):
        return _as_window_reduction(x, w, window, target)
    # The transforms would magnify the rounding of bfloat16.
    may_transform = group == 1 and target.options.winograd and not dots.bfloat16
    costs = winograd.Costs(weight=8, transform=12, least_channels=target.hardware.vector_width)
    if may_transform and (tile := winograd.best_tile(wide := _widened(w), window, costs, budget)):
        y = winograd.convolve(x, wide, window, tile, target)
        return y if wide is w else view(y.shape, y.__getitem__, w.dtype)
    x, window = (dots.int8 and as_int8_input(x, w, window)) or _streamable(x, window)
    return implicit_matmul(x, w, window, group, target, channels_inner=True)


def _widened(w: Tensor) -> Tensor:
    """float16 weights as float32, which the transforms need."""
    if not (isinstance(w, Constant) and w.dtype == ex.FLOAT16):
        return w
    return Constant((w.key, "float32"), map(int, w.shape), ex.FLOAT32, lambda: w.make().astype(ex.FLOAT32))


def _has_few_filters(
    x: Tensor, w: Tensor, window: Sequence[WindowDimension], group: int, target: Target
) -> bool:
    """A few filters to a group would leave a matmul's vectors mostly empty."""
    filters = int(w.shape[0]) // group
    if not isinstance(w.shape[1], int) or x.size == 0:
        return False
    return filters * 3 <= target.hardware.vector_width and is_planar(x, window, target)


def _as_window_reduction(x: Tensor, w: Tensor, window: Sequence[WindowDimension], target: Target) -> Tensor:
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
    unscaled, scale = factored(element, axes[kept:])
    if unscaled is element or x.dtype != ex.FLOAT32:
        return x, None
    return View(axes, unscaled), View(axes[:kept], scale)


def _streamable(x: Tensor, window: Sequence[WindowDimension]) -> WindowedInput:
    """The input in a layout that the micro-kernel streams: channels last, or padded if they are few."""
    axes = axes_of(x.shape)
    element = x[index_of(axes)]
    is_plain = element.op == "load" and not loads_narrow_input(element)
    if ix.evaluate(x.shape[1]) >= FEW_CHANNELS:
        return (
            (x, window) if is_plain and runs_along(x, 1) else with_padding(x, window, channels_last(x.rank))
        )
    return (
        (x, window)
        if is_plain and not is_padded(window)
        else with_padding(x, window, memory_order(axes, element))
    )
