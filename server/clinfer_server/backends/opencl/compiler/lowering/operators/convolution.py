"""Conv. The target chooses the algorithm."""

from collections.abc import Sequence

from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir import views
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Tensor,
)
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, operator
from clinfer_server.backends.opencl.compiler.lowering.window_geometry import (
    kernel_of,
    window_dimensions,
)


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
    context: NodeContext,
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
    window = window_dimensions(
        x.shape[2:], kernel, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad
    )
    return with_bias(context.target.lower_convolution(x, w, window, group), bias)


def with_bias(result: Tensor, bias: Tensor | None) -> Tensor:
    return views.elementwise(Expr.__add__, result, views.along(bias, 1, result.rank)) if bias else result
