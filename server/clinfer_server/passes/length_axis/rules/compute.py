"""Rules of softmax, reductions, normalisation, matmuls and recurrent layers."""

import math
from collections.abc import Sequence

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from clinfer.tensor_info import DType
from clinfer_server.passes.batch_axis.sizes import UnprovedError
from clinfer_server.passes.batch_axis.transfer.compute import microsoft
from clinfer_server.passes.length_axis.formulas import Number
from clinfer_server.passes.length_axis.rules.context import RuleContext, rule
from clinfer_server.passes.length_axis.tensors import Axis, Tensor

_FLOAT = np.dtype(np.float32)


def extreme(dtype: DType, sign: int) -> Number:
    """The type's greatest value, or with a negative sign its least."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if sign > 0 else np.iinfo(dtype).min
    return sign > 0 if dtype.kind == "b" else sign * math.inf


@rule("Softmax LogSoftmax Hardmax")
def _softmax(ctx: RuleContext) -> None:
    """Padding is minus infinity, below any mask of the model's own, so a row that it masks whole is kept."""
    x = ctx[0]
    axes: Sequence[int] = [ctx.axis(-1)] if ctx.graph.opsets[""] >= 13 else range(ctx.axis(1), x.rank)
    ctx.mask(0, axes, -math.inf)
    [y] = ctx.define(x.axes)
    if ctx.node.op == "Softmax" and len(axes) == 1 and axes[0] in x.padded:
        y.softmax_axis = axes[0]


@rule("LpNormalization")
def _unit_norm(ctx: RuleContext) -> None:
    ctx.mask(0, [ctx.axis(-1)], 0)
    ctx.define(ctx[0].axes)


@rule("CumSum")
def _cumulative_sum(ctx: RuleContext) -> None:
    x, axis = ctx.take(0), range(ctx[0].rank)[ctx.integers(1)[0]]
    if ctx.attribute("reverse") or not x.axes[axis].is_plain:
        ctx.mask(0, [axis], 0)
    ctx.define(x.axes)


@rule("Trilu")
def _triangle(ctx: RuleContext) -> None:
    x = ctx.take(0)
    ctx.define([*x.axes[:-2], Axis(x.length(-2)), Axis(x.length(-1))])


@rule("BatchNormalization LRN")
def _by_channel(ctx: RuleContext) -> None:
    ctx.unmixed([1])


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_normalisation(ctx: RuleContext) -> None:
    x, axis = ctx[0], ctx.axis(-1)
    if any(each >= axis for each in x.padded):
        raise ctx.unproved(0)
    axes = ctx.broadcast(ctx.present)
    statistic = [*axes[:axis], *[None] * (x.rank - axis)]
    ctx.define(axes, statistic, statistic)


@rule(microsoft("SkipLayerNormalization SkipSimplifiedLayerNormalization"))
def _skip_normalisation(ctx: RuleContext) -> None:
    if any(ctx[index].rank - 1 in ctx[index].padded for index in (0, 1)):
        raise ctx.unproved(0)
    ctx.follow()


@rule("InstanceNormalization")
def _instance_normalisation(ctx: RuleContext) -> None:
    """Written out, with both means taken over the row's own elements."""
    [y], x = ctx.unmixed([1]), ctx[0]
    if not (axes := [axis for axis in x.padded if axis >= 2]):
        return
    dtype, spatial = np.promote_types(x.dtype, _FLOAT), range(2, x.rank)
    data, zero = _cast(ctx, ctx.masker.masked(x, axes, 0), x.dtype, dtype), np.zeros((), dtype)
    deviations = ctx.emit("Sub", data, _mean(ctx, data, spatial, y, dtype))
    centred = ctx.emit("Where", ctx.masker.mask(x, axes), deviations, zero)
    variance = _mean(ctx, ctx.emit("Mul", centred, centred), spatial, y, dtype)
    spread = ctx.emit("Sqrt", ctx.emit("Add", variance, zero + ctx.attribute("epsilon", 1e-5)))
    channels = np.array([-1, *[1] * (x.rank - 2)], np.int64)
    scale, bias = (ctx.emit("Reshape", _cast(ctx, ctx[i].name, x.dtype, dtype), channels) for i in (1, 2))
    scaled = ctx.emit("Mul", centred, ctx.emit("Div", scale, spread))
    ctx.replace("Cast", ctx.emit("Add", scaled, bias), to=np_dtype_to_tensor_dtype(x.dtype))


def _cast(ctx: RuleContext, name: str, given: DType, wanted: DType) -> str:
    return name if given == wanted else ctx.emit("Cast", name, to=np_dtype_to_tensor_dtype(wanted))


