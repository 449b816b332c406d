"""Translations of recurrent layers. ONNX's LSTM lacks TFLite's clipping, projection and normalisation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from clinfer_server.formats.tflite import lstm_inputs as lstm
from clinfer_server.formats.tflite.builder import Builder, Value, float32, int64
from clinfer_server.formats.tflite.call import TfliteCall, Translation
from clinfer_server.formats.tflite.integer_lstm import integer_lstm
from clinfer_server.formats.tflite.time_steps import by_gate, matrix, scan

# By direction, the inputs of a bidirectional layer that stand for those of a unidirectional one.
_RNN_DIRECTIONS = (range(5), (0, *range(5, 9)))
_LSTM_DIRECTIONS = ((*range(18), 35, 36), (0, *range(18, 35), 37, 38))


def _rnn(call: TfliteCall, backwards: bool = False) -> Value:
    if call.tensor(0).dtype.kind != "f":
        call.refuse("integer activations")
    projected = call.b.op("Add", call.b.op("MatMul", call[0], matrix(call, [1])), call[3])
    recurrent = matrix(call, [2])

    def step(call: TfliteCall, x: Value, states: Sequence[Value]) -> list[Value]:
        return [call.activated(call.b.op("Add", x, call.b.op("MatMul", states[0], recurrent)))]

    outputs, (hidden,) = scan(call, projected, [4], step, backwards)
    call.update(4, hidden)
    return outputs


def _svdf(call: TfliteCall) -> Value:
    """Each filter keeps its latest projections of the input, and weighs them by their age."""
    b, rank = call.b, call.options["Rank"]
    filters, memory = (size or 0 for size in call.tensor(2).shape)
    if rank < 1 or filters % rank:
        raise ValueError(f"{filters} filters cannot have the rank {rank}")
    newest = b.reshape(b.op("MatMul", call[0], matrix(call, [1])), [-1, filters, 1])
    shifted = b.op("Concat", b.slice(b.reshape(call[4], [-1, filters, memory]), 2, 1), newest, axis=2)
    state = call.update(4, b.reshape(shifted, [-1, filters * memory]))
    terms = b.op("Mul", b.reshape(state, [-1, filters, memory]), call.weights(2))
    sums = b.op("ReduceSum", b.reshape(terms, [-1, filters // rank, rank * memory]), int64([2]), keepdims=0)
    return call.activated(sums if (bias := call.bias(3)) is None else b.op("Add", sums, bias))


def _clipped(b: Builder, x: Value, limit: float) -> Value:
    return b.op("Clip", x, float32(-limit), float32(limit)) if limit > 0 else x


def _lstm(call: TfliteCall, backwards: bool = False) -> Value:
    if call.rank(lstm.RECURRENT_WEIGHTS + lstm.FORGET) != 2:
        call.refuse("diagonal recurrent weights")
    gates = [gate for gate in range(4) if call.has(lstm.WEIGHTS + gate)]
    if call.tensor(0).dtype.kind != "f":
        return integer_lstm(call, gates)
    projected = call.b.op("MatMul", call[0], matrix(call, [lstm.WEIGHTS + gate for gate in gates]))
    recurrent = matrix(call, [lstm.RECURRENT_WEIGHTS + gate for gate in gates])
    projection = matrix(call, [lstm.PROJECTION]) if call.has(lstm.PROJECTION) else None

    def step(call: TfliteCall, x: Value, states: Sequence[Value]) -> list[Value]:
        b, (hidden, cell) = call.b, states
        sums = by_gate(b, b.op("Add", x, b.op("MatMul", hidden, recurrent)), gates)

        def total(gate: int) -> Value:
            x = sums[gate]
            if gate in lstm.PEEPHOLES and call.has(lstm.PEEPHOLES[gate]):
                x = b.op("Add", x, b.op("Mul", cell, call[lstm.PEEPHOLES[gate]]))
            if call.has(lstm.NORMS + gate):
                x = b.op("LayerNormalization", x, call[lstm.NORMS + gate], epsilon=1e-8)
            return b.op("Add", x, call[lstm.BIASES + gate])

        forget = b.op("Sigmoid", total(lstm.FORGET))
        input_gate = (
            b.op("Sigmoid", total(lstm.INPUT)) if lstm.INPUT in gates else b.op("Sub", float32(1), forget)
        )
        update = b.op("Mul", input_gate, call.activated(total(lstm.CELL)))
        cell = _clipped(b, b.op("Add", b.op("Mul", forget, cell), update), call.options["CellClip"])
        hidden = b.op("Mul", b.op("Sigmoid", total(lstm.OUTPUT)), call.activated(cell))
        if projection:
            hidden = b.op("MatMul", hidden, projection)
            if call.has(lstm.PROJECTION_BIAS):
                hidden = b.op("Add", hidden, call[lstm.PROJECTION_BIAS])
            hidden = _clipped(b, hidden, call.options["ProjClip"])
        return [hidden, cell]

    outputs, (hidden, cell) = scan(call, projected, [lstm.HIDDEN_STATE, lstm.CELL_STATE], step, backwards)
    call.update(lstm.HIDDEN_STATE, hidden)
    call.update(lstm.CELL_STATE, cell)
    return outputs


def _one_lstm_step(call: TfliteCall) -> Value:
    if call.options["KernelType"] or call.tensor(0).dtype.kind != "f":
        call.refuse("the basic kernel, or integer activations")
    return _lstm(call)


def _bidirectional(
    layer: Callable[[TfliteCall, bool], Value], directions: Sequence[Sequence[int]], call: TfliteCall
) -> list[Value]:
    auxiliary = range(max(directions[1]) + 1, len(call.values))
    if any(call.has(index) and 0 not in call.tensor(index).shape for index in auxiliary):
        call.refuse("an auxiliary input")
    results = []
    for backwards, indices in zip((False, True), directions, strict=True):
        operator = replace(call.operator, inputs=tuple(call.operator.inputs[index] for index in indices))
        values = [call.values[index] for index in indices]
        results.append(layer(replace(call, operator=operator, values=values), backwards))
    return [call.b.op("Concat", *results, axis=2)] if call.options["MergeOutputs"] else results


RECURRENT: dict[str, Translation] = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": partial(_bidirectional, _lstm, _LSTM_DIRECTIONS),
    "BIDIRECTIONAL_SEQUENCE_RNN": partial(_bidirectional, _rnn, _RNN_DIRECTIONS),
    "LSTM": _one_lstm_step,
    "RNN": _rnn,
    "SVDF": _svdf,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "UNIDIRECTIONAL_SEQUENCE_RNN": _rnn,
}
