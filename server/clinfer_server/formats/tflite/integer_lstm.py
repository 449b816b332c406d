"""The translation of an 8-bit LSTM. It rounds where LiteRT's does, since the steps magnify any difference.

Its numbers are LiteRT's stored integers, less their zero points, held in float32.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from clinfer.tensor_info import Quantization
from clinfer_server.formats.tflite import lstm_inputs as lstm
from clinfer_server.formats.tflite.builder import Builder, Quantized, Value, float32
from clinfer_server.formats.tflite.call import TfliteCall
from clinfer_server.formats.tflite.file import TfliteTensor
from clinfer_server.formats.tflite.fixed_point import LEAST, MOST, logistic_table, tanh_table
from clinfer_server.formats.tflite.time_steps import by_gate, matrix, scan

_INTERMEDIATES = 5
"""They give the scale of each gate before its normalisation, then that of the state before its projection."""
_GATE_BITS = 3
"""The integer bits of what an activation is applied to. Its result has none."""
_GATE_SCALE, _ACTIVATION_SCALE = 2.0 ** (_GATE_BITS - 15), 2.0**-15
_MOST_CELL_BITS = 6


def integer_lstm(call: TfliteCall, gates: Sequence[int]) -> Value:
    if len(call.operator.intermediates) != _INTERMEDIATES or call.tensor(0).dtype != np.int8:
        call.refuse("integers other than 8-bit activations and 16-bit gates")
    layer = _Layer(call, gates)
    variables = lstm.HIDDEN_STATE, lstm.CELL_STATE
    states, last = scan(layer.in_steps, layer.projected, variables, layer.step, False)
    for index, steps in zip(variables, last, strict=True):
        call.update(index, call.b.op("Mul", steps, float32(_scale(call.tensor(index)))))
    return call.b.op("Mul", states, float32(_scale(call.tensor(lstm.HIDDEN_STATE))))


class _Layer:
    def __init__(self, call: TfliteCall, gates: Sequence[int]) -> None:
        b, self._call, self._gates = call.b, call, gates
        self._hidden, self._state = call.operator.intermediates[-1], call.tensor(lstm.HIDDEN_STATE)
        self._cell_scale = _scale(call.tensor(lstm.CELL_STATE))
        cell_bits = 15 + math.log2(self._cell_scale)
        if cell_bits not in range(_MOST_CELL_BITS + 1):
            call.refuse(f"a cell state of scale {self._cell_scale}")
        if (
            not call.has(lstm.PROJECTION)
            and _quantization(self._hidden).zero_point != _quantization(self._state).zero_point
        ):
            call.refuse("a state that is quantised in two ways")
        self._logistic, self._tanh = b.name(logistic_table(_GATE_BITS)), b.name(tanh_table(_GATE_BITS))
        self._cell_tanh = self._tanh if cell_bits == _GATE_BITS else b.name(tanh_table(int(cell_bits)))

        self.in_steps = steps = replace(call, values=[*map(_in_steps, call.values)])
        """The call, with each quantised input's scale taken as 1."""
        self._recurrent = matrix(steps, [lstm.RECURRENT_WEIGHTS + gate for gate in gates])
        self._projection = matrix(steps, [lstm.PROJECTION]) if call.has(lstm.PROJECTION) else None
        x = b.op("MatMul", steps[0], matrix(steps, [lstm.WEIGHTS + gate for gate in gates]))
        if not call.has(lstm.NORMS + lstm.FORGET):
            x = b.op(
                "Add",
                x,
                b.cast(b.op("Concat", *(call[lstm.BIASES + gate] for gate in gates), axis=0), np.float32),
            )
        self.projected = _saturated(b, _rescaled(b, x, self._multipliers(lstm.WEIGHTS, call.tensor(0))))

    def step(self, call: TfliteCall, x: Value, states: Sequence[Value]) -> list[Value]:
        b, (state, cell) = call.b, states
        multipliers = self._multipliers(lstm.RECURRENT_WEIGHTS, self._state)
        recurrent = _rescaled(b, b.op("MatMul", state, self._recurrent), multipliers)
        sums = by_gate(b, _saturated(b, b.op("Add", x, recurrent)), self._gates)

        def activated(gate: int) -> Value:
            table = self._tanh if gate == lstm.CELL else self._logistic
            return _looked_up(b, table, self._finished(call, gate, sums[gate], cell))

        forget = activated(lstm.FORGET)
        input_gate = activated(lstm.INPUT) if lstm.INPUT in sums else b.op("Sub", float32(MOST), forget)
        kept = _rounded(b, b.op("Mul", forget, cell), _ACTIVATION_SCALE)
        added = _rounded(
            b, b.op("Mul", input_gate, activated(lstm.CELL)), _ACTIVATION_SCALE**2 / self._cell_scale
        )
        limit = int(call.options["CellClip"] / self._cell_scale) or -LEAST
        cell = b.op("Clip", b.op("Add", kept, added), float32(max(-limit, LEAST)), float32(min(limit, MOST)))
        product = b.op("Mul", activated(lstm.OUTPUT), _looked_up(b, self._cell_tanh, cell))
        hidden = _as_int8(b, _rescaled(b, product, _ACTIVATION_SCALE**2 / _scale(self._hidden)), self._hidden)
        return [self._projected(call, hidden) if self._projection else hidden, cell]

    def _sum_scale(self, gate: int) -> float:
        return (
            _scale(self._call.operator.intermediates[gate])
            if self._call.has(lstm.NORMS + gate)
            else _GATE_SCALE
        )

    def _multipliers(self, first: int, operand: TfliteTensor) -> ArrayLike:
        """For each column of the product of the operand and the group of weights that starts at `first`."""
        weights = {gate: self._call.tensor(first + gate) for gate in self._gates}
        factors = [_scale(each) * _scale(operand) / self._sum_scale(gate) for gate, each in weights.items()]
        columns = [each.shape[0] or 0 for each in weights.values()]
        self._call.b.totals.count_constant(sum(columns))
        return np.repeat(factors, columns)

    def _finished(self, call: TfliteCall, gate: int, x: Value, cell: Value) -> Value:
        """What the gate's activation is applied to. Only the normalisation is not rounded as LiteRT's is."""
        b = call.b
        if gate in lstm.PEEPHOLES and call.has(index := lstm.PEEPHOLES[gate]):
            multiplier = self._cell_scale * _scale(call.tensor(index)) / self._sum_scale(gate)
            x = _saturated(b, b.op("Add", x, _rescaled(b, b.op("Mul", cell, call[index]), multiplier)))
        if call.has(lstm.NORMS + gate):
            x = b.op("LayerNormalization", x, self._call[lstm.NORMS + gate], epsilon=1e-8)
            x = _saturated(b, _rounded(b, b.op("Add", x, call.bias(lstm.BIASES + gate)), 1 / _GATE_SCALE))
        return x

    def _projected(self, call: TfliteCall, hidden: Value) -> Value:
        b, scale = call.b, _scale(self._state)
        sums = b.op("MatMul", hidden, self._projection)
        if call.has(lstm.PROJECTION_BIAS):
            sums = b.op("Add", sums, b.cast(call[lstm.PROJECTION_BIAS], np.float32))
        sums = _rescaled(b, sums, _scale(call.tensor(lstm.PROJECTION)) * _scale(self._hidden) / scale)
        return _as_int8(b, sums, self._state, min(int(call.options["ProjClip"] / scale), 127) or 128)


