"""Lowering a matmul to packed dot products, which multiply and add the four int8 or two bfloat16 in 32 bits.

K is cut into packs of so many elements. The left operand is read a pack at a time; where it needs converting
first, that is a plain Map, which fuses into its producer's kernel. The weights are packed at load. Zero
points are applied after the sum, from row and column sums, as in gemmlowp.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from clinfer.tensor_info import Array, DType
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.compiler.ir.reductions import combiner
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Axes,
    Constant,
    Map,
    Matmul,
    PackedDot,
    Reduce,
    Tensor,
    View,
    auxiliary,
    axes_of,
    index_of,
    view,
)
from clinfer_server.backends.opencl.compiler.ir.views import replaced
from clinfer_server.backends.opencl.compiler.lowering.contraction import Contraction, factored
from clinfer_server.backends.opencl.compiler.lowering.packing import can_pack, pack
from clinfer_server.backends.opencl.compiler.lowering.window_geometry import (
    FEW_CHANNELS,
    WindowDimension,
    WindowedInput,
    channels_last,
    is_padded,
    runs_along,
    with_padding,
)

_INT8, _UINT8 = np.dtype(np.int8), np.dtype(np.uint8)

SIGNED, UNSIGNED = PackedDot(_INT8, _INT8), PackedDot(_UINT8, _UINT8)
UNSIGNED_BY_SIGNED = PackedDot(_UINT8, _INT8)
BFLOAT16 = PackedDot(ex.BFLOAT16, ex.BFLOAT16)

_MAX_INT8_K = (2**31 - 1) // 255**2
"""Beyond this, an int32 accumulator could overflow."""


class PackedDots(NamedTuple):
    """Which packed dot products a network's kernels use."""

    int8: Sequence[PackedDot] = ()
    bfloat16: bool = False
    needs_alignment: bool = False
    """Whether a pack can be read only from a multiple of four bytes."""
    subtracts_zero: bool = False
    """Whether the matmul's kernel takes a `b_zero`, which saves a kernel for the row sums."""


class PackedOperands(NamedTuple):
    """A matmul's operands with K counted in packs. `a` is a pack's first element, and `b` a whole pack."""

    dot: PackedDot
    k_axes: Axes
    a: Expr
    b: Expr
    correct: Callable[[Expr], Expr]
    """From the instructions' sum to the matmul's result: it applies the zero points."""
    b_zero: int = 0

    def result(self, contraction: Contraction) -> Tensor:
        """The contraction that these are the operands of."""
        method = f"{contraction.method} {'int8' if self.dot.is_int8 else 'bfloat16'}"
        axes, columns = contraction.axes, contraction.columns
        matmul = Matmul(
            axes, self.k_axes, columns, self.a, self.b, method=method, dot=self.dot, b_zero=self.b_zero
        )
        return contraction.result(matmul, self.correct)


class Quantised(NamedTuple):
    """An 8-bit element less its zero point."""

    code: Expr
    zero: Expr

    def zero_as(self, dtype: DType) -> Expr:
        """The zero point, as an int32, for codes of that type. Changing their sign moves both by 128."""
        zero = ex.cast(self.zero, ex.INT32)
        return zero if dtype == self.code.dtype else zero + 128 if dtype == _UINT8 else zero - 128


def as_quantised(value: Expr, k_axes: Axes) -> Quantised | None:
    """The parts of such a value, if its zero point is the same all along K."""
    code, zero = value.args if value.op == "sub" else (value, ex.literal(0, value.dtype))
    if (
        code.op != "cast"
        or code.args[0].dtype not in (_INT8, _UINT8)
        or not zero.variables.isdisjoint(k_axes)
    ):
        return None
    if zero.op == "cast" and zero.args[0].dtype == code.args[0].dtype:
        return Quantised(code.args[0], zero.args[0])
    is_code = zero.op == "literal" and ex.cast(zero, code.args[0].dtype).value == zero.value
    return Quantised(code.args[0], ex.cast(zero, code.args[0].dtype)) if is_code else None


