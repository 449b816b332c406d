"""Translations of elementwise operators, reductions and matmuls."""

from functools import partial, reduce

import numpy as np
import tflite

from clinfer_server.formats.tflite.builder import Quantized, Value, int64
from clinfer_server.formats.tflite.call import CLAMPS, TfliteCall, Translation

_SAME_IN_ONNX = {
    "ABS": "Abs",
    "BITWISE_XOR": "BitwiseXor",
    "CEIL": "Ceil",
    "COS": "Cos",
    "ELU": "Elu",
    "EQUAL": "Equal",
    "EXP": "Exp",
    "FLOOR": "Floor",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "HARD_SWISH": "HardSwish",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "LOG": "Log",
    "LOG_SOFTMAX": "LogSoftmax",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "NEG": "Neg",
    "POW": "Pow",
    "PRELU": "PRelu",
    "RELU": "Relu",
    "ROUND": "Round",
    "SELECT_V2": "Where",
    "SIGN": "Sign",
    "SIN": "Sin",
    "SQRT": "Sqrt",
    "TANH": "Tanh",
}
_WITH_ACTIVATION = {"ADD": "Add", "DIV": "Div", "MUL": "Mul", "SUB": "Sub"}
_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "REDUCE_ALL": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_PROD": "ReduceProd",
    "SUM": "ReduceSum",
}


def _same(op: str, call: TfliteCall) -> Value:
    return call.b.op(op, *call.values)


def _with_activation(op: str, call: TfliteCall) -> Value:
    return call.activated(_same(op, call))


def _clamp(name: str, call: TfliteCall) -> Value:
    return call.activation(name, call[0])


def _squared_difference(call: TfliteCall) -> Value:
    difference = _same("Sub", call)
    return call.b.op("Mul", difference, difference)


def _floor_div(call: TfliteCall) -> Value:
    if call.is_real(0):
        return call.b.op("Floor", _same("Div", call))
    return call.b.op("Div", call.b.op("Sub", call[0], _same("Mod", call)), call[1])


def _floor_mod(call: TfliteCall) -> Value:
    b = call.b
    if not call.is_real(0):
        return _same("Mod", call)
    remainder = b.op("Mod", call[0], call[1], fmod=1)
    signs_differ = b.op("Less", b.op("Mul", remainder, b.op("Sign", call[1])), call.number(0))
    return b.op("Where", signs_differ, b.op("Add", remainder, call[1]), remainder)


def _atan2(call: TfliteCall) -> Value:
    """The angle in the first quadrant, mirrored by the operands' signs. Those of zeros count too."""
    b, zero = call.b, call.number(0)

    def is_negative(value: Value) -> Value:
        return b.op("Less", b.op("Add", value, b.op("Reciprocal", value)), zero)

    rise, run = (b.op("Abs", value) for value in call.values)
    # 0 / 0 and inf / inf are NaN.
    slope = b.op("Where", b.op("Equal", rise, run), b.op("Sign", rise), b.op("Div", rise, run))
    angle = b.op("Atan", slope)
    angle = b.op("Where", is_negative(call[1]), b.op("Sub", call.number(np.pi), angle), angle)
    return b.op("Mul", angle, b.op("Where", is_negative(call[0]), call.number(-1), call.number(1)))


def _fake_quantize(call: TfliteCall) -> Value:
    """The range is first moved so that zero is one of its steps."""
    if call.options["NarrowRange"] or not 2 <= call.options["NumBits"] <= 16:
        call.refuse("a narrow range, or other than 2 to 16 bits")
    b, last = call.b, 2 ** call.options["NumBits"] - 1
    least, most = np.float32(call.options["Min"]), np.float32(call.options["Max"])
    if not least < most:
        raise ValueError("its range is empty")
    step = (most - least) / last
    zero_point = np.clip(np.floor(0.5 - least / step), 0, last)
    low, high = call.number(-zero_point * step), call.number((last - zero_point) * step)
    steps = b.op("Div", b.op("Sub", b.op("Clip", call[0], low, high), low), call.number(step))
    return b.op(
        "Add", b.op("Mul", b.op("Floor", b.op("Add", steps, call.number(0.5))), call.number(step)), low
    )


def _select(call: TfliteCall) -> Value:
    condition = call[0]
    if call.tensor(0).shape == (1,):
        condition = call.b.reshape(condition, [])
    elif call.rank(0) == 1 < call.rank(1):  # a vector chooses whole rows
        condition = call.b.op("Unsqueeze", condition, int64(range(1, call.rank(1))))
    return call.b.op("Where", condition, call[1], call[2])


def _dequantize(call: TfliteCall) -> Value:
    return call[0] if isinstance(call[0], Quantized) else call.b.cast(call[0], call.result.dtype)


def _softmax(call: TfliteCall) -> Value:
    beta = call.options["Beta"]
    return call.b.op("Softmax", call[0] if beta == 1 else call.b.op("Mul", call[0], call.number(beta)))


def _l2_normalization(call: TfliteCall) -> Value:
    norm = call.b.op("ReduceL2", call[0], int64([-1]))
    return call.b.op("Div", call[0], call.b.op("Max", norm, call.number(1e-6)))


