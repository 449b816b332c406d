"""Transfer functions of elementwise operators, reductions, matmuls, convolutions and recurrent layers."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

from clinfer_server.passes.batch_axis.facts import Fact
from clinfer_server.passes.batch_axis.sizes import UnprovedError
from clinfer_server.passes.batch_axis.transfer.context import (
    TRANSFER_FUNCTIONS,
    Labels,
    TransferContext,
    aligned,
    renamed,
    transfer,
)


def microsoft(ops: str) -> str:
    return " ".join(f"com.microsoft.{op}" for op in ops.split())


ELEMENTWISE = (
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast",
    "Ceil Celu Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish",
    "Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu",
    "Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh",
    "ThresholdedRelu Where Xor BitCast Expm1 Log1p",
    microsoft("BiasGelu FastGelu Gelu QuickGelu"),
)


@transfer(*ELEMENTWISE)
def _elementwise(ctx: TransferContext) -> list[Fact]:
    ctx.accept_scales(*ctx.present)
    facts = [ctx[index] if ctx[index].per_request else ctx.take(index) for index in ctx.present]
    rank = max(fact.rank for fact in facts)
    [y] = ctx.combine([(fact, aligned(fact.rank)) for fact in facts], aligned(rank), broadcasts=True)
    if any(fact.per_request for fact in facts):
        return [replace(y, outer=y.outer or 1, per_request=y.axis is None)]
    return [y]


def _along(ctx: TransferContext, axes: Sequence[int], parameters: Sequence[int] = ()) -> list[Fact]:
    """The result has the first input's shape, and mixes elements along these axes only."""
    x = ctx[0]
    if x.axis in [range(x.rank)[axis] for axis in axes]:
        raise UnprovedError("works across the rows of the batch")
    others = [(ctx[i], aligned(ctx[i].rank)) for i in parameters if ctx.get(i)]
    return ctx.combine([(ctx.take(0), aligned(x.rank)), *others], aligned(x.rank), broadcasts=True)


@transfer("Clip", "ai.onnx.ml.Binarizer")
def _with_scalars(ctx: TransferContext) -> list[Fact]:
    return _along(ctx, ())


@transfer("CastLike")
def _cast_like(ctx: TransferContext) -> list[Fact]:
    ctx.accounted.add(1)
    return _along(ctx, ())


@transfer("Dropout")
def _dropout(ctx: TransferContext) -> list[Fact]:
    return _along(ctx, ()) * 2


@transfer("Softmax LogSoftmax Hardmax")
def _softmax(ctx: TransferContext) -> list[Fact]:
    return _along(ctx, [ctx.axis(-1)] if ctx.opset >= 13 else range(ctx.axis(1), ctx[0].rank))


@transfer(microsoft("QLinearSoftmax"))
def _quantised_softmax(ctx: TransferContext) -> list[Fact]:
    axis = ctx.axis(-1)
    return _along(ctx, [axis] if ctx.attribute("opset", 0) >= 13 else range(axis, ctx[0].rank))


@transfer("LpNormalization")
def _unit_norm(ctx: TransferContext) -> list[Fact]:
    return _along(ctx, [ctx.axis(-1)])


@transfer("MeanVarianceNormalization")
def _standardise(ctx: TransferContext) -> list[Fact]:
    return _along(ctx, ctx.attribute("axes", (0, 2, 3)) or range(ctx[0].rank))


@transfer("CumSum CumProd")
def _cumulative(ctx: TransferContext) -> list[Fact]:
    return _along(ctx, ctx.integers(1, "axes"))


@transfer("Trilu")
def _triangle(ctx: TransferContext) -> list[Fact]:
    return _along(ctx, (-2, -1))


