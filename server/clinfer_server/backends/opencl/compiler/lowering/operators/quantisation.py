"""Quantisation. A dequantised tensor is a view, so that it stays 8-bit until a kernel reads it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir import views
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape
from clinfer_server.backends.opencl.compiler.ir.reductions import reduce_axes
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant, Refusal, Tensor, compute, view
from clinfer_server.backends.opencl.compiler.ir.views import axis_of, elementwise, replaced
from clinfer_server.backends.opencl.compiler.lowering.operators.block_quantisation import (
    dequantised_weights,
    is_block_weight,
)
from clinfer_server.backends.opencl.compiler.lowering.operators.convolution import conv
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import element_type, saturated
from clinfer_server.backends.opencl.compiler.lowering.operators.matmul import matmul
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, operator

UINT8 = np.dtype(np.uint8)


def _parameter(given: Tensor | None, shape: Shape, axis: int, block_size: int = 0) -> Callable[[Shape], Expr]:
    """A scale or a zero point at each index of `shape`: one in all, one along `axis`, or one to a block."""
    if given is None:
        return lambda _: ex.literal(0, ex.INT32)
    if given.size == 1 or (isinstance(given, Constant) and len(np.unique(given.make())) == 1):
        return lambda _: given[(0,) * given.rank]
    axis = axis_of(axis, len(shape))
    if block_size > 0:
        blocks = replaced(shape, axis, ix.extent(ix.ceil_div(shape[axis], block_size)))
        return lambda i: views.broadcast_at(given, replaced(i, axis, i[axis] // block_size), blocks)
    aligned = views.along(given, axis, len(shape)) if given.rank == 1 else given
    return lambda i: views.broadcast_at(aligned, i, shape)


def _centred(
    q: Tensor, zero_point: Tensor | None, axis: int, dtype: DTypeLike, block_size: int = 0
) -> Tensor:
    zero = _parameter(zero_point, q.shape, axis, block_size)
    return view(q.shape, lambda i: ex.cast(q[i], dtype) - ex.cast(zero(i), dtype))


def dequantize(
    q: Tensor, scale: Tensor, zero_point: Tensor | None = None, axis: int = 1, block_size: int = 0
) -> Tensor:
    steps = _centred(q, zero_point, axis, ex.FLOAT32, block_size)
    step = _parameter(scale, q.shape, axis, block_size)
    return view(q.shape, lambda i: steps[i] * step(i), scale.dtype)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_operator(
    q: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    context: NodeContext,
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    if is_block_weight(q, scale, zero_point, block_size):
        return view(
            q.shape, dequantised_weights(q, scale, zero_point, axis, block_size, context.target), dtype
        )
    return view(q.shape, dequantize(q, scale, zero_point, axis, block_size).__getitem__, dtype)


# `saturate` concerns 8-bit floats alone, which are refused by type.
@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero_point.dtype if zero_point else element_type(output_dtype) if output_dtype else UINT8
    division = element_type(precision) if precision else scale.dtype
    division = division if division.kind == "f" else ex.FLOAT32
    step, zero = (_parameter(given, x.shape, axis, block_size) for given in (scale, zero_point))

    def element(i: Shape) -> Expr:
        return saturated(
            ex.cast(ex.cast(x[i], division) / ex.cast(step(i), division), division), dtype, zero(i)
        )

    return compute(x.shape, element)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> list[Tensor]:
    least, most = (views.reshape(reduce_axes(kind, x, range(x.rank)), ()) for kind in ("min", "max"))

    def step(low: Expr, high: Expr) -> Expr:
        span = ex.maximum(high, 0) - ex.minimum(low, 0)
        return ex.where(span > 0, span / 255, 1)

    scale = elementwise(step, least, most)
    zero_point = elementwise(lambda low, size: saturated(-ex.minimum(low, 0) / size, UINT8), least, scale)
    return [quantize(x, scale, zero_point), scale, zero_point]


@operator("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None, *, context: NodeContext
) -> Tensor:
    return matmul(_centred(a, a_zero, -2, ex.INT32), _centred(b, b_zero, -1, ex.INT32), context.target)


@operator("ConvInteger", attributes_of=conv)
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    return conv(_centred(x, x_zero, 1, ex.INT32), _centred(w, w_zero, 0, ex.INT32), **attributes)


def _requantised(
    sums: Tensor, a_scale: tuple[Tensor, int], b_scale: tuple[Tensor, int], scale: Tensor, zero: Tensor
) -> Tensor:
    """Each operand's scale comes with the axis of `sums` that it may run along."""
    a, b = (_parameter(given, sums.shape, axis) for given, axis in (a_scale, b_scale))

    def element(i: Shape) -> Expr:
        steps = ex.cast(sums[i], ex.FLOAT32) * (a(i) * b(i) / views.scalar(scale))
        return saturated(steps, zero.dtype, views.scalar(zero))

    return compute(sums.shape, element)


@operator("QLinearMatMul")
def matmul_quantised(*inputs: Tensor, context: NodeContext) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    if min(a.rank, b.rank) < 2 and (a_scale.size, b_scale.size) != (1, 1):
        raise Refusal("QLinearMatMul of a vector has a kernel for one scale to each operand")
    return _requantised(
        matmul_integer(a, b, a_zero, b_zero, context=context), (a_scale, -2), (b_scale, -1), scale, zero
    )


@operator("QLinearConv", attributes_of=conv)
def conv_quantised(*inputs: Tensor, **attributes: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    sums = conv(_centred(x, x_zero, 1, ex.INT32), _centred(w, w_zero, 0, ex.INT32), *bias, **attributes)
    return _requantised(sums, (x_scale, 1), (w_scale, 1), scale, zero)