def pack_operands(contraction: Contraction, dots: PackedDots) -> PackedOperands | None:
    """The packed operands of an unscaled contraction, if the device and they allow it."""
    a, b, k_axes = contraction.a, contraction.b, contraction.steps
    outer = (*contraction.batch, *contraction.columns)
    if dots.int8 and (left := as_quantised(a, k_axes)) and (right := as_quantised(b, k_axes)):
        is_short = ix.evaluate(ix.count(k_axes)) <= _MAX_INT8_K
        is_plain = _are_plain(left.code, right.code, outer, k_axes) and left.code.mask is ex.TRUE
        if is_short and is_plain and (codes := _in_whole_packs(left.code, k_axes[-1], dots)) is not None:
            return _int8(dots, left._replace(code=codes), right, outer, k_axes, a.dtype)
    is_plain = dots.bfloat16 and a.dtype == ex.FLOAT32 and _are_plain(a, b, outer, k_axes)
    if is_plain and _is_packable(a, k_axes[-1], BFLOAT16.length, dots):
        weights = _packed(b, outer, k_axes, BFLOAT16, lambda w: w.astype(ex.BFLOAT16))
        operands = _by_pack(converted_load(a, _to_bfloat16), weights, outer, k_axes, BFLOAT16)
        return PackedOperands(BFLOAT16, *operands, correct=lambda sums: sums)
    return None


def as_int8_input(x: Tensor, w: Tensor, window: Sequence[WindowDimension]) -> WindowedInput | None:
    """A convolution's input in 8 bits, padded with its zero point, if packed dot products can take it."""
    axes, taps = axes_of(x.shape), axes_of(w.shape)
    unscaled, scale = factored(x[index_of(axes)], axes)
    weights, _ = factored(w[index_of(taps)], taps[1:])
    if not (as_quantised(weights, taps[1:]) and can_pack(weights)):
        return None
    can_pad_channels = w.shape[1] == x.shape[1] and ix.evaluate(x.shape[1]) >= FEW_CHANNELS
    if not (can_pad_channels or ix.is_multiple(w.shape[1], 4)) or not (parts := as_quantised(unscaled, axes)):
        return None
    codes: Tensor = View(axes, parts.code)
    if is_padded(window) or not runs_along(codes, 1):
        codes, window = with_padding(codes, window, channels_last(x.rank), parts.zero)
    zero = ex.cast(parts.zero, unscaled.dtype)
    return view(codes.shape, lambda i: (ex.cast(codes[i], unscaled.dtype) - zero) * scale), window


def _are_plain(a: Expr, b: Expr, outer: Axes, k_axes: Axes) -> bool:
    """Whether `a` is a load, and `b` is weights."""
    return bool(k_axes) and a.op == b.op == "load" and can_pack(b) and b.variables == {*outer, *k_axes}


