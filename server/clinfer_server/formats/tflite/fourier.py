"""Translations of Fourier transforms. They become plain matmuls, since ONNX has no complex arithmetic."""

import numpy as np

from clinfer_server.formats.tflite.builder import Complex, Value
from clinfer_server.formats.tflite.call import TfliteCall, Translation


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


FOURIER: dict[str, Translation] = {
    "COMPLEX_ABS": _magnitude,
    "IMAG": lambda call: [call.values[0].imaginary],
    "REAL": lambda call: [call.values[0].real],
    "RFFT2D": _real_fft_2d,
}