def _reduction(op: str, call: TfliteCall) -> Value:
    axes = call.vector(1)
    if isinstance(axes, np.ndarray):
        axes = np.unique(np.where(axes < 0, axes + call.rank(0), axes))
    y = call.b.op(op, call[0], axes, keepdims=int(call.options["KeepDims"]), noop_with_empty_axes=1)
    x = call.tensor(0)
    reduced = axes.tolist() if isinstance(axes, np.ndarray) else range(len(x.shape))
    may_be_empty = [axis for axis, size in enumerate(x.shape) if axis in reduced and not size]
    if may_be_empty and op == "ReduceMean":
        sizes = call.b.op("Gather", call.b.op("Shape", call.stored(0)), int64(may_be_empty))
        is_empty = call.b.op("Equal", call.b.op("ReduceProd", sizes, keepdims=0), int64(0))
        return call.b.op("Where", is_empty, _mean_of_nothing(call), y)
    if may_be_empty and op in ("ReduceMax", "ReduceMin") and x.dtype.kind == "f":
        # Of no elements, TFLite gives the type's last finite number, and ONNX an infinity.
        limits = np.finfo(x.dtype)
        return call.b.op(
            op.removeprefix("Reduce"), y, call.number(limits.min if op == "ReduceMax" else limits.max)
        )
    return y


def _mean_of_nothing(call: TfliteCall) -> Value:
    """ONNX leaves it undefined. TFLite stores NaN, or 0 in an integer type whatever its zero point."""
    if quantization := call.result.quantization:
        return call.number(-quantization.zero_point[0] * quantization.scale[0])
    return call.number(np.nan if call.is_real(0) else 0)


def _arg_extreme(op: str, call: TfliteCall) -> Value:
    return call.b.cast(call.b.op(op, call[0], axis=call.ints(1)[0], keepdims=0), call.result.dtype)


def _cumulative_sum(call: TfliteCall) -> Value:
    exclusive, reverse = int(call.options["Exclusive"]), int(call.options["Reverse"])
    return call.b.op("CumSum", call[0], call.b.reshape(call[1], []), exclusive=exclusive, reverse=reverse)


def _top_k(call: TfliteCall) -> list[Value]:
    values, indices = call.b.multi_op("TopK", call[0], call.vector(1), outputs=2)
    return [values, call.b.cast(indices, call.operator.outputs[1].dtype)]


def _fully_connected(call: TfliteCall) -> Value:
    b, x, weights, bias = call.b, call[0], call.weights(1), call.bias(2)
    if call.options["WeightsFormat"] != tflite.FullyConnectedOptionsWeightsFormat.DEFAULT:
        call.refuse("shuffled weights")
    if call.options["KeepNumDims"] and call.rank(0) != 2:
        y = b.op("MatMul", x, b.transpose(weights, (1, 0)))
        return call.activated(y if bias is None else b.op("Add", y, bias))
    if call.tensor(0).shape[1:] != call.tensor(1).shape[1:]:
        x = b.reshape(x, b.vector([-1, call.sizes(1)[1]]))
    return call.activated(b.op("Gemm", x, weights, *([] if bias is None else [bias]), transB=1))


def _batch_matmul(call: TfliteCall) -> Value:
    def operand(index: int, adjoint: str) -> Value:
        *batch, rows, columns = range(call.rank(index))
        return (
            call.b.transpose(call[index], (*batch, columns, rows)) if call.options[adjoint] else call[index]
        )

    return call.b.op("MatMul", operand(0, "AdjX"), operand(1, "AdjY"))


ARITHMETIC: dict[str, Translation] = {
    **{code: partial(_same, op) for code, op in _SAME_IN_ONNX.items()},
    **{code: partial(_with_activation, op) for code, op in _WITH_ACTIVATION.items()},
    **{code: partial(_reduction, op) for code, op in _REDUCTIONS.items()},
    **{code: partial(_clamp, code) for code in CLAMPS},
    "ADD_N": lambda call: reduce(partial(call.b.op, "Add"), call.values),
    "ARG_MAX": partial(_arg_extreme, "ArgMax"),
    "ARG_MIN": partial(_arg_extreme, "ArgMin"),
    "ATAN2": _atan2,
    "BATCH_MATMUL": _batch_matmul,
    "CUMSUM": _cumulative_sum,
    "DENSIFY": lambda call: call[0],
    "DEQUANTIZE": _dequantize,
    "FAKE_QUANT": _fake_quantize,
    "FLOOR_DIV": _floor_div,
    "FLOOR_MOD": _floor_mod,
    "FULLY_CONNECTED": _fully_connected,
    "GELU": lambda call: call.b.op(
        "Gelu", call[0], approximate="tanh" if call.options["Approximate"] else "none"
    ),
    "L2_NORMALIZATION": _l2_normalization,
    "LEAKY_RELU": lambda call: call.b.op("LeakyRelu", call[0], alpha=float(call.options["Alpha"])),
    "NOT_EQUAL": lambda call: call.b.op("Not", _same("Equal", call)),
    "QUANTIZE": lambda call: call[0],
    "RSQRT": lambda call: call.b.op("Reciprocal", _same("Sqrt", call)),
    "SELECT": _select,
    "SOFTMAX": _softmax,
    "SQUARE": lambda call: call.b.op("Mul", call[0], call[0]),
    "SQUARED_DIFFERENCE": _squared_difference,
    "TOPK_V2": _top_k,
}