def _quantization(tensor: TfliteTensor) -> Quantization:
    if tensor.quantization is None or tensor.quantization.axis is not None:
        raise ValueError(f"{tensor.name!r} must have one scale")
    return tensor.quantization


def _scale(tensor: TfliteTensor) -> float:
    return _quantization(tensor).scale[0]


def _in_steps(value: Value | None) -> Value | None:
    if not isinstance(value, Quantized):
        return value
    return replace(value, quantization=Quantization((1.0,), value.quantization.zero_point[:1]))


def _saturated(b: Builder, x: Value) -> Value:
    return b.op("Clip", x, float32(LEAST), float32(MOST))


def _as_int8(b: Builder, x: Value, like: TfliteTensor, limit: int = 128) -> Value:
    [zero_point] = _quantization(like).zero_point
    return b.op("Clip", x, float32(-limit - zero_point), float32(min(limit, 127) - zero_point))


def _rounded(b: Builder, x: Value, factor: ArrayLike) -> Value:
    """The product's nearest integer. A tie is rounded away from zero."""
    size = b.op("Floor", b.op("Add", b.op("Mul", b.op("Abs", x), float32(factor)), float32(0.5)))
    return b.op("Mul", size, b.op("Sign", x))


def _rescaled(b: Builder, x: Value, multiplier: ArrayLike) -> Value:
    """LiteRT rounds twice: after a factor from 1/2 up, and after the power of two that remains."""
    power = np.minimum(np.ldexp(1.0, np.frexp(float32(multiplier))[1]), 1)
    scaled = b.op("Mul", x, float32(float32(multiplier) / power))
    return _rounded(b, b.op("Floor", b.op("Add", scaled, float32(0.5))), power)


def _looked_up(b: Builder, table: Value, x: Value) -> Value:
    return b.cast(b.op("Gather", table, b.cast(b.op("Sub", x, float32(LEAST)), np.int32)), np.float32)
