"""Convolutions and matmuls with a transposition, a factor, a residual or an activation fused in."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from clinfer_server.passes.expansion.builder import Builder
from clinfer_server.passes.expansion.table import expansion

_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
"""Each activation's attributes, in the order of a convolution's `activation_params`."""


def _activated(out: Builder, x: str, activation: str, **attributes: float) -> str:
    if not activation and not attributes:
        return x
    if attributes.keys() - _PARAMETERS[activation]:
        raise ValueError(f"{activation} does not take all of {sorted(attributes)}")
    wide = out.widened(x)
    match activation:
        case "HardSwish" if not out.has(activation):
            y = out.emit("Mul", wide, out.emit("HardSigmoid", wide, alpha=1 / 6, beta=0.5))
        case "ScaledTanh" | "ParametricSoftplus":
            alpha, beta = (np.array(attributes[key], out.working_type(x)) for key in ("alpha", "beta"))
            inner = out.emit(
                "Tanh" if activation == "ScaledTanh" else "Softplus", out.emit("Mul", wide, beta)
            )
            y = out.emit("Mul", inner, alpha)
        case _:
            y = out.emit_many(activation, wide, outputs=1, **attributes)[0]
    return out.narrowed(y, x)


@expansion("com.microsoft.FusedConv")
def fused_conv(
    out: Builder,
    x: str,
    weights: str,
    bias: str = "",
    residual: str = "",
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> str:
    y = out.add(out.emit("Conv", x, weights, bias, **window), residual)
    keys = _PARAMETERS[activation] if activation else ()
    return _activated(out, y, activation, **dict(zip(keys, activation_params, strict=True)))


@expansion("com.microsoft.FusedGemm")
def fused_gemm(out: Builder, a: str, b: str, c: str = "", *, activation: str = "", **attributes: Any) -> str:
    own = [key for key in attributes if key.startswith("activation_")]
    parameters = {key.removeprefix("activation_"): attributes.pop(key) for key in own}
    return _activated(out, out.emit("Gemm", a, b, c, **attributes), activation, **parameters)


def _transposed(out: Builder, x: str, swaps: int, moves_batch: int) -> str:
    """`moves_batch` says that the rows are on the first axis, before the batch's axes."""
    if not (swaps or moves_batch) or (rank := out.rank(x)) < 2:
        return x
    *batch, rows, columns = (*range(1, rank - 1), 0, rank - 1) if moves_batch else range(rank)
    return out.transpose(x, *batch, *((columns, rows) if swaps else (rows, columns)))


@expansion("com.microsoft.FusedMatMul com.microsoft.TransposeMatMul")
def fused_matmul(
    out: Builder,
    a: str,
    b: str,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> str:
    # The factor may be what keeps a float16 product in range.
    left, right = (a, b) if alpha == 1 else map(out.widened, (a, b))
    y = out.emit(
        "MatMul", _transposed(out, left, transA, transBatchA), _transposed(out, right, transB, transBatchB)
    )
    return y if alpha == 1 else out.narrowed(out.emit("Mul", y, np.array(alpha, out.working_type(a))), a)
