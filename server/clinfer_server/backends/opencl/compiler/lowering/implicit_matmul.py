"""Convolution as an implicit matmul (implicit GEMM): the im2col matrix is indexed, and never stored."""

from collections.abc import Sequence

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Tensor,
    view,
)
from clinfer_server.backends.opencl.compiler.lowering.contraction import contract
from clinfer_server.backends.opencl.compiler.lowering.window_geometry import (
    WindowDimension,
    under_window,
)
from clinfer_server.backends.opencl.compiler.target import Target


def implicit_matmul(
    x: Tensor,
    w: Tensor,
    window: Sequence[WindowDimension],
    group: int,
    target: Target,
    *,
    channels_inner: bool,
    real_taps: int | None = None,
) -> Tensor:
    """The channels are K's innermost axis if `channels_inner`, and else its outermost.

    If the weights' last axis has been padded, `real_taps` is its length before that.
    """
    filters, channels = w.shape[0] // group, w.shape[1]
    channel, taps = (-1, slice(-1)) if channels_inner else (0, slice(1, None))
    k_shape = (*w.shape[2:], channels) if channel else w.shape[1:]

    def left(i: Shape, k: Shape) -> Expr:
        element = under_window(x, (i[0], i[-2] * channels + k[channel]), window, i[1:-2], k[taps])
        if real_taps is None or real_taps == window[-1].taps:
            return element
        # The added tap's weight of zero would not stop a NaN or an infinity.
        return ex.where(ex.number(k[taps][-1]) < real_taps, element, 0)

    def right(i: Shape, k: Shape) -> Expr:
        return w[(i[-2] * filters + i[-1], k[channel], *k[taps])]

    outputs = [dim.outputs for dim in window]
    grouped = contract((x.shape[0], *outputs, group, filters), k_shape, left, right, w.dtype, target)
    return view(
        (x.shape[0], w.shape[0], *outputs),
        lambda i: grouped[(i[0], *i[2:], i[1] // filters, i[1] % filters)],
        w.dtype,
    )


def is_depthwise(w: Tensor, group: int) -> bool:
    return w.shape[1] == 1 and group > 1
