"""Layer normalisations, with or without a mean, and with a residual added first."""

import numpy as np
from onnx import TensorProto

from clinfer_server.passes.expansion.builder import Builder
from clinfer_server.passes.expansion.table import expansion


def normalised(
    out: Builder, x: str, scale: str, bias: str = "", *, epsilon: float, axis: int = -1, centres: bool = True
) -> tuple[str, ...]:
    """The result, the mean and the inverse deviation. All operands have one working type."""
    if centres and out.has("LayerNormalization"):
        return out.emit_many(
            "LayerNormalization", x, scale, bias, outputs=3, axis=axis, epsilon=float(epsilon)
        )
    axes = [out.axis(x, each) for each in range(axis, 0 if axis < 0 else out.rank(x))]
    if not axes:
        raise ValueError(f"it has no axis {axis}")
    mean = out.emit("ReduceMean", x, axes=axes) if centres else ""
    centred = out.emit("Sub", x, mean) if centres else x
    squares = out.emit("Mul", centred, centred)
    variance = out.emit("ReduceMean", squares, axes=axes)
    deviation = out.emit("Sqrt", out.emit("Add", variance, np.array(epsilon, out.working_type(scale))))
    inverse = out.emit("Reciprocal", deviation)
    return out.add(out.emit("Mul", out.emit("Mul", centred, inverse), scale), bias), mean, inverse


def _standalone(
    out: Builder, x: str, scale: str, bias: str, axis: int, epsilon: float, stash_type: int, *, centres: bool
) -> tuple[str, ...]:
    if stash_type != TensorProto.FLOAT or out.working_type(x) != out.working_type(scale):
        raise ValueError("its statistics are not in float32")
    y, *statistics = normalised(
        out, *map(out.widened, (x, scale, bias)), epsilon=epsilon, axis=axis, centres=centres
    )
    mean, inverse = (each and out.cast(each, np.float32) for each in statistics)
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
    y, *statistics = normalised(
        out, total, out.widened(scale), out.widened(shift), epsilon=epsilon, centres=centres
    )
    mean, inverse = (each and out.cast(each, np.float32) for each in statistics)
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
