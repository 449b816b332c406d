"""Rules for operators that compute: elementwise ones, reductions, products, windows and recurrent layers."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

from clinfer_server.passes.batch_axis.facts import Fact
from clinfer_server.passes.batch_axis.sizes import UnprovedError
from clinfer_server.passes.batch_axis.step import RULES, Labels, Step, aligned, renamed, rule


def microsoft(ops: str) -> str:
    return " ".join(f"com.microsoft.{op}" for op in ops.split())


@rule(
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast",
    "Ceil Celu Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish",
    "Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu",
    "Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh",
    "ThresholdedRelu Where Xor BitCast Expm1 Log1p",
    microsoft("BiasGelu FastGelu Gelu QuickGelu"),
)
def _elementwise(step: Step) -> list[Fact]:
    step.accept_scales(*step.present)
    facts = [step[index] if step[index].per_request else step.take(index) for index in step.present]
    rank = max(fact.rank for fact in facts)
    [y] = step.combine([(fact, aligned(fact.rank)) for fact in facts], aligned(rank), broadcasts=True)
    if any(fact.per_request for fact in facts):
        return [replace(y, outer=y.outer or 1, per_request=y.axis is None)]
    return [y]


def _along(step: Step, axes: Sequence[int], parameters: Sequence[int] = ()) -> list[Fact]:
    """The result has the first input's shape, and depends on whole lines along these axes."""
    x = step[0]
    if x.axis in [range(x.rank)[axis] for axis in axes]:
        raise UnprovedError("works across the rows of the batch")
    others = [(step[i], aligned(step[i].rank)) for i in parameters if step.get(i)]
    return step.combine([(step.take(0), aligned(x.rank)), *others], aligned(x.rank), broadcasts=True)


@rule("Clip", "ai.onnx.ml.Binarizer")
def _with_scalars(step: Step) -> list[Fact]:
    return _along(step, ())


@rule("CastLike")
def _cast_like(step: Step) -> list[Fact]:
    step.accounted.add(1)
    return _along(step, ())


@rule("Dropout")
def _dropout(step: Step) -> list[Fact]:
    return _along(step, ()) * 2


@rule("Softmax LogSoftmax Hardmax")
def _softmax(step: Step) -> list[Fact]:
    return _along(step, [step.axis(-1)] if step.opset >= 13 else range(step.axis(1), step[0].rank))


@rule(microsoft("QLinearSoftmax"))
def _quantised_softmax(step: Step) -> list[Fact]:
    axis = step.axis(-1)
    return _along(step, [axis] if step.attribute("opset", 0) >= 13 else range(axis, step[0].rank))


@rule("LpNormalization")
def _unit_norm(step: Step) -> list[Fact]:
    return _along(step, [step.axis(-1)])


@rule("MeanVarianceNormalization")
def _standardise(step: Step) -> list[Fact]:
    return _along(step, step.attribute("axes", (0, 2, 3)) or range(step[0].rank))


@rule("CumSum CumProd")
def _running(step: Step) -> list[Fact]:
    return _along(step, step.integers(1, "axes"))


@rule("Trilu")
def _triangle(step: Step) -> list[Fact]:
    return _along(step, (-2, -1))


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_normalisation(step: Step) -> list[Fact]:
    axis = step.axis(-1)
    [y] = _along(step, range(axis, step[0].rank), parameters=(1, 2))
    statistic = replace(y, sizes=(*y.shape[:axis], *[1] * (y.rank - axis)))
    return [y, statistic, statistic]


@rule("QuantizeLinear DequantizeLinear", microsoft("QuantizeLinear DequantizeLinear"))
def _quantisation(step: Step) -> list[Fact]:
    if step.node.op == "DequantizeLinear" and step[0].axis is not None:
        step.accept_scales(1, 2)
    scales = [step[index] for index in step.present[1:] if step[index].size != 1]
    [y] = _along(step, [step.axis(1)] if scales else (), [1] if any(s.rank > 1 for s in scales) else [])
    return [replace(y, outer=y.outer or 1)]


@rule("DynamicQuantizeLinear")
def _dynamic_quantisation(step: Step) -> list[Fact]:
    x = step.take(0)
    scalar = Fact((), per_request=x.axis is not None)
    return [Fact(x.shape, x.outer or 1), scalar, scalar]


@rule(microsoft("DynamicQuantizeLSTM DynamicQuantizeMatMul"))
def _fused_dynamic_quantisation(step: Step) -> list[Fact]:
    raise UnprovedError("works out one scale for the whole batch, inside the operator")


@rule(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum",
    "ReduceSumSquare ArgMax ArgMin",
)
def _reduction(step: Step) -> list[Fact]:
    rank = step[0].rank
    axes: Sequence[int] = [step.axis()] if step.node.op.startswith("Arg") else step.integers(1, "axes")
    if not axes and not step.attribute("noop_with_empty_axes"):
        axes = range(rank)
    labels = renamed(rank, axes)
    ones = {label: 1 for label in labels if not isinstance(label, int)}
    kept = [label for label in labels if step.attribute("keepdims", 1) or label not in ones]
    return step.follow({0: aligned(rank)}, kept, sizes=ones)


@rule("TopK")
def _top(step: Step) -> list[Fact]:
    labels = renamed(step[0].rank, [step.axis(-1)])
    return step.follow({0: aligned(step[0].rank)}, labels, labels)


@rule("DFT")
def _fourier(step: Step) -> list[Fact]:
    axes = step.integers(2, "axis") or [-2 if step.opset >= 20 else 1]
    return step.follow({0: aligned(step[0].rank)}, renamed(step[0].rank, [*axes, -1]))


