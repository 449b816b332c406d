"""Layer, batch, instance, group, Lp and local response normalisation."""

from collections.abc import Sequence
from functools import partial

from onnx import TensorProto

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import views
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape
from clinfer_server.backends.opencl.compiler.ir.reductions import reduction
from clinfer_server.backends.opencl.compiler.ir.tensor import Refusal, Tensor
from clinfer_server.backends.opencl.compiler.ir.views import along, axis_of, elementwise, replaced
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import convert
from clinfer_server.backends.opencl.compiler.lowering.operators.padding import padded
from clinfer_server.backends.opencl.compiler.lowering.operators.reductions import lp_norm, mean, total
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, operator


def inverse_root(x: Tensor, epsilon: float) -> Tensor:
    return elementwise(lambda value: 1 / ex.apply("sqrt", value + epsilon), x)


def standardise(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with a mean of 0 and a variance of 1, its mean, and its inverse deviation; never in float16."""
    x = convert(x, ex.working_type(x.dtype))
    centre = mean(x, axes)
    centred = elementwise(Expr.__sub__, x, centre)
    inverse = inverse_root(mean(elementwise(lambda value: value * value, centred), axes), epsilon)
    return elementwise(Expr.__mul__, centred, inverse), centre, inverse


def _stashed(x: Tensor, stash_type: int, context: NodeContext) -> Tensor:
    """`x` in the type that its statistics are asked to have, if that is wider than float32."""
    if stash_type != TensorProto.DOUBLE:
        return x
    if not context.target.hardware.has_float64:
        raise Refusal("the device has no float64 arithmetic for this stash_type")
    return convert(x, ex.FLOAT64)


def affine(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    scaled = elementwise(
        lambda value, factor: ex.cast(value, factor.dtype) * factor, x, scale, dtype=scale.dtype
    )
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
    context: NodeContext,
) -> list[Tensor]:
    x = _stashed(x, stash_type, context)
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
    channel, wide = min(1, x.rank - 1), ex.working_type(x.dtype)
    scale, bias, centre, variance = (along(convert(p, wide), channel, x.rank) for p in parameters)
    factor = elementwise(Expr.__mul__, inverse_root(variance, epsilon), scale)
    return convert(affine(elementwise(Expr.__sub__, x, centre, dtype=wide), factor, bias), x.dtype)


@operator("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    standard, _, _ = standardise(x, range(2, x.rank), epsilon)
    return affine(standard, along(scale, 1, x.rank), along(bias, 1, x.rank))


@operator("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    context: NodeContext,
) -> Tensor:
    """Before opset 21, the scale and the bias are one to a group."""
    groups = views.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    standard, _, _ = standardise(_stashed(groups, stash_type, context), range(2, groups.rank), epsilon)
    if context.opset >= 21:
        standard = views.reshape(standard, x.shape)
    return views.reshape(
        affine(standard, along(scale, 1, standard.rank), along(bias, 1, standard.rank)), x.shape
    )


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = lp_norm(x, p, partial(total, axes=[axis_of(axis, x.rank)]))
    return elementwise(lambda value, size: ex.where(ex.equal(size, 0), 0, value / size), x, norm)


@operator("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    wide = padded(x, 1, (size - 1) // 2, size // 2, "constant")

    def square(i: Shape, tap: Shape) -> Expr:
        neighbour = wide[replaced(i, 1, i[1] + tap[0])]
        return neighbour * neighbour

    sums = reduction("sum", x.shape, [size], square)
    return elementwise(
        lambda value, near: value * ex.apply("pow", near * (alpha / size) + bias, -beta), x, sums
    )
