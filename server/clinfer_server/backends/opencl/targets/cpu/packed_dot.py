"""Packed dot products: instructions that multiply and add the four int8 or two bfloat16 in 32 bits.

These are VNNI's `vpdpbusd` and AVX-512's `vdpbf16ps`. K is cut into packs of so many elements. The left
operand is read a pack at a time; where it needs converting first, that is a plain Map, which fuses into its
producer's kernel. The weights are packed at load. Zero points are applied after the sum, from row and column
sums, as in gemmlowp.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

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
    Reduce,
    auxiliary,
    axes_of,
    index_of,
)
from clinfer_server.backends.opencl.compiler.ir.views import replaced
from clinfer_server.backends.opencl.compiler.lowering.packing import can_pack, pack

PACK_FACTORS = {"int8": 4, "bfloat16": 2}

_INT8, _UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
_BFLOAT16 = tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
_MAX_INT8_K = (2**31 - 1) // 255**2
"""Beyond this, an int32 accumulator could overflow."""


class PackedDots(NamedTuple):
    """Which packed dot products a network's kernels use."""

    int8: bool = False
    bfloat16: bool = False


class PackedOperands(NamedTuple):
    """A matmul's operands with K counted in packs. `a` is a pack's first element, and `b` a whole pack."""

    kind: str
    dtype: DType
    k_axes: Axes
    a: Expr
    b: Expr
    correct: Callable[[Expr], Expr]
    """From the instructions' sum to the matmul's result: it applies the zero points."""


class Quantised(NamedTuple):
    """An 8-bit element less its zero point."""

    code: Expr
    zero: Expr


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


def pack_operands(a: Expr, b: Expr, outer: Axes, k_axes: Axes, dots: PackedDots) -> PackedOperands | None:
    """The packed operands, if the device and they allow it. `outer` are the other axes of `b`."""
    if dots.int8 and (left := as_quantised(a, k_axes)) and (right := as_quantised(b, k_axes)):
        is_short = ix.evaluate(ix.count(k_axes)) <= _MAX_INT8_K
        is_plain = _are_plain(left.code, right.code, outer, k_axes) and left.code.mask is ex.TRUE
        if is_short and is_plain and (codes := _in_whole_packs(left.code, k_axes[-1])) is not None:
            return _int8(left._replace(code=codes), right, outer, k_axes, a.dtype)
    is_plain = dots.bfloat16 and a.dtype == ex.FLOAT32 and _are_plain(a, b, outer, k_axes)
    if is_plain and _is_packable(a, k_axes[-1], PACK_FACTORS["bfloat16"]):
        weights = _derived(b, outer, k_axes, "bfloat16", lambda w: w.astype(_BFLOAT16).view(np.int32))
        operands = _by_pack(_converted(a, _to_bfloat16), weights, outer, k_axes, "bfloat16")
        return PackedOperands("bfloat16", ex.FLOAT32, *operands, correct=lambda sums: sums)
    return None


def _are_plain(a: Expr, b: Expr, outer: Axes, k_axes: Axes) -> bool:
    """Whether `a` is a load, and `b` is weights."""
    return bool(k_axes) and a.op == b.op == "load" and can_pack(b) and b.variables == {*outer, *k_axes}


