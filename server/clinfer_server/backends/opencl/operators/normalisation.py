"""Normalisations."""

from collections.abc import Sequence

from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir.expr import Expr
from clinfer_server.backends.opencl.ir.tensor import Refusal, Tensor
from clinfer_server.backends.opencl.ir.views import along, axis_of, elementwise
from clinfer_server.backends.opencl.operators.elementwise import convert
from clinfer_server.backends.opencl.operators.reductions import mean
from clinfer_server.backends.opencl.operators.table import operator


def inverse_root(x: Tensor, epsilon: float) -> Tensor:
    return elementwise(lambda value: 1 / ex.apply("sqrt", value + epsilon), x)


def standardise(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with a mean of 0 and a variance of 1, its mean, and its inverse deviation; never in float16."""
    x = convert(x, ex.working_type(x.dtype))
    centre = mean(x, axes)
    centred = elementwise(Expr.__sub__, x, centre)
    inverse = inverse_root(mean(elementwise(lambda value: value * value, centred), axes), epsilon)
    return elementwise(Expr.__mul__, centred, inverse), centre, inverse


def affine(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    scaled = elementwise(Expr.__mul__, x, scale, dtype=scale.dtype)
    return elementwise(Expr.__add__, scaled, bias) if bias else scaled


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    standard, centre, inverse = standardise(x, range(axis_of(axis, x.rank), x.rank), epsilon)
    return [affine(standard, scale, bias), convert(centre, ex.FLOAT32), convert(inverse, ex.FLOAT32)]


@operator("BatchNormalization")
def batch_normalization(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Tensor:
    if training_mode or not spatial:
        raise Refusal("BatchNormalization has a kernel for inference, with one set of statistics per channel")
    channel = min(1, x.rank - 1)
    scale, bias, centre, variance = (along(convert(p, x.dtype), channel, x.rank) for p in parameters)
    factor = elementwise(Expr.__mul__, inverse_root(variance, epsilon), scale)
    return affine(elementwise(Expr.__sub__, x, centre), factor, bias)
