"""Elementwise operators: each is one row, its expression. Keyword parameters are its attributes."""

import math
from collections.abc import Callable
from functools import partial, reduce, wraps
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto
from onnx.helper import get_all_tensor_dtypes, tensor_dtype_to_np_dtype

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr, apply, clamp, equal, maximum, minimum, where
from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.compiler.ir.rounding import discontinuous
from clinfer_server.backends.opencl.compiler.ir.tensor import Input, Refusal, Tensor, View, view
from clinfer_server.backends.opencl.compiler.ir.views import elementwise, scalar
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, chosen, operator

exp, expm1, tanh, erf = (partial(apply, name) for name in ("exp", "expm1", "tanh", "erf"))
floor, ceil = partial(apply, "floor"), partial(apply, "ceil")


def real(size: Size) -> Expr:
    return ex.number(size, ex.FLOAT32)


def saturated(x: Expr, dtype: DTypeLike, offset: Expr | None = None) -> Expr:
    """The nearest value of an integer type, with ties to even, moved by `offset`. NaN gives the least."""
    limits = np.iinfo(np.dtype(dtype).name)
    rounded = apply("rint", x) if offset is None else apply("rint", x) + ex.cast(offset, x.dtype)
    # A float may round the greatest value up, and so out of range.
    most = limits.max - (limits.max >> (np.finfo(x.dtype.name).nmant + 1))
    raised = where(rounded > limits.min, rounded, limits.min)
    return ex.cast(minimum(raised, most), dtype)


def truncated(x: Expr, dtype: DTypeLike) -> Expr:
    """A float as an integer. C leaves the result out of range undefined; here it is the least signed value.

    That is the least int32, or int64 where the type needs it, which then wraps to the type.
    """
    signed = np.promote_types(ex.INT32, dtype) if dtype != np.uint64 else ex.INT64
    limit = 2.0 ** (8 * signed.itemsize - 1)
    result = ex.cast(ex.cast(where(apply("fabs", x) < limit, x, -limit), signed), dtype)
    if dtype != np.uint64:
        return result
    is_large = (x >= limit) & (x < 2 * limit)
    return where(is_large, ex.cast(where(is_large, x, 0), dtype), result)


def absolute(x: Expr) -> Expr:
    return apply("fabs", x) if x.dtype.kind == "f" else where(x < 0, -x, x)


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def softplus(x: Expr) -> Expr:
    return maximum(x, 0) + apply("log1p", exp(-absolute(x)))


def gelu(x: Expr, *, approximate: str = "none") -> Expr:
    if chosen("approximate", approximate, {"none": False, "tanh": True}):
        return x * 0.5 * (1 + tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


def shrink(x: Expr, *, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    if x.dtype.kind != "f":
        _refuse(f"Shrink of {x.dtype}")
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0))


def _divide_integers(op: str, a: Expr, b: Expr) -> Expr:
    """Processors trap on a divisor of 0, and of -1 for the least integer, so neither is ever used."""
    if a.dtype == b.dtype and a.dtype.itemsize < 4:  # Mesa 25.0 crashes on an 8-bit remainder
        return ex.cast(_divide_integers(op, ex.cast(a, ex.INT32), ex.cast(b, ex.INT32)), a.dtype)
    minus_one = equal(b, -1) if b.dtype.kind == "i" else ex.FALSE
    result = apply(op, a, where(equal(b, 0) | minus_one, 1, b))
    return where(equal(b, 0), 0, where(minus_one, -result, result))


def divide(a: Expr, b: Expr) -> Expr:
    return a / b if a.dtype.kind == "f" else _divide_integers("div", a, b)


def modulo(a: Expr, b: Expr, *, fmod: int = 0) -> Expr:
    if fmod not in (0, 1):
        raise ValueError(f"its fmod is {fmod}, which is neither 0 nor 1")
    rest = apply("fmod", a, b) if a.dtype.kind == "f" else _divide_integers("rem", a, b)
    if fmod:
        return rest
    zero = where(b < 0, ex.literal(-0.0, b.dtype), 0)
    return where(equal(rest, 0), zero, where((rest < 0) ^ (b < 0), rest + b, rest))