def _is_packable(a: Expr, k: Variable, length: int, dots: PackedDots) -> bool:
    """Whether K is a whole number of packs, each of which one load can read."""
    if not ix.is_multiple(k.extent, length) or k in a.mask.variables:
        return False
    packs, element = Variable(k.extent // length), Variable(length)
    address = ix.substitute(a.address, {k: packs.index * length + element.index})
    is_aligned = ix.is_multiple(ix.substitute(address, {element: 0}), length)
    return ix.stride_of(address, element) == 1 and (is_aligned or not dots.needs_alignment)


def _in_whole_packs(codes: Expr, k: Variable, dots: PackedDots) -> Expr | None:
    """The load itself if it is packable; or else one from a copy, where zeros fill the last pack."""
    source, length = codes.tensor, SIGNED.length
    if _is_packable(codes, k, length, dots):
        return codes
    moving = [axis for axis, i in enumerate(codes.index) if k in ix.variables_of(i)]
    if len(moving) != 1 or (codes.index[axis := moving[0]], source.shape[axis]) != (k.index, k.extent):
        return None
    axes = axes_of(replaced(source.shape, axis, ix.ceil_div(k.extent, length) * length))
    element = source.load(index_of(axes), ex.within(axes[axis].index, k.extent))
    order = (*(other for other in source.order if other != axis), axis)
    return auxiliary(Map(axes, element, order=order, method="pack"))[codes.index]


def _by_pack(
    a: Expr, weights: Constant, outer: Axes, k_axes: Axes, dot: PackedDot
) -> tuple[Axes, Expr, Expr]:
    last = Variable(ix.ceil_div(k_axes[-1].extent, dot.length))
    packs = (*k_axes[:-1], last)
    first = ex.substitute(a, {k_axes[-1]: last.index * dot.length})
    return packs, first, weights[(*index_of(outer), ix.position(packs))]


def _extra_work(dot: PackedDot, a: Quantised, b: Quantised) -> tuple[bool, bool]:
    """Whether that instruction needs row sums, and whether `a` must change its sign."""
    return b.zero_as(dot.right).value != 0, a.code.dtype != dot.left


def _int8(
    dots: PackedDots, a: Quantised, b: Quantised, outer: Axes, k_axes: Axes, dtype: DType
) -> PackedOperands:
    dot = min(dots.int8, key=lambda dot: _extra_work(dot, a, b))
    codes, a_zero, b_zero = a.code, a.zero_as(dot.left), b.zero_as(dot.right)
    if codes.dtype != dot.left:
        codes = converted_load(codes, lambda x: ex.bits(x, dot.left) ^ 0x80)
    flip = np.uint8(0x80 * (b.code.dtype != dot.right))

    def converted(weights: Array) -> Array:
        return (weights.view(_UINT8) ^ flip).view(dot.right)

    length = int(ix.count(k_axes))
    subtracted = int(b_zero.value or 0) if dots.subtracts_zero else 0
    weights = _packed(b.code, outer, k_axes, dot, converted, subtracted)
    totals = _derived(
        b.code, outer, k_axes, f"{dot.right} sums", 1, lambda w: converted(w).sum((1, 2), np.int32)
    )
    column_term = (totals[(*index_of(outer), 0)] - b_zero * length) * a_zero
    row_term = ex.literal(0, ex.INT32) if b_zero.value == subtracted else _row_sums(codes, k_axes) * b_zero
    operands = _by_pack(codes, weights, outer, k_axes, dot)
    return PackedOperands(
        dot, *operands, lambda sums: ex.cast(sums - row_term - column_term, dtype), subtracted
    )


def _row_sums(codes: Expr, k_axes: Axes) -> Expr:
    rows = tuple(sorted(codes.variables.difference(k_axes)))
    sums = Reduce(rows, k_axes, ex.cast(codes, ex.INT32), combiner("sum", ex.INT32), ex.INT32)
    return auxiliary(sums)[index_of(rows)]


def _to_bfloat16(x: Expr) -> Expr:
    """Its bits, rounded to the nearest. Rounding could turn a NaN into a number."""
    raw = ex.bits(x, np.uint32)
    return ex.cast(ex.apply("shift_right", ex.where(ex.is_nan(x), 0x7FC00000, raw + 0x8000), 16), np.uint16)


def converted_load(load: Expr, convert: Callable[[Expr], Expr]) -> Expr:
    """The same load, from a converted copy of its tensor."""
    source = load.tensor
    axes = axes_of(source.shape)
    copy = Map(axes, convert(source[index_of(axes)]), order=source.order)
    return auxiliary(copy).load(load.index, load.mask)


def _packed(
    load: Expr, outer: Axes, k_axes: Axes, dot: PackedDot, convert: Callable[[Array], Array], zero: int = 0
) -> Constant:
    """The weights as packs. `zero` fills the last pack of each run along K's last axis."""
    *runs, last = (int(k.extent) for k in k_axes)
    count, padding = math.prod(runs) * -(-last // dot.length), [(0, 0), (0, 0), (0, -last % dot.length)]

    def packs(weights: Array) -> Array:
        return np.pad(convert(weights), padding, constant_values=zero).view(np.int32)

    return _derived(load, outer, k_axes, f"{dot.right} packs {zero}", count, packs)


def _derived(
    load: Expr, outer: Axes, k_axes: Axes, name: str, count: int, derive: Callable[[Array], Array]
) -> Constant:
    """`count` int32 for each column of the weights. `derive` is given K's last axis as an axis of its own."""
    plain = pack(load, (), (), (*outer, *k_axes), 1).tensor
    assert isinstance(plain, Constant)
    *runs, last = (int(k.extent) for k in k_axes)
    shape, make = (*(int(axis.extent) for axis in outer), count), plain.make
    key = (plain.key, name, shape, last)
    return Constant(
        key, shape, ex.INT32, lambda: derive(make().reshape(-1, math.prod(runs), last)).reshape(shape)
    )