def _mean(ctx: RuleContext, name: str, axes: Sequence[int], y: Tensor, dtype: DType) -> str:
    """Of a tensor that is shaped as the first input and padded with zeros. It has the rank of `y`.

    A sum divided by the row's own count is exact where a lone run is, unlike a rescaled mean.
    """
    x, keepdims = ctx[0], int(y.rank == ctx[0].rank)
    if ctx.graph.opsets[""] >= 13:
        total = ctx.emit("ReduceSum", name, np.array(axes, np.int64), keepdims=keepdims)
    else:
        total = ctx.emit("ReduceSum", name, axes=tuple(axes), keepdims=keepdims)
    count = ctx.masker.per_row(math.prod(x.axes[axis].size for axis in axes if axis in x.padded), y)
    for axis in axes:
        if axis not in x.padded:
            count = ctx.masker.once("Mul", count, ctx.masker.padded_size(x.name, axis))
    return ctx.emit("Div", total, ctx.masker.once("Cast", count, to=np_dtype_to_tensor_dtype(dtype)))


_GREATEST = "ReduceMax ReduceLogSumExp ArgMax GlobalMaxPool"
_LEAST = "ReduceMin ArgMin"
_MEANS = "ReduceMean GlobalAveragePool"
_SUMS = "ReduceL1 ReduceL2 ReduceLogSum ReduceSum ReduceSumSquare GlobalLpPool"


@rule(_GREATEST, _LEAST, _MEANS, _SUMS, "ReduceProd")
def _reduction(ctx: RuleContext) -> None:
    """The padding holds the reduction's identity. A mean counts only the row's own elements."""
    x, op, labels = ctx[0], ctx.node.op, ctx.signature.operands[0]
    reduced = [axis for axis, label in enumerate(labels) if label not in ctx.signature.outputs[0]]
    if op.startswith("Global"):
        reduced.remove(1)  # The signature gives the channels a new label too.
    axes = [axis for axis in x.padded if axis in reduced]
    [y] = ctx.follow(reads=[labels[axis] for axis in axes])
    if not axes:
        return
    sign = -1 if op in _GREATEST.split() else 1 if op in _LEAST.split() else 0
    ctx.mask(0, axes, extreme(x.dtype, sign) if sign else int(op == "ReduceProd"))
    if op.startswith("Arg"):
        if ctx.attribute("select_last_index"):
            raise ctx.unproved(0)
        y.bound = x.length(axes[0])
    elif op in _MEANS.split():
        if x.dtype.kind != "f":
            raise UnprovedError("takes a mean of integers along the length")
        dtype = np.promote_types(x.dtype, _FLOAT)  # The sum could overflow float16.
        mean = _mean(ctx, _cast(ctx, ctx.new_inputs[0], x.dtype, dtype), reduced, y, dtype)
        ctx.replace("Cast", mean, to=np_dtype_to_tensor_dtype(x.dtype))


@rule("MatMul Gemm Einsum", microsoft("FusedMatMul"))
def _contraction(ctx: RuleContext) -> None:
    """Every factor is masked, since zero times infinity is NaN."""
    operands, (kept,) = ctx.signature
    factors = {index: labels for index, labels in operands.items() if ctx.node.op == "Einsum" or index < 2}
    summed = {labels[axis] for index, labels in factors.items() for axis in ctx[index].padded} - set(kept)
    ctx.follow(reads=summed)
    for index, labels in factors.items():
        x = ctx[index]
        axes = [axis for axis in x.padded if labels[axis] in summed]
        if {labels[axis] for axis in axes} != summed:
            raise UnprovedError("sums along the length, which one of its factors lacks")
        ctx.mask(index, [axis for axis in axes if axis != x.softmax_axis], 0)


@rule("MatMulInteger QLinearMatMul TopK OneHot DFT Det", microsoft("MatMulNBits QGemm"))
def _along_other_axes(ctx: RuleContext) -> None:
    ctx.follow()


@rule("LSTM GRU RNN")
def _recurrent(ctx: RuleContext) -> None:
    x, time = ctx[0], ctx.attribute("layout", 0)
    if x.padded != [time] or any(ctx[index].padded for index in ctx.present[1:]):
        raise ctx.unproved(0)
    ctx.follow(reads=["t"])
    _limit_steps(ctx, 4, time)


@rule("ReverseSequence")
def _reverse_sequences(ctx: RuleContext) -> None:
    ctx.follow()
    if (time := ctx.attribute("time_axis", 0)) in ctx[0].padded:
        _limit_steps(ctx, 1, time)


def _limit_steps(ctx: RuleContext, index: int, time: int) -> None:
    """Give the node each row's length as `sequence_lens`. If it has some, one that is too long must fail."""
    x, given = ctx[0], ctx.get(index)
    if given is None:
        ctx.new_inputs[index] = ctx.masker.vector(x.length(time), x)
        return
    is_too_long = ctx.emit("Greater", given.name, ctx.masker.per_row(x.length(time), given, given.dtype))
    ctx.new_inputs[index] = ctx.emit("Where", is_too_long, np.array(-1, given.dtype), given.name)
