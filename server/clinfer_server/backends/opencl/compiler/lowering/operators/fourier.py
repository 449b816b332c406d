"""DFT and STFT: a matmul with the DFT matrix, or Cooley-Tukey or Bluestein's algorithm for long signals.

For an open length a kernel computes the matrix in each run, so nothing is kept for any one length.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from clinfer.tensor_info import Array, DType
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import host, views
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.host import InputOrAttribute
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant, Tensor, copy, view
from clinfer_server.backends.opencl.compiler.ir.views import (
    along,
    axis_of,
    describe,
    elementwise,
    expect,
    replaced,
)
from clinfer_server.backends.opencl.compiler.lowering.contraction import contract
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import ceil, convert, real
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, operator
from clinfer_server.backends.opencl.compiler.target import Target

_MAX_DIRECT_LENGTH = 512
_MIN_FACTOR = 4
_SIDE_STEP = 16


def _roots(rows: int, columns: int, length: int, *, inverse: bool) -> Array:
    """Powers of a root of unity, by the product of row and column. Rounding makes the zeros exact."""
    turns = np.outer(np.arange(rows), np.arange(columns)) % length / length
    return np.asarray(np.exp((2j if inverse else -2j) * np.pi * turns).round(15))


def _root(power: Expr, length: Size, dtype: DType, *, inverse: bool) -> list[Expr]:
    """A power of a root of unity. Whole quarter turns are taken out first, which makes the zeros exact."""
    whole = ex.number(length, ex.INT64)
    quarters = ex.apply("rem", power, whole) * 4
    quadrant = (quarters + whole / 2) / whole
    angle = ex.cast(quarters - quadrant * whole, dtype) / ex.cast(whole, dtype) * (math.pi / 2)
    cos, sin = ex.apply("cos", angle), ex.apply("sin", angle)
    is_even, is_near = ex.equal(quadrant & 1, 0), ex.equal(quadrant & 2, 0)
    parts = ex.where(is_even, cos, -sin), ex.where(is_even, sin, cos)
    x, y = (ex.where(is_near, part, -part) for part in parts)
    return [x, y if inverse else -y]


def _complex(shape: Sequence[Size], element: Callable[[Shape], Sequence[Expr]]) -> Tensor:
    """A stored tensor with a last axis for the real and the imaginary part."""
    result = view((*shape, 2), lambda i: ex.choose(i[-1], element(i[:-1])))
    return copy(result, order=tuple(range(result.rank)))


def _parts(x: Tensor, index: Sequence[Size]) -> list[Expr]:
    first = x[(*index, 0)]
    return [first, x[(*index, 1)] if int(x.shape[-1]) == 2 else ex.literal(0, first.dtype)]


def _times(left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
    (a, b), (c, d) = left, right
    return [a * c - b * d, a * d + b * c]


def _long(size: Size) -> Expr:
    return ex.number(size, ex.INT64)


def _fitted(x: Tensor, axis: int, length: Size) -> Tensor:
    """Cut or filled with zeros to a length, and in the type that arithmetic is done in."""
    return view(replaced(x.shape, axis, length), lambda i: ex.masked(ex.within(i[axis], x.shape[axis]), x[i]))


def _dft_matrix(shape: Shape, length: Size, dtype: DType, *, inverse: bool) -> Tensor:
    """The DFT matrix, as [input position, input part, output position, output part].

    The parts are real and imaginary. A real output has a one-sided input.
    """
    is_real = shape[3] == 1
    if isinstance(length, int):
        inputs, parts, outputs, _ = fixed = tuple(map(int, shape))

        def make() -> Array:
            roots = _roots(inputs, outputs, length, inverse=inverse) / (length if inverse else 1)
            if is_real:
                roots[1 : (length + 1) // 2] *= 2
            table = np.stack([roots, roots * 1j][:parts], axis=1)
            return np.stack([table.real, table.imag][: fixed[3]], axis=-1).astype(dtype)

        return Constant(("dft", shape, length, inverse, dtype.str), fixed, dtype, make)
    roots = _complex([length], lambda i: _root(_long(i[0]), length, dtype, inverse=inverse))

    def element(i: Shape) -> Expr:
        x, y = _parts(roots, [i[0] * i[2] % length])
        value = ex.choose(i[1] * 2 + i[3], [x, y, -y, x])
        if is_real:
            value = ex.where(ex.within(i[0] - 1, (length - 1) // 2), value * 2, value)
        return value / ex.number(length, dtype) if inverse else value

    return copy(view(shape, element), order=(0, 1, 2, 3))


def _transform(
    x: Tensor, axis: int, length: Size, target: Target, *, inverse: bool, onesided: bool
) -> Tensor:
    if length < 1 or int(x.shape[-1]) not in (1, 2) or axis == x.rank - 1:
        raise ValueError(
            f"axis {axis} of {describe(x.shape)} has no Fourier transform of length {ix.evaluate(length)}"
        )
    length = ix.extent(length)
    if length <= _MAX_DIRECT_LENGTH:
        return _directly(x, axis, length, target, inverse=inverse, onesided=onesided)
    whole = _mirrored(x, axis, length) if inverse and onesided else _fitted(x, axis, length)
    candidates = range(_MIN_FACTOR, math.isqrt(length) + 1) if isinstance(length, int) else ()
    if factors := [n for n in candidates if length % n == 0]:
        spectrum = _cooley_tukey(whole, axis, factors[-1], length // factors[-1], target, inverse=inverse)
    else:
        spectrum = _bluestein(whole, axis, target, inverse=inverse)
    if onesided:
        spectrum = views.narrow(spectrum, *((x.rank - 1, 0, 1) if inverse else (axis, 0, length // 2 + 1)))
    return convert(spectrum, x.dtype)


def _directly(x: Tensor, axis: int, length: Size, target: Target, *, inverse: bool, onesided: bool) -> Tensor:
    half = length // 2 + 1
    inputs, outputs = (
        (half if onesided and inverse else length),
        (half if onesided and not inverse else length),
    )
    if isinstance(inputs, int) and isinstance(x.shape[axis], int):
        inputs = min(inputs, x.shape[axis])
    shape = (inputs, int(x.shape[-1]), outputs, 1 if inverse and onesided else 2)
    matrix, signal = (
        _dft_matrix(shape, length, ex.working_type(x.dtype), inverse=inverse),
        _fitted(x, axis, inputs),
    )
    return contract(
        (*replaced(x.shape[:-1], axis, matrix.shape[2]), matrix.shape[3]),
        matrix.shape[:2],
        lambda i, k: signal[(*replaced(i[:-1], axis, k[0]), k[1])],
        lambda i, k: matrix[(*k, i[axis], i[-1])],
        x.dtype,
        target,
    )


def _mirrored(x: Tensor, axis: int, length: Size) -> Tensor:
    """The whole spectrum of a real signal, from its first half."""
    half = _fitted(x, axis, length // 2 + 1)

    def element(i: Shape) -> list[Expr]:
        own, opposite = ex.number(i[axis]), ex.number(length - i[axis])
        a, b = _parts(half, replaced(i, axis, ex.as_index(ex.minimum(own, opposite))))
        return [a, ex.where(own > opposite, -b, b)]

    return _complex(replaced(x.shape[:-1], axis, length), element)


def _cooley_tukey(
    x: Tensor, axis: int, rows: Size, columns: Size, target: Target, *, inverse: bool
) -> Tensor:
    """The four-step Cooley-Tukey FFT: transform the columns, apply twiddle factors, transform the rows."""
    length, dtype = rows * columns, x.dtype
    step = partial(_transform if isinstance(length, int) else _directly, inverse=inverse, onesided=False)
    down = step(views.reshape(x, replaced(x.shape, axis, rows, columns)), axis, rows, target)

    def make() -> Array:
        roots = _roots(int(rows), int(columns), int(length), inverse=inverse)
        return np.stack([roots.real, roots.imag], axis=-1).astype(dtype)

    twiddles = (
        Constant(("twiddles", rows, columns, inverse, dtype.str), (rows, columns, 2), dtype, make)
        if isinstance(rows, int) and isinstance(columns, int)
        else _complex((rows, columns), lambda i: _root(_long(i[0] * i[1]), length, dtype, inverse=inverse))
    )
    middle = _complex(
        down.shape[:-1], lambda i: _times(_parts(down, i), _parts(twiddles, i[axis : axis + 2]))
    )
    across = step(middle, axis + 1, columns, target)
    swapped = views.transpose(across, [*range(axis), axis + 1, axis, *range(axis + 2, across.rank)])
    return views.reshape(swapped, (*x.shape[:-1], 2))


def _bluestein(x: Tensor, axis: int, target: Target, *, inverse: bool) -> Tensor:
    """Bluestein's method, for any length: a convolution with a chirp, padded until its length is a square."""
    length, dtype = x.shape[axis], x.dtype
    # Float rounding may leave the root a little short, which the 1 makes up for.
    root = ex.as_index(ex.cast(ceil(ex.apply("sqrt", real(2 * length))), ex.INT32)) + 1
    side = ix.extent(ix.ceil_div(root, _SIDE_STEP)) * _SIDE_STEP
    padded = side * side
    fft = partial(_cooley_tukey, rows=side, columns=side, target=target)
    chirp = _complex([length], lambda i: _root(_long(i[0]) * _long(i[0]), 2 * length, dtype, inverse=inverse))

    def chirped(y: Tensor) -> Tensor:
        return _complex(x.shape[:-1], lambda i: _times(_parts(y, i), _parts(chirp, [i[axis]])))

    def tap(i: Shape) -> list[Expr]:
        distance = ex.as_index(ex.minimum(ex.number(i[0]), ex.number(padded - i[0])))
        a, b = (ex.masked(ex.within(distance, length), part) for part in _parts(chirp, [distance]))
        return [part / ex.number(length if inverse else 1, dtype) for part in (a, -b)]

    response = fft(_complex([padded], tap), 0, inverse=False)
    spectrum = fft(_fitted(chirped(x), axis, padded), axis, inverse=False)
    product = _complex(
        spectrum.shape[:-1], lambda i: _times(_parts(spectrum, i), _parts(response, [i[axis]]))
    )
    return chirped(fft(product, axis, inverse=True))