def _is_packable(a: Expr, k: Variable, factor: int) -> bool:
    """Whether K is a whole number of packs, each contiguous in memory."""
    if not ix.is_multiple(k.extent, factor) or k in a.mask.variables:
        return False
    packs, element = Variable(k.extent // factor), Variable(factor)
    address = ix.substitute(a.address, {k: packs.index * factor + element.index})
    return ix.stride_of(address, element) == 1


def _in_whole_packs(codes: Expr, k: Variable) -> Expr | None:
    """The load itself if it is packable; or else one from a copy, where zeros fill the last pack."""
    source, factor = codes.tensor, PACK_FACTORS["int8"]
    if _is_packable(codes, k, factor):
        return codes
    moving = [axis for axis, i in enumerate(codes.index) if k in ix.variables_of(i)]
    if len(moving) != 1 or (codes.index[axis := moving[0]], source.shape[axis]) != (k.index, k.extent):
        return None
    axes = axes_of(replaced(source.shape, axis, ix.ceil_div(k.extent, factor) * factor))
    element = source.load(index_of(axes), ex.within(axes[axis].index, k.extent))
    order = (*(other for other in source.order if other != axis), axis)
    return auxiliary(Map(axes, element, order=order, method="pack"))[codes.index]


def _by_pack(a: Expr, weights: Constant, outer: Axes, k_axes: Axes, kind: str) -> tuple[Axes, Expr, Expr]:
    last = Variable(ix.ceil_div(k_axes[-1].extent, PACK_FACTORS[kind]))
    packs = (*k_axes[:-1], last)
    first = ex.substitute(a, {k_axes[-1]: last.index * PACK_FACTORS[kind]})
    return packs, first, weights[(*index_of(outer), ix.position(packs))]


def _int8(a: Quantised, b: Quantised, outer: Axes, k_axes: Axes, dtype: DType) -> PackedOperands:
    """The instruction takes unsigned by signed bytes, so an operand of the other kind moves by 128."""
    a_zero, b_zero = ex.cast(a.zero, ex.INT32), ex.cast(b.zero, ex.INT32)
    codes, flip = a.code, 0x80 * (b.code.dtype == _UINT8)
    if codes.dtype == _INT8:
        codes, a_zero = _converted(codes, lambda x: ex.bits(x, _UINT8) ^ 0x80), a_zero + 128
    b_zero -= flip

    def signed(weights: Array) -> Array:
        return (weights.view(_UINT8) ^ np.uint8(flip)).view(_INT8)

    def packed(weights: Array) -> Array:
        return np.pad(signed(weights), [(0, 0), (0, 0), (0, -weights.shape[-1] % 4)]).view(np.int32)

    length = int(ix.count(k_axes))
    weights = _derived(b.code, outer, k_axes, "int8", packed)
    totals = _derived(b.code, outer, k_axes, "sums", lambda w: signed(w).sum((1, 2), np.int32))
    column_term = (totals[(*index_of(outer), 0)] - b_zero * length) * a_zero
    row_term = ex.literal(0, ex.INT32) if b_zero.value == 0 else _row_sums(codes, k_axes) * b_zero
    operands = _by_pack(codes, weights, outer, k_axes, "int8")
    return PackedOperands(
        "int8", ex.INT32, *operands, lambda sums: ex.cast(sums - row_term - column_term, dtype)
    )


def _row_sums(codes: Expr, k_axes: Axes) -> Expr:
    rows = tuple(sorted(codes.variables.difference(k_axes)))
    sums = Reduce(rows, k_axes, ex.cast(codes, ex.INT32), combiner("sum", ex.INT32), ex.INT32)
    return auxiliary(sums)[index_of(rows)]


def _to_bfloat16(x: Expr) -> Expr:
    """Its bits, rounded to the nearest. Rounding could turn a NaN into a number."""
    raw = ex.bits(x, np.uint32)
    return ex.cast(ex.apply("shift_right", ex.where(ex.is_nan(x), 0x7FC00000, raw + 0x8000), 16), np.uint16)


def _converted(load: Expr, convert: Callable[[Expr], Expr]) -> Expr:
    """The same load, from a converted copy of its tensor."""
    source = load.tensor
    axes = axes_of(source.shape)
    copy = Map(axes, convert(source[index_of(axes)]), order=source.order)
    return auxiliary(copy).load(load.index, load.mask)


def _derived(load: Expr, outer: Axes, k_axes: Axes, kind: str, derive: Callable[[Array], Array]) -> Constant:
    """Weights of int32, each made from one pack; or from all of K, if `kind` is not a packed type.

    `derive` is given the last axis of K as an axis of its own.
    """
    plain = pack(load, (), (), (*outer, *k_axes), 1).tensor
    assert isinstance(plain, Constant)
    *runs, last = (int(k.extent) for k in k_axes)
    packs = math.prod(runs) * -(-last // PACK_FACTORS[kind]) if kind in PACK_FACTORS else 1
    shape, make = (*(int(axis.extent) for axis in outer), packs), plain.make
    key = (plain.key, kind, shape, last)
    return Constant(
        key, shape, ex.INT32, lambda: derive(make().reshape(-1, math.prod(runs), last)).reshape(shape)
    )
