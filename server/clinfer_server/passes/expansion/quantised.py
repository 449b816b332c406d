"""What ONNX Runtime's quantisers write, and what its optimiser fuses that into."""

from typing import Any

import numpy as np

from clinfer_server.passes.expansion.builder import Builder
from clinfer_server.passes.expansion.table import expansion

INEXACT = ("DynamicQuantizeLSTM",)
"""Their expansions give other results than ONNX Runtime, by as much as 8 bits round."""


def quantised(out: Builder, x: str, scale: str, zero: str, *, like: str) -> str:
    """With no zero point, the codes have the type of `like`."""
    return out.emit("QuantizeLinear", x, scale, zero or np.zeros((), out.dtype(like)))


@expansion("com.microsoft.MatMulIntegerToFloat")
def integer_matmul(
    out: Builder,
    a: str,
    b: str,
    a_scale: str,
    b_scale: str,
    a_zero: str = "",
    b_zero: str = "",
    bias: str = "",
) -> str:
    sums = out.cast(out.emit("MatMulInteger", a, b, a_zero, b_zero), out.working_type(b_scale))
    # The product of the two scales would take a kernel of its own.
    y = out.emit("Mul", out.emit("Mul", sums, out.widened(a_scale)), out.widened(b_scale))
    return out.narrowed(out.add(y, out.widened(bias)), b_scale)


@expansion("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(out: Builder, x: str, b: str, b_scale: str, b_zero: str = "", bias: str = "") -> str:
    a, a_scale, a_zero = out.emit_many("DynamicQuantizeLinear", out.widened(x), outputs=3)
    return integer_matmul(out, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@expansion("com.microsoft.MatMulInteger16")
def matmul_integer16(out: Builder, a: str, b: str) -> str:
    dtype = np.uint32 if out.dtype(a).kind == out.dtype(b).kind == "u" else np.int32
    return out.emit("MatMul", out.cast(a, dtype), out.cast(b, dtype))


@expansion("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(out: Builder, x: str, w: str, r: str, *others: str, **attributes: Any) -> tuple[str, ...]:
    """Only the weights are rounded. So a row's result does not depend on the batch that it is in."""
    bias, lengths, hidden, cell, peepholes, w_scale, w_zero, r_scale, r_zero = others
    w, r = _lstm_weights(out, w, w_scale, w_zero), _lstm_weights(out, r, r_scale, r_zero)
    return out.emit_many("LSTM", x, w, r, bias, lengths, hidden, cell, peepholes, outputs=3, **attributes)


def _lstm_weights(out: Builder, codes: str, scale: str, zero: str) -> str:
    """The codes are transposed, and have a scale for each direction or for each of its outputs."""
    steps = out.emit(
        "Sub",
        out.cast(out.transpose(codes, 0, 2, 1), np.float32),
        out.reshape(out.cast(zero, np.float32), 0, -1, 1),
    )
    return out.emit("Mul", steps, out.reshape(scale, 0, -1, 1))


@expansion("com.microsoft.QLinearWhere")
def qlinear_where(out: Builder, condition: str, *others: str) -> str:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = others
    choices = (out.emit("DequantizeLinear", *each) for each in ((x, x_scale, x_zero), (y, y_scale, y_zero)))
    return quantised(out, out.emit("Where", condition, *choices), scale, zero, like=x)


@expansion("com.microsoft.QLinearReduceMean")
def qlinear_reduce_mean(
    out: Builder,
    x: str,
    x_scale: str,
    x_zero: str = "",
    scale: str = "",
    zero: str = "",
    *,
    axes: tuple[int, ...],
    keepdims: int,
) -> str:
    mean = out.emit(
        "ReduceMean", out.emit("DequantizeLinear", x, x_scale, x_zero), axes=axes, keepdims=keepdims
    )
    return quantised(out, mean, scale, zero, like=x)
