"""Fourier transforms, as products with a table of sines. A long one is made of two shorter ones."""

import math

import numpy as np

from clinfer.tensor_info import Array, DType
from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir import host, views
from clinfer_server.backends.opencl.ir.expr import Expr
from clinfer_server.backends.opencl.ir.host import Given
from clinfer_server.backends.opencl.ir.index import Shape
from clinfer_server.backends.opencl.ir.products import contract
from clinfer_server.backends.opencl.ir.tensor import Constant, Refusal, Tensor, copy, view
from clinfer_server.backends.opencl.ir.views import along, axis_of, describe, elementwise, expect, replaced
from clinfer_server.backends.opencl.operators.elementwise import convert
from clinfer_server.backends.opencl.operators.padding import padded
from clinfer_server.backends.opencl.operators.table import Call, operator
from clinfer_server.backends.opencl.operators.windows import slides
from clinfer_server.backends.opencl.target import Target

_MAX_TABLE_ELEMENTS = 1 << 25
_LONGEST_DIRECT = 512
_LEAST_FACTOR = 4


def _roots(rows: int, columns: int, length: int, *, inverse: bool) -> Array:
    """Powers of a root of unity, by the product of row and column. Rounding makes the zeros exact."""
    turns = np.outer(np.arange(rows), np.arange(columns)) % length / length
    return np.asarray(np.exp((2j if inverse else -2j) * np.pi * turns).round(15))


def _sines(inputs: int, parts: int, length: int, *, inverse: bool, onesided: bool, dtype: DType) -> Constant:
    """Indexed by the input's position and part, then the output's. The parts are real and imaginary."""
    is_real = inverse and onesided
    shape = (inputs, parts, length // 2 + 1 if onesided and not inverse else length, 1 if is_real else 2)
    if math.prod(shape) > _MAX_TABLE_ELEMENTS:
        raise Refusal(f"a Fourier transform of length {length:,} is too long for the OpenCL kernel")

    def make() -> Array:
        roots = _roots(inputs, shape[2], length, inverse=inverse) / (length if inverse else 1)
        if is_real:
            roots[1 : (length + 1) // 2] *= 2
        table = np.stack([roots, roots * 1j][:parts], axis=1)
        return np.stack([table.real, table.imag][: shape[3]], axis=-1).astype(dtype)

    return Constant(("sines", shape, length, inverse, dtype.str), shape, dtype, make)


def _transform(x: Tensor, axis: int, length: int, target: Target, *, inverse: bool, onesided: bool) -> Tensor:
    if length < 1 or int(x.shape[-1]) not in (1, 2) or axis == x.rank - 1:
        raise ValueError(f"axis {axis} of {describe(x.shape)} has no Fourier transform of length {length}")
    inputs = min(int(x.shape[axis]), length // 2 + 1 if inverse and onesided else length)
    factor = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length > _LONGEST_DIRECT and factor >= _LEAST_FACTOR and not (inverse and onesided):
        whole = padded(x, axis, 0, length - x.shape[axis], "constant")
        spectrum = _in_two_steps(whole, axis, factor, target, inverse=inverse)
        return convert(views.narrow(spectrum, axis, 0, length // 2 + 1 if onesided else length), x.dtype)
    sines = _sines(
        inputs, int(x.shape[-1]), length, inverse=inverse, onesided=onesided, dtype=ex.working_type(x.dtype)
    )
    return contract(
        (*replaced(x.shape[:-1], axis, sines.shape[2]), sines.shape[3]),
        sines.shape[:2],
        lambda i, k: x[(*replaced(i[:-1], axis, k[0]), k[1])],
        lambda i, k: sines[(*k, i[axis], i[-1])],
        x.dtype,
        target,
    )


def _in_two_steps(x: Tensor, axis: int, rows: int, target: Target, *, inverse: bool) -> Tensor:
    """Cooley and Tukey's method: the signal as a matrix is transformed down, turned, then across."""
    length, dtype = int(x.shape[axis]), ex.working_type(x.dtype)
    shape, columns = x.shape, length // rows
    x = views.reshape(view(shape, x.__getitem__), replaced(shape, axis, rows, columns))
    down = _transform(x, axis, rows, target, inverse=inverse, onesided=False)

    def make() -> Array:
        roots = _roots(rows, columns, length, inverse=inverse)
        return np.stack([roots.real, roots.imag], axis=-1).astype(dtype)

    turns = Constant(("turns", rows, columns, inverse, dtype.str), (rows, columns, 2), dtype, make)

    def turned(i: Shape) -> Expr:
        (a, b), (c, d) = (
            [t[(*at, part)] for part in (0, 1)] for t, at in ((down, i[:-1]), (turns, i[axis : axis + 2]))
        )
        return ex.choose(i[-1], [a * c - b * d, a * d + b * c])

    middle = copy(view(down.shape, turned), order=tuple(range(down.rank)))
    across = _transform(middle, axis + 1, columns, target, inverse=inverse, onesided=False)
    swapped = views.transpose(across, [*range(axis), axis + 1, axis, *range(axis + 2, across.rank)])
    return views.reshape(swapped, (*shape[:-1], 2))


@operator("DFT")
def dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Given | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    call: Call,
) -> Tensor:
    default = -2 if call.opset >= 20 else 1
    (signal,) = (axis_of(each, x.rank) for each in host.ints(default if axis is None else axis))
    natural = 2 * (x.shape[signal] - 1) if inverse and onesided else x.shape[signal]
    (length,) = host.ints(dft_length) if dft_length else [int(natural)]
    return _transform(x, signal, length, call.target, inverse=bool(inverse), onesided=bool(onesided))


@operator("STFT")
def stft(
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
    call: Call,
) -> Tensor:
    # PyTorch's exporters leave out the last axis of a real signal.
    signal = views.reshape(x, (*x.shape, 1)) if x.rank == 2 else x
    batch, samples, parts = signal.shape
    (length,) = host.ints(frame_length) if frame_length else [int(window.size if window else samples)]
    (slide,) = slides((samples,), [length], strides=host.ints(frame_step))
    frames: Tensor = view(
        (batch, slide.outputs, length, parts),
        lambda i: signal[i[0], slide.position(i[1], i[2]), i[3]],
        x.dtype,
    )
    if window:
        expect("window", window, [length])
        frames = elementwise(Expr.__mul__, frames, along(window, 2, frames.rank))
    return _transform(frames, 2, length, call.target, inverse=False, onesided=bool(onesided))
