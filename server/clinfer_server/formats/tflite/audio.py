"""Translations of Fourier transforms and recurrent layers.

Both become plain matmuls, which every backend has: ONNX's LSTM lacks TFLite's cell clipping,
projection and layer normalisation, and ONNX has no complex arithmetic.
"""

from collections.abc import Callable

import numpy as np

from clinfer_server.formats.tflite.builder import Complex, Value, int64
from clinfer_server.formats.tflite.call import TfliteCall, Translation

# Where an LSTM's inputs are. Each of the first four starts a group, by gate: input, forget, cell, output.
_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _NORMS = 1, 5, 12, 20
_INPUT, _FORGET, _CELL, _OUTPUT = range(4)
_PEEPHOLES = {_INPUT: 9, _FORGET: 10, _OUTPUT: 11}
_PROJECTION, _PROJECTION_BIAS, _HIDDEN_STATE, _CELL_STATE = 16, 17, 18, 19


def _fourier_matrix(call: TfliteCall, size: int | None, length: int, frequencies: int) -> Complex:
    """[size, frequencies]. Samples past `length` are ignored, and missing ones count as zero."""
    if size is None:
        call.refuse("frames of an open size")
    call.b.totals.count_constant(4 * size * frequencies)
    samples = np.arange(size)[:, None]
    matrix = np.exp(-2j * np.pi / length * (samples * np.arange(frequencies))) * (samples < length)
    return Complex(matrix.real.astype(np.float32), matrix.imag.astype(np.float32))


def _real_fft_2d(call: TfliteCall) -> list[Complex]:
    b, (height, width), (*_, rows, columns) = call.b, call.ints(1), call.tensor(0).shape
    x = Complex(
        *(b.op("MatMul", call[0], part) for part in _fourier_matrix(call, columns, width, width // 2 + 1))
    )
    if rows == height == 1:
        return [x]
    cos, sin = (b.transpose(part, (1, 0)) for part in _fourier_matrix(call, rows, height, height))
    real = b.op("Sub", b.op("MatMul", cos, x.real), b.op("MatMul", sin, x.imaginary))
    return [Complex(real, b.op("Add", b.op("MatMul", cos, x.imaginary), b.op("MatMul", sin, x.real)))]


def _magnitude(call: TfliteCall) -> Value:
    return call.b.op("Sqrt", call.b.op("Add", *(call.b.op("Mul", part, part) for part in call.values[0])))


def _linear(call: TfliteCall, weights: int) -> Callable[[Value], Value]:
    transposed = call.b.transpose(call.weights(weights), (1, 0))
    return lambda x: call.b.op("MatMul", x, transposed)


def _rnn(call: TfliteCall) -> Value:
    b, hidden, recurrent = call.b, call[4], _linear(call, 2)
    from_input = b.op("Add", _linear(call, 1)(call[0]), call[3])
    results = []
    for time in _time_steps(call):
        hidden = call.activated(b.op("Add", _at(call, from_input, time), recurrent(hidden)))
        results.append(hidden)
    return _sequence(call, results)


def _lstm(call: TfliteCall) -> Value:
    b, hidden, cell = call.b, call[_HIDDEN_STATE], call[_CELL_STATE]
    if call.options["DiagonalRecurrentTensors"]:
        call.refuse("diagonal recurrent weights")
    gates = [gate for gate in range(4) if call.has(_WEIGHTS + gate)]
    from_input = {gate: _linear(call, _WEIGHTS + gate)(call[0]) for gate in gates}
    recurrent = {gate: _linear(call, _RECURRENT_WEIGHTS + gate) for gate in gates}
    project = _linear(call, _PROJECTION) if call.has(_PROJECTION) else None

    def total(gate: int, time: int) -> Value:
        x = b.op("Add", _at(call, from_input[gate], time), recurrent[gate](hidden))
        if gate in _PEEPHOLES and call.has(_PEEPHOLES[gate]):
            x = b.op("Add", x, b.op("Mul", cell, call[_PEEPHOLES[gate]]))
        if call.has(_NORMS + gate):
            x = b.op("LayerNormalization", x, call[_NORMS + gate], epsilon=1e-8)
        return b.op("Add", x, call[_BIASES + gate])

    def clipped(x: Value, option: str) -> Value:
        bound = call.options[option]
        return b.op("Clip", x, call.number(-bound), call.number(bound)) if bound > 0 else x

    results = []
    for time in _time_steps(call):
        forget = b.op("Sigmoid", total(_FORGET, time))
        input_gate = (
            b.op("Sigmoid", total(_INPUT, time)) if _INPUT in gates else b.op("Sub", call.number(1), forget)
        )
        update = b.op("Mul", input_gate, call.activated(total(_CELL, time)))
        cell = clipped(b.op("Add", b.op("Mul", forget, cell), update), "CellClip")
        hidden = b.op("Mul", b.op("Sigmoid", total(_OUTPUT, time)), call.activated(cell))
        if project:
            hidden = project(hidden)
            if call.has(_PROJECTION_BIAS):
                hidden = b.op("Add", hidden, call[_PROJECTION_BIAS])
            hidden = clipped(hidden, "ProjClip")
        results.append(hidden)
    return _sequence(call, results)


def _time_axis(call: TfliteCall) -> int:
    return 0 if call.options["TimeMajor"] else 1


def _time_steps(call: TfliteCall) -> range:
    length = call.tensor(0).shape[_time_axis(call)]
    if length is None:
        call.refuse("a sequence of open length")
    if call.tensor(0).dtype.kind != "f":
        call.refuse("integer activations")
    return range(length)


def _at(call: TfliteCall, sequence: Value, time: int) -> Value:
    return call.b.op("Gather", sequence, int64(time), axis=_time_axis(call))


def _sequence(call: TfliteCall, steps: list[Value]) -> Value:
    axis = _time_axis(call)
    return call.b.op("Concat", *(call.b.op("Unsqueeze", step, int64([axis])) for step in steps), axis=axis)


AUDIO: dict[str, Translation] = {
    "COMPLEX_ABS": _magnitude,
    "IMAG": lambda call: [call.values[0].imaginary],
    "REAL": lambda call: [call.values[0].real],
    "RFFT2D": _real_fft_2d,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "UNIDIRECTIONAL_SEQUENCE_RNN": _rnn,
}
