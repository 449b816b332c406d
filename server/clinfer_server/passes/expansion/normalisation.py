"""Layer normalisations, with or without a mean, and with a residual added first."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from clinfer.tensor_info import DType
from clinfer_server.passes.expansion.builder import Builder
from clinfer_server.passes.expansion.table import expansion


def standardised(
    out: Builder, x: str, axes: Sequence[int], epsilon: float, dtype: DType, *, centres: bool = True
) -> tuple[str, ...]:
    """`x` with a mean square of 1, its mean if it is centred first, and its inverse deviation."""
    mean = out.emit("ReduceMean", x, axes=axes) if centres else ""
    centred = out.emit("Sub", x, mean) if centres else x
    variance = out.emit("ReduceMean", out.emit("Mul", centred, centred), axes=axes)
    inverse = out.emit("Reciprocal", out.emit("Sqrt", out.emit("Add", variance, np.array(epsilon, dtype))))
    return out.emit("Mul", centred, inverse), mean, inverse


def normalised(
    out: Builder,
    x: str,
    scale: str,
    bias: str = "",
    *,
    epsilon: float,
    axis: int = -1,
    centres: bool = True,
    with_statistics: bool = False,
) -> tuple[str, ...]:
    """The result, the mean and the inverse deviation. All operands have one working type.

    The last two may be left out, unless `with_statistics` asks for them.
    """
    if centres and out.has("LayerNormalization") and not with_statistics:
        return out.emit("LayerNormalization", x, scale, bias, axis=axis, epsilon=float(epsilon)), "", ""
    axes = [out.axis(x, each) for each in range(axis, 0 if axis < 0 else out.rank(x))]
    if not axes:
        raise ValueError(f"it has no axis {axis}")
    standard, *statistics = standardised(out, x, axes, epsilon, out.working_type(scale), centres=centres)
    return out.add(out.emit("Mul", standard, scale), bias), *statistics


def _with_statistics(
    out: Builder, x: str, scale: str, bias: str, axis: int, epsilon: float, centres: bool
) -> tuple[str, ...]:
    """For a node whose second and third outputs are statistics, which are float32."""
    is_wanted = out.wants(1) or out.wants(2)
    y, *statistics = normalised(
        out, x, scale, bias, epsilon=epsilon, axis=axis, centres=centres, with_statistics=is_wanted
    )
    return y, *(each and out.cast(each, np.float32) for each in statistics)


def _standalone(
    out: Builder, x: str, scale: str, bias: str, axis: int, epsilon: float, stash_type: int, *, centres: bool
) -> tuple[str, ...]:
    if stash_type != TensorProto.FLOAT or out.working_type(x) != out.working_type(scale):
        raise ValueError("its statistics are not in float32")
    wide, factor, shift = map(out.widened, (x, scale, bias))
    y, mean, inverse = _with_statistics(out, wide, factor, shift, axis, epsilon, centres)
    return out.narrowed(y, scale), mean, inverse


@expansion("LayerNormalization")
def layer_normalization(
    out: Builder,
    x: str,
    scale: str,
    bias: str = "",
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[str, ...]:
    return _standalone(out, x, scale, bias, axis, epsilon, stash_type, centres=True)


@expansion("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    out: Builder, x: str, scale: str, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[str, str]:
    y, _, inverse = _standalone(out, x, scale, "", axis, epsilon, stash_type, centres=False)
    return y, inverse


def _with_skip(
    out: Builder, x: str, skip: str, scale: str, shift: str, bias: str, epsilon: float, *, centres: bool
) -> tuple[str, ...]:
    # The bias is added first, as the model did before it was fused: it belongs to the matmul that made `x`.
    total = out.add(*map(out.widened, (x, bias, skip)))
    y, mean, inverse = _with_statistics(
        out, total, out.widened(scale), out.widened(shift), -1, epsilon, centres
    )
    return out.narrowed(y, x), mean, inverse, out.narrowed(total, x)


@expansion("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    out: Builder, x: str, skip: str, scale: str, shift: str = "", bias: str = "", *, epsilon: float = 1e-12
) -> tuple[str, ...]:
    return _with_skip(out, x, skip, scale, shift, bias, epsilon, centres=True)


@expansion("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    out: Builder, x: str, skip: str, scale: str, bias: str = "", *, epsilon: float = 1e-12
) -> tuple[str, ...]:
    return _with_skip(out, x, skip, scale, "", bias, epsilon, centres=False)