@rule("MatMul", microsoft("FusedMatMul"))
def _matrix_product(step: Step) -> list[Fact]:
    if step.attribute("transBatchA") or step.attribute("transBatchB"):
        raise UnprovedError("has a form that no rule covers")
    a, b = step[0].rank, step[1].rank
    rows, columns = ["m"][: a - 1], ["n"][: b - 1]
    left = ["k", *rows] if step.attribute("transA") else [*rows, "k"]
    right = [*columns, "k"] if step.attribute("transB") else ["k", *columns]
    operands = {0: [*aligned(a - 2), *left], 1: [*aligned(b - 2), *right]}
    return step.follow(operands, [*aligned(max(a, b) - 2), *rows, *columns], broadcasts=True)


@rule("MatMulInteger", "QLinearMatMul", microsoft("QGemm"))
def _quantised_product(step: Step) -> Sequence[Fact]:
    operands = {0: [2], 1: [3]} if step.node.op == "MatMulInteger" else {0: [1, 2], 3: [4, 5]}
    is_batched = any(step[operand].axis is not None for operand in operands)
    for operand, parameters in operands.items():
        is_weights = operand and step[operand].axis is None and step[operand].rank == 2
        if is_batched and not is_weights and any(step[i].size != 1 for i in parameters if step.get(i)):
            raise UnprovedError("has a scale or a zero point for each place along an axis")
    if step.node.op == "QGemm":
        return step.like("Gemm", [0, 3, 6])
    [y] = step.like("MatMul", list(operands))
    if step.node.op == "MatMulInteger":
        step.accept_scales(*(zero for operand, [zero] in operands.items() if step[operand].axis is not None))
    return [replace(y, outer=y.outer or 1)]


@rule("Gemm", microsoft("FusedGemm"))
def _gemm(step: Step) -> list[Fact]:
    operands = {0: "km" if step.attribute("transA") else "mk", 1: "nk" if step.attribute("transB") else "kn"}
    if bias := step.get(2):
        operands[2] = "mn"[2 - bias.rank :]
    return step.follow(operands, "mn", broadcasts=True)


@rule(microsoft("MatMulNBits"))
def _packed_product(step: Step) -> list[Fact]:
    rank = step[0].rank
    labels = renamed(rank, [-1])
    return step.follow({0: aligned(rank)}, labels, sizes={labels[-1]: step.attribute("N")})


@rule("Einsum")
def _einsum(step: Step) -> list[Fact]:
    left, arrow, right = step.attribute("equation").replace(" ", "").partition("->")
    terms = left.split(",")
    spans = [step[index].rank - len(term.replace("...", "")) for index, term in enumerate(terms)]
    if not arrow:
        right = "..." + "".join(sorted(each for each in left if each.isalpha() and left.count(each) == 1))
    operands = dict(enumerate(map(_spelt, terms, map(aligned, spans))))
    return step.follow(operands, _spelt(right, aligned(max(spans))), broadcasts=True)


def _spelt(term: str, ellipsis: Labels) -> list[Hashable]:
    before, dots, after = term.partition("...")
    return [*before, *(ellipsis if dots else ()), *after]


def _by_signature(signature: str, step: Step) -> list[Fact]:
    """Labels as in Einsum, with "b" for the only axis that may be the batch. An input with none is shared.

    "..." stands for the first input's other axes, "*" for as many new ones, and "_" for an input's own.
    """
    terms, results = (side.split(",") for side in signature.split("->"))
    span = max(step[0].rank - len(terms[0].strip("._")), 0)
    operands = {}
    for index, term in enumerate(terms):
        if term and step.get(index):
            own = [(index, axis) for axis in range(step[index].rank - len(term) + 1)]
            operands[index] = [*term[:-1], *own] if "_" in term else _spelt(term, aligned(span))
    new = renamed(span, range(span))
    outputs = [_spelt(term.replace("*", "..."), new if "*" in term else aligned(span)) for term in results]
    if any(step[i].axis not in (None, term.index("b")) for i, term in operands.items()):
        raise UnprovedError("works across the rows of the batch")
    return step.follow(operands, *outputs)


_SIGNATURES = {
    "b...->b*": "Conv ConvTranspose QLinearConv AveragePool LpPool MaxPool GlobalAveragePool GlobalLpPool "
    "GlobalMaxPool DepthToSpace SpaceToDepth",  # MaxPool's indices count the rows before, so it has no rule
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
    rule(_ops)(partial(_by_signature, _signature))


@rule("BatchNormalization")
def _batch_normalisation(step: Step) -> list[Fact]:
    if step.attribute("training_mode"):
        raise UnprovedError("takes statistics across the rows of the batch")
    return _by_signature("b...->b...", step)


@rule("ConvInteger")
def _integer_convolution(step: Step) -> list[Fact]:
    if step[0].axis is not None:
        step.accept_scales(2)
    return [replace(y, outer=y.outer or 1) for y in RULES["Conv"](step)]


@rule("LSTM GRU RNN")
def _recurrent(step: Step) -> list[Fact]:
    by_layout = ("tbi,,,,b,dbh,dbh->tdbh,dbh,dbh", "bti,,,,b,bdh,bdh->btdh,bdh,bdh")
    return _by_signature(by_layout[step.attribute("layout", 0)], step)


def _as_standard(op: str, indices: Sequence[int], step: Step) -> Sequence[Fact]:
    if step.attribute("channels_last") or (op == "Conv" and step.get(3)):
        raise UnprovedError("has a form that no rule covers")
    if any(step[index].per_request for index in step.present):
        raise UnprovedError("cannot take a dynamic scale for each request")
    return step.like(op, indices or range(2, len(step.inputs), 3))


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
    rule(microsoft(_name))(partial(_as_standard, _op, _indices))
