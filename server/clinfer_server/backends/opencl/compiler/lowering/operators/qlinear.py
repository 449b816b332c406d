"""The operators that ONNX Runtime's quantiser writes beside QLinearConv: dequantise, compute, quantise.

Each quantised input comes with its scale and zero point, and those of the result follow.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import views
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.tensor import Refusal, Tensor
from clinfer_server.backends.opencl.compiler.ir.views import elementwise
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import EXPRESSIONS
from clinfer_server.backends.opencl.compiler.lowering.operators.matmul import flipped
from clinfer_server.backends.opencl.compiler.lowering.operators.pooling import (
    average_pool,
    global_average_pool,
)
from clinfer_server.backends.opencl.compiler.lowering.operators.quantisation import (
    dequantize,
    matmul_integer,
    quantize,
)
from clinfer_server.backends.opencl.compiler.lowering.operators.reductions import along_rows, softmax
from clinfer_server.backends.opencl.compiler.lowering.operators.shapes import concat
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, operator
from clinfer_server.backends.opencl.compiler.lowering.window_geometry import window_dimensions


def _reals(inputs: Sequence[Any]) -> list[Tensor]:
    return [dequantize(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]


def _like(result: Tensor, first: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    return quantize(result, scale, zero_point or views.full((), 0, first.dtype))


def _register(op: str, operands: int, function: Callable[..., Any]) -> None:
    @operator(f"com.microsoft.QLinear{op}", attributes_of=function)
    def lower(*inputs: Any, **attributes: Any) -> Tensor:
        result = elementwise(partial(function, **attributes), *_reals(inputs[: 3 * operands]))
        return _like(result, inputs[0], *inputs[3 * operands :])


for _op, _operands in {"Add": 2, "Mul": 2, "Sigmoid": 1, "LeakyRelu": 1}.items():
    _register(_op, _operands, EXPRESSIONS[_op])


@operator(
    "com.microsoft.QLinearAveragePool",
    "com.microsoft.QLinearGlobalAveragePool",
    attributes_of=window_dimensions,
)
def average(
    *inputs: Any,
    channels_last: int = 0,
    kernel_shape: Sequence[int] = (),
    count_include_pad: int = 0,
    context: NodeContext,
    **geometry: Any,
) -> Tensor:
    if channels_last:
        raise Refusal("quantised pooling has a kernel for channels first")
    (x,) = _reals(inputs[:3])
    if not kernel_shape:
        return _like(global_average_pool(x), inputs[0], *inputs[3:])
    pooled = average_pool(
        x, kernel_shape=kernel_shape, count_include_pad=count_include_pad, context=context, **geometry
    )
    return _like(pooled, inputs[0], *inputs[3:])


@operator("com.microsoft.QLinearSoftmax")
def softmax_quantised(*inputs: Any, opset: int, axis: int = -1) -> Tensor:
    return _like(along_rows(softmax, _reals(inputs[:3])[0], axis, opset), inputs[0], *inputs[3:])


@operator("com.microsoft.QLinearConcat")
def concat_quantised(scale: Tensor, zero_point: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    return concat(*(quantize(x, scale, zero_point) for x in _reals(inputs)), axis=axis)


@operator("com.microsoft.QGemm")
def gemm_quantised(
    *inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0, context: NodeContext
) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero = inputs[:6]
    bias, scale, zero_point = [*inputs[6:], None, None, None][:3]
    sums = matmul_integer(flipped(a, transA), flipped(b, transB), a_zero, b_zero, context=context)
    sums = elementwise(Expr.__add__, sums, bias) if bias else sums
    result = elementwise(lambda n, p, q: ex.cast(n, ex.FLOAT32) * (p * q * alpha), sums, a_scale, b_scale)
    return _like(result, a, scale, zero_point) if scale else result