def _real_power(x: Expr, y: Expr) -> Expr:
    result = apply("pow", x, ex.cast(y, x.dtype))
    if y.dtype == x.dtype:
        return result
    # The cast rounds a large odd exponent to an even one.
    is_odd = equal(absolute(apply("fmod", y, 2)) if y.dtype.kind == "f" else y & 1, 1)
    return where(is_odd & (ex.bits(x, f"i{x.dtype.itemsize}") < 0), -absolute(result), result)


def power(x: Expr, y: Expr) -> Expr:
    if y.value in (1, 2, 3, 4):
        return reduce(Expr.__mul__, [x] * int(y.value))
    if x.dtype.kind == "f":
        root = where(equal(x, -math.inf), math.inf, apply("sqrt", x))
        return root if y.value == 0.5 else _real_power(x, y)
    if y.dtype.kind == "f":
        # `pow` may fall a few last places short of a whole root, which the cast would make a whole step.
        near = apply("pow", ex.cast(x, y.dtype), y) * (1 + 4 * float(np.finfo(y.dtype.name).eps))
        return where(equal(floor(y), y), power(x, truncated(y, ex.INT64)), truncated(near, x.dtype))
    # Six bits of the exponent cover every power that does not overflow.
    vanishes = (equal(x, 0) & (y > 0)) | ((absolute(x) > 1) & (y < 0))
    result = where(vanishes, 0, ex.literal(1, x.dtype))
    for bit in range(6):
        result, x = where(equal(y & (1 << bit), 0), result, result * x), x * x
    return result


def shift(x: Expr, count: Expr, *, direction: str) -> Expr:
    """OpenCL wraps the count around, where ONNX shifts every bit out."""
    shifted = apply(chosen("direction", direction, {"LEFT": "shift_left", "RIGHT": "shift_right"}), x, count)
    filling = where(x < 0, ex.literal(-1, x.dtype), 0) if direction == "RIGHT" else 0
    return where((count >= 0) & (count < 8 * x.dtype.itemsize), shifted, filling)


def is_infinite(x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    above = equal(x, math.inf) if detect_positive else ex.FALSE
    return above | (equal(x, -math.inf) if detect_negative else ex.FALSE)


def _function(name: str) -> Callable[[Expr], Expr]:
    return lambda x: apply(name, x if x.dtype.kind == "f" else _refuse(f"{name} of {x.dtype}"))


def _refuse(what: str) -> Expr:
    raise Refusal(f"there is no OpenCL kernel for {what}")


_FUNCTIONS = "Exp Log Sqrt Floor Ceil Expm1 Log1p Erf Sin Cos Tan Sinh Cosh Asin Acos Atan Asinh Acosh Atanh"

EXPRESSIONS: dict[str, Callable[..., Expr]] = {
    "Relu": lambda x: maximum(x, 0),
    "LeakyRelu": lambda x, *, alpha=0.01: where(x < 0, x * alpha, x),
    "ThresholdedRelu": lambda x, *, alpha=1.0: where(x > alpha, x, 0),
    "Elu": lambda x, *, alpha=1.0: where(x < 0, expm1(x) * alpha, x),
    "Celu": lambda x, *, alpha=1.0: maximum(x, 0) + minimum(expm1(x / alpha) * alpha, 0),
    "Selu": lambda x, *, alpha=1.6732632, gamma=1.050701: where(x < 0, expm1(x) * alpha, x) * gamma,
    "Sigmoid": sigmoid,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: clamp(x * alpha + beta, 0, 1),
    "HardSwish": lambda x: x * clamp(x * (1 / 6) + 0.5, 0, 1),
    "Swish": lambda x, *, alpha=1.0: x * sigmoid(x * alpha),
    "Tanh": tanh,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + absolute(x)),
    "Mish": lambda x: x * tanh(softplus(x)),
    "Gelu": gelu,
    "Shrink": shrink,
    **{op: _function(op.lower()) for op in _FUNCTIONS.split()},
    "Round": _function("rint"),
    "Abs": absolute,
    "Neg": lambda x: -x,
    "Sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "Reciprocal": lambda x: 1 / x,
    "PRelu": lambda x, slope: where(x < 0, x * slope, x),
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": divide,
    "Mod": modulo,
    "Sum": lambda *xs: reduce(Expr.__add__, xs),
    "Mean": lambda *xs: reduce(Expr.__add__, xs) / len(xs),
    "Max": lambda *xs: reduce(maximum, xs),
    "Min": lambda *xs: reduce(minimum, xs),
    "Equal": equal,
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "IsNaN": ex.is_nan,
    "IsInf": is_infinite,
    "And": lambda a, b: a & b,
    "Or": lambda a, b: a | b,
    "Xor": lambda a, b: a ^ b,
    "Not": lambda x: ~x,
    "BitwiseAnd": lambda a, b: a & b,
    "BitwiseOr": lambda a, b: a | b,
    "BitwiseXor": lambda a, b: a ^ b,
    "BitwiseNot": lambda x: ~x,
    "BitShift": shift,
    "Where": where,
}