@operator("DFT")
def dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: InputOrAttribute | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    context: NodeContext,
) -> Tensor:
    default = -2 if context.opset >= 20 else 1
    (signal,) = (axis_of(each, x.rank) for each in host.ints(default if axis is None else axis))
    natural = 2 * (x.shape[signal] - 1) if inverse and onesided else x.shape[signal]
    (length,) = host.sizes(dft_length) if dft_length else [natural]
    return _transform(x, signal, length, context.target, inverse=bool(inverse), onesided=bool(onesided))


@operator("STFT")
def stft(
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
    context: NodeContext,
) -> Tensor:
    # PyTorch's exporters leave out the last axis of a real signal.
    signal = views.reshape(x, (*x.shape, 1)) if x.rank == 2 else x
    batch, samples, parts = signal.shape
    (length,) = host.sizes(frame_length) if frame_length else [window.size if window else samples]
    if window:
        expect("window", window, [length])
        length = window.size
    (step,) = host.sizes(frame_step)
    if step < 1 or not 0 < length <= samples:
        raise ValueError(
            f"frames of {describe([length])}, {ix.evaluate(step)} apart, do not fit {describe(x.shape)}"
        )
    frames: Tensor = view(
        (batch, (samples - length) // step + 1, length, parts),
        lambda i: signal[i[0], i[1] * step + i[2], i[3]],
        x.dtype,
    )
    if window:
        frames = elementwise(Expr.__mul__, frames, along(window, 2, frames.rank))
    return _transform(frames, 2, length, context.target, inverse=False, onesided=bool(onesided))