@transfer("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_normalisation(ctx: TransferContext) -> list[Fact]:
    axis = ctx.axis(-1)
    [y] = _along(ctx, range(axis, ctx[0].rank), parameters=(1, 2))
    statistic = replace(y, sizes=(*y.shape[:axis], *[1] * (y.rank - axis)))
    return [y, statistic, statistic]


@transfer("QuantizeLinear DequantizeLinear", microsoft("QuantizeLinear DequantizeLinear"))
def _quantisation(ctx: TransferContext) -> list[Fact]:
    if ctx.node.op == "DequantizeLinear" and ctx[0].axis is not None:
        ctx.accept_scales(1, 2)
    scales = [ctx[index] for index in ctx.present[1:] if ctx[index].size != 1]
    [y] = _along(ctx, [ctx.axis(1)] if scales else (), [1] if any(s.rank > 1 for s in scales) else [])
    return [replace(y, outer=y.outer or 1)]


@transfer("DynamicQuantizeLinear")
def _dynamic_quantisation(ctx: TransferContext) -> list[Fact]:
    x = ctx.take(0)
    scalar = Fact((), per_request=x.axis is not None)
    return [Fact(x.shape, x.outer or 1), scalar, scalar]


@transfer(microsoft("DynamicQuantizeLSTM DynamicQuantizeMatMul"))
def _fused_dynamic_quantisation(ctx: TransferContext) -> list[Fact]:
    raise UnprovedError("works out one scale for the whole batch, inside the operator")


@transfer(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum",
    "ReduceSumSquare ArgMax ArgMin",
)
def _reduction(ctx: TransferContext) -> list[Fact]:
    rank = ctx[0].rank
    axes: Sequence[int] = [ctx.axis()] if ctx.node.op.startswith("Arg") else ctx.integers(1, "axes")
    if not axes and not ctx.attribute("noop_with_empty_axes"):
        axes = range(rank)
    labels = renamed(rank, axes)
    ones = {label: 1 for label in labels if not isinstance(label, int)}
    kept = [label for label in labels if ctx.attribute("keepdims", 1) or label not in ones]
    return ctx.follow({0: aligned(rank)}, kept, sizes=ones)


@transfer("TopK")
def _top_k(ctx: TransferContext) -> list[Fact]:
    labels = renamed(ctx[0].rank, [ctx.axis(-1)])
    return ctx.follow({0: aligned(ctx[0].rank)}, labels, labels)


@transfer("DFT")
def _fourier(ctx: TransferContext) -> list[Fact]:
    axes = ctx.integers(2, "axis") or [-2 if ctx.opset >= 20 else 1]
    return ctx.follow({0: aligned(ctx[0].rank)}, renamed(ctx[0].rank, [*axes, -1]))


@transfer("MatMul", microsoft("FusedMatMul"))
def _matmul(ctx: TransferContext) -> list[Fact]:
    if ctx.attribute("transBatchA") or ctx.attribute("transBatchB"):
        raise UnprovedError("has a form that no rule covers")
    a, b = ctx[0].rank, ctx[1].rank
    rows, columns = ["m"][: a - 1], ["n"][: b - 1]
    left = ["k", *rows] if ctx.attribute("transA") else [*rows, "k"]
    right = [*columns, "k"] if ctx.attribute("transB") else ["k", *columns]
    operands = {0: [*aligned(a - 2), *left], 1: [*aligned(b - 2), *right]}
    return ctx.follow(operands, [*aligned(max(a, b) - 2), *rows, *columns], broadcasts=True)


@transfer("MatMulInteger", "QLinearMatMul", microsoft("QGemm"))
def _quantised_matmul(ctx: TransferContext) -> Sequence[Fact]:
    operands = {0: [2], 1: [3]} if ctx.node.op == "MatMulInteger" else {0: [1, 2], 3: [4, 5]}
    is_batched = any(ctx[operand].axis is not None for operand in operands)
    for operand, parameters in operands.items():
        is_weights = operand and ctx[operand].axis is None and ctx[operand].rank == 2
        if is_batched and not is_weights and any(ctx[i].size != 1 for i in parameters if ctx.get(i)):
            raise UnprovedError("has a scale or a zero point for each place along an axis")
    if ctx.node.op == "QGemm":
        return ctx.like("Gemm", [0, 3, 6])
    [y] = ctx.like("MatMul", list(operands))
    if ctx.node.op == "MatMulInteger":
        ctx.accept_scales(*(zero for operand, [zero] in operands.items() if ctx[operand].axis is not None))
    return [replace(y, outer=y.outer or 1)]


@transfer("Gemm", microsoft("FusedGemm"))
def _gemm(ctx: TransferContext) -> list[Fact]:
    operands = {0: "km" if ctx.attribute("transA") else "mk", 1: "nk" if ctx.attribute("transB") else "kn"}
    if bias := ctx.get(2):
        operands[2] = "mn"[2 - bias.rank :]
    return ctx.follow(operands, "mn", broadcasts=True)


@transfer(microsoft("MatMulNBits"))
def _n_bit_matmul(ctx: TransferContext) -> list[Fact]:
    rank = ctx[0].rank
    labels = renamed(rank, [-1])
    return ctx.follow({0: aligned(rank)}, labels, sizes={labels[-1]: ctx.attribute("N")})


@transfer(microsoft("GatherBlockQuantized"))
def _quantised_gather(ctx: TransferContext) -> list[Fact]:
    """Each byte of uint8 data holds several elements of the last axis."""
    *shape, last = ctx[0].shape
    if ctx[0].dtype is None or not isinstance(last, int):
        raise UnprovedError("has a form that no rule covers")
    shape.append(last * 8 // ctx.attribute("bits", 4) if ctx[0].dtype == "uint8" else last)
    data, indices = aligned(len(shape)), renamed(ctx[1].rank, range(ctx[1].rank))
    axis = range(len(shape))[ctx.attribute("gather_axis", 0)]
    sizes = dict(zip(data, shape, strict=True))
    return ctx.follow({1: indices}, [*data[:axis], *indices, *data[axis + 1 :]], sizes=sizes)


@transfer("Einsum")
def _einsum(ctx: TransferContext) -> list[Fact]:
    left, arrow, right = ctx.attribute("equation").replace(" ", "").partition("->")
    terms = left.split(",")
    spans = [ctx[index].rank - len(term.replace("...", "")) for index, term in enumerate(terms)]
    if not arrow:
        right = "..." + "".join(sorted(each for each in left if each.isalpha() and left.count(each) == 1))
    operands = dict(enumerate(map(_term_labels, terms, map(aligned, spans))))
    return ctx.follow(operands, _term_labels(right, aligned(max(spans))), broadcasts=True)


def _term_labels(term: str, ellipsis: Labels) -> list[Hashable]:
    before, dots, after = term.partition("...")
    return [*before, *(ellipsis if dots else ()), *after]


def _by_signature(signature: str, ctx: TransferContext) -> list[Fact]:
    """Labels as in Einsum, with "b" for the only axis that may be the batch. An input with none is shared.

    "..." stands for the first input's other axes, "*" for as many new ones, and "_" for an input's own.
    """
    terms, results = (side.split(",") for side in signature.split("->"))
    span = max(ctx[0].rank - len(terms[0].strip("._")), 0)
    operands = {}
    for index, term in enumerate(terms):
        if term and ctx.get(index):
            own = [(index, axis) for axis in range(ctx[index].rank - len(term) + 1)]
            operands[index] = [*term[:-1], *own] if "_" in term else _term_labels(term, aligned(span))
    new = renamed(span, range(span))
    outputs = [
        _term_labels(term.replace("*", "..."), new if "*" in term else aligned(span)) for term in results
    ]
    if any(ctx[i].axis not in (None, term.index("b")) for i, term in operands.items()):
        raise UnprovedError("works across the rows of the batch")
    return ctx.follow(operands, *outputs)


_SIGNATURES = {
    "b...->b*": "Conv ConvTranspose QLinearConv AveragePool LpPool MaxPool GlobalAveragePool GlobalLpPool "
    "GlobalMaxPool DepthToSpace SpaceToDepth",  # MaxPool's indices depend on the row, so they are left out
    "b...->b...": "InstanceNormalization GroupNormalization LRN",
    "b...,b_->b*": "GridSample",
    "b...,,b_,,b_->b*": "DeformConv",
    "bmn->b": "Det",
    "bti->bfkc": "STFT",
    "bf->bf": "ai.onnx.ml.Imputer ai.onnx.ml.Normalizer ai.onnx.ml.Scaler",
    "bf->bn": "ai.onnx.ml.ArrayFeatureExtractor ai.onnx.ml.LinearRegressor ai.onnx.ml.SVMRegressor "
    "ai.onnx.ml.TreeEnsemble ai.onnx.ml.TreeEnsembleRegressor",
    "bf->b,bn": "ai.onnx.ml.LinearClassifier ai.onnx.ml.SVMClassifier ai.onnx.ml.TreeEnsembleClassifier",
    "bt,bt,,,,,,bt,bt->bth,b,bth": microsoft("EmbedLayerNormalization"),
    "bti,,,b_,xb_,b_->bth": microsoft("Attention"),
    "bt_,b_,b_,,b_,b_,b_,b_->bth,bnsd,bnse": microsoft("MultiHeadAttention"),
    "bth,bth->bth,btx,btx,bth": microsoft("SkipLayerNormalization SkipSimplifiedLayerNormalization"),
}
for _signature, _ops in _SIGNATURES.items():
    transfer(_ops)(partial(_by_signature, _signature))


@transfer("BatchNormalization")
def _batch_normalisation(ctx: TransferContext) -> list[Fact]:
    if ctx.attribute("training_mode"):
        raise UnprovedError("takes statistics across the rows of the batch")
    return _by_signature("b...->b...", ctx)


@transfer("ConvInteger")
def _integer_convolution(ctx: TransferContext) -> list[Fact]:
    if ctx[0].axis is not None:
        ctx.accept_scales(2)
    return [replace(y, outer=y.outer or 1) for y in TRANSFER_FUNCTIONS["Conv"](ctx)]


@transfer("LSTM GRU RNN")
def _recurrent(ctx: TransferContext) -> list[Fact]:
    by_layout = ("tbi,,,,b,dbh,dbh->tdbh,dbh,dbh", "bti,,,,b,bdh,bdh->btdh,bdh,bdh")
    return _by_signature(by_layout[ctx.attribute("layout", 0)], ctx)


def _as_standard(op: str, indices: Sequence[int], ctx: TransferContext) -> Sequence[Fact]:
    if ctx.attribute("channels_last") or (op == "Conv" and ctx.get(3)):
        raise UnprovedError("has a form that no rule covers")
    if any(ctx[index].per_request for index in ctx.present):
        raise UnprovedError("cannot take a dynamic scale for each request")
    return ctx.like(op, indices or range(2, len(ctx.inputs), 3))


for _name, _op, _indices in (
    ("QLinearAdd", "Add", (0, 3)),
    ("QLinearMul", "Mul", (0, 3)),
    ("QLinearWhere", "Where", (0, 1, 4)),
    ("QLinearSigmoid", "Sigmoid", (0,)),
    ("QLinearLeakyRelu", "LeakyRelu", (0,)),
    ("QLinearAveragePool", "AveragePool", (0,)),
    ("QLinearGlobalAveragePool", "GlobalAveragePool", (0,)),
    ("QLinearConcat", "Concat", ()),
    ("FusedConv", "Conv", (0, 1, 2)),
):
    transfer(microsoft(_name))(partial(_as_standard, _op, _indices))