_DISCONTINUOUS = {"Floor", "Ceil", "Round", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}


def _register(op: str, expression: Callable[..., Expr]) -> None:
    @operator(op)
    @wraps(expression)
    def lower(*operands: Tensor, **attributes: Any) -> Tensor:
        return elementwise(partial(expression, **attributes), *operands)


for _op, _expression in EXPRESSIONS.items():
    _register(_op, discontinuous(_expression) if _op in _DISCONTINUOUS else _expression)


@operator("Pow")
def raise_to(x: Tensor, y: Tensor, *, context: NodeContext) -> Tensor:
    if x.dtype.kind != "f" and y.dtype.kind == "f" and context.target.hardware.has_float64:
        y = convert(y, ex.FLOAT64)
    return elementwise(power, x, y, dtype=x.dtype)


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    def limited(value: Expr) -> Expr:
        for limit, bound in ((maximum, min), (minimum, max)):
            if bound is not None:
                value = limit(value, scalar(bound) if isinstance(bound, Tensor) else bound)
        return value

    return elementwise(limited, x)


def element_type(code: int) -> DType:
    """The type that an attribute names."""
    if code not in get_all_tensor_dtypes():
        raise ValueError(f"{code} is not an element type")
    dtype = np.dtype(tensor_dtype_to_np_dtype(code))
    if dtype.kind not in "biuf" or dtype.isbuiltin != 1:
        raise Refusal(f"there are no OpenCL kernels for {dtype} tensors")
    return dtype


def convert(x: Tensor, dtype: DType) -> Tensor:
    function = (
        discontinuous(truncated) if ex.working_type(x.dtype).kind == "f" and dtype.kind in "iu" else ex.cast
    )
    return x if x.dtype == dtype else elementwise(partial(function, dtype=dtype), x, dtype=dtype)


# `saturate` and `round_mode` concern 8-bit floats alone, which are refused by type.
@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = ex.BFLOAT16 if to == TensorProto.BFLOAT16 else element_type(to)
    # A float16 is loaded as a float32, so widening it needs no kernel. An input is still converted once,
    # since a CPU's matmul would convert each element many times.
    stored = x.sources if isinstance(x, View) else [x]
    if (x.dtype, dtype) == (ex.FLOAT16, ex.FLOAT32) and not any(isinstance(each, Input) for each in stored):
        return view(x.shape, x.__getitem__)
    return convert(x, dtype)


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, like.dtype)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = element_type(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise ValueError(f"{x.dtype} and {dtype} differ in width")
    if ex.FLOAT16 in (dtype, x.dtype) or x.dtype == ex.BFLOAT16:
        raise Refusal("OpenCL kernels hold 16-bit floats as float32, so they cannot give its bits")
    reinterpret = ex.cast if ex.BOOL in (dtype, x.dtype) else ex.bits
    return elementwise(partial(reinterpret, dtype=dtype), x)
