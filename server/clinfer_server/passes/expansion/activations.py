"""The Gelu family, and other activations with a bias added first."""

import math

import numpy as np

from clinfer.tensor_info import DType
from clinfer_server.passes.expansion.builder import Builder
from clinfer_server.passes.expansion.table import expansion


def _gelu(out: Builder, x: str, dtype: DType, approximate: str = "none") -> str:
    if out.has("Gelu"):
        return out.emit("Gelu", x, approximate=approximate)

    def times(y: str, factor: float) -> str:
        return out.emit("Mul", y, np.array(factor, dtype))

    if approximate == "tanh":
        cube = out.emit("Mul", out.emit("Mul", x, x), x)
        odd = out.emit("Tanh", times(out.add(x, times(cube, 0.044715)), math.sqrt(2 / math.pi)))
    else:
        odd = out.emit("Erf", times(x, math.sqrt(0.5)))
    return out.emit("Mul", times(x, 0.5), out.emit("Add", odd, np.array(1, dtype)))


def _biased(out: Builder, x: str, *others: str) -> str:
    return out.add(*map(out.widened, (x, *others)))


@expansion("com.microsoft.Gelu")
def gelu(out: Builder, x: str) -> str:
    return bias_gelu(out, x, "")


@expansion("com.microsoft.BiasGelu")
def bias_gelu(out: Builder, x: str, bias: str) -> str:
    return out.narrowed(_gelu(out, _biased(out, x, bias), out.working_type(x)), x)


@expansion("com.microsoft.FastGelu")
def fast_gelu(out: Builder, x: str, bias: str = "") -> str:
    return out.narrowed(_gelu(out, _biased(out, x, bias), out.working_type(x), "tanh"), x)


@expansion("com.microsoft.GemmFastGelu")
def gemm_fast_gelu(out: Builder, x: str, weights: str, bias: str = "") -> str:
    return fast_gelu(out, out.emit("MatMul", x, weights), bias)


@expansion("com.microsoft.QuickGelu")
def quick_gelu(out: Builder, x: str, *, alpha: float = 1.702) -> str:
    wide = out.widened(x)
    scaled = wide if alpha == 1 else out.emit("Mul", wide, np.array(alpha, out.working_type(x)))
    return out.narrowed(out.emit("Mul", wide, out.emit("Sigmoid", scaled)), x)


@expansion("com.microsoft.BiasSplitGelu")
def bias_split_gelu(out: Builder, x: str, bias: str) -> str:
    left, right = out.split(_biased(out, x, bias), [out.fixed_size(bias, 0) // 2] * 2, -1)
    return out.narrowed(out.emit("Mul", left, _gelu(out, right, out.working_type(x))), x)


@expansion("com.microsoft.BiasAdd")
def bias_add(out: Builder, x: str, bias: str, skip: str) -> str:
    return out.narrowed(_biased(out, x, bias, skip), x)


@expansion("com.microsoft.BiasSoftmax")
def bias_softmax(out: Builder, x: str, bias: str, *, is_inner_broadcast: int, axis: int = 1) -> str | None:
    """A row is everything from `axis` on."""
    rank = out.rank(x)
    if is_inner_broadcast and out.rank(bias) != rank:  # Its rows would repeat, which Add does not do.
        return None
    axis, scores = range(rank)[axis], _biased(out, x, bias)
    if axis == rank - 1:
        return out.narrowed(out.emit("Softmax", scores, axis=axis), x)
    rows = out.emit("Softmax", out.reshape(scores, *[0] * axis, -1), axis=axis)
    return out.narrowed(out.emit("Reshape", rows, out.emit("Shape", x)), x)
