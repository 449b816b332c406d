"""Products of narrow numbers, for CPUs that multiply and add all those in a 32-bit word at once.

The left operand is read a word at a time from a tensor of narrow elements. Where that tensor has to be
made, it is a plain Map, which its producer's kernel takes in. The weights are packed as words at load.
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

PER_WORD = {"int8": 4, "bfloat16": 2}

_INT8, _UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
_BFLOAT16 = tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
_MOST_INT8_STEPS = (2**31 - 1) // 255**2


class PackedDots(NamedTuple):
    """Which packed dot products a network's kernels use."""

    int8: bool = False
    bfloat16: bool = False


class Words(NamedTuple):
    """Operands over `steps` of a word each. `a` is a word's first element, and `b` a whole word."""

    kind: str
    dtype: DType
    steps: Axes
    a: Expr
    b: Expr
    finish: Callable[[Expr], Expr]
    """From the sum of the words' products to that of the operands'."""


class Centred(NamedTuple):
    """An 8-bit element less its zero point."""

    code: Expr
    zero: Expr


def centred(value: Expr, steps: Axes) -> Centred | None:
    """The parts of such a value, if its zero point is the same at every step."""
    code, zero = value.args if value.op == "sub" else (value, ex.literal(0, value.dtype))
    if code.op != "cast" or code.args[0].dtype not in (_INT8, _UINT8) or not zero.variables.isdisjoint(steps):
        return None
    if zero.op == "cast" and zero.args[0].dtype == code.args[0].dtype:
        return Centred(code.args[0], zero.args[0])
    is_code = zero.op == "literal" and ex.cast(zero, code.args[0].dtype).value == zero.value
    return Centred(code.args[0], ex.cast(zero, code.args[0].dtype)) if is_code else None


def in_words(a: Expr, b: Expr, outer: Axes, steps: Axes, dots: PackedDots) -> Words | None:
    """The operands as words, if the device and they allow it. `outer` are the other axes of `b`."""
    if dots.int8 and (left := centred(a, steps)) and (right := centred(b, steps)):
        is_short = ix.evaluate(ix.count(steps)) <= _MOST_INT8_STEPS
        is_plain = _are_plain(left.code, right.code, outer, steps) and left.code.mask is ex.TRUE
        if is_short and is_plain and (codes := _in_whole_words(left.code, steps[-1])) is not None:
            return _int8(left._replace(code=codes), right, outer, steps, a.dtype)
    is_plain = dots.bfloat16 and a.dtype == ex.FLOAT32 and _are_plain(a, b, outer, steps)
    if is_plain and _has_words(a, steps[-1], PER_WORD["bfloat16"]):
        weights = _derived(b, outer, steps, "bfloat16", lambda w: w.astype(_BFLOAT16).view(np.int32))
        operands = _by_word(_converted(a, _to_bfloat16), weights, outer, steps, "bfloat16")
        return Words("bfloat16", ex.FLOAT32, *operands, finish=lambda sums: sums)
    return None


def _are_plain(a: Expr, b: Expr, outer: Axes, steps: Axes) -> bool:
    """Whether `a` is a load, and `b` is weights."""
    return bool(steps) and a.op == b.op == "load" and can_pack(b) and b.variables == {*outer, *steps}


def _has_words(a: Expr, step: Variable, per_word: int) -> bool:
    """Whether the steps are whole words, each of which lies side by side in memory."""
    if not ix.is_multiple(step.extent, per_word) or step in a.mask.variables:
        return False
    word, element = Variable(step.extent // per_word), Variable(per_word)
    address = ix.substitute(a.address, {step: word.index * per_word + element.index})
    return ix.stride_of(address, element) == 1


def _in_whole_words(codes: Expr, step: Variable) -> Expr | None:
    """The load itself if it has words; or else one from a copy, where zeros fill the last word."""
    source, per_word = codes.tensor, PER_WORD["int8"]
    if _has_words(codes, step, per_word):
        return codes
    moving = [axis for axis, i in enumerate(codes.index) if step in ix.variables_of(i)]
    if len(moving) != 1 or (codes.index[axis := moving[0]], source.shape[axis]) != (step.index, step.extent):
        return None
    axes = axes_of(replaced(source.shape, axis, ix.ceil_div(step.extent, per_word) * per_word))
    element = source.load(index_of(axes), ex.within(axes[axis].index, step.extent))
    order = (*(other for other in source.order if other != axis), axis)
    return auxiliary(Map(axes, element, order=order, method="pack"))[codes.index]


def _by_word(a: Expr, weights: Constant, outer: Axes, steps: Axes, kind: str) -> tuple[Axes, Expr, Expr]:
    word = Variable(ix.ceil_div(steps[-1].extent, PER_WORD[kind]))
    words = (*steps[:-1], word)
    first = ex.substitute(a, {steps[-1]: word.index * PER_WORD[kind]})
    return words, first, weights[(*index_of(outer), ix.position(words))]


def _int8(a: Centred, b: Centred, outer: Axes, steps: Axes, dtype: DType) -> Words:
    """The instruction takes unsigned by signed bytes, so an operand of the other kind moves by 128."""
    a_zero, b_zero = ex.cast(a.zero, ex.INT32), ex.cast(b.zero, ex.INT32)
    codes, flip = a.code, 0x80 * (b.code.dtype == _UINT8)
    if codes.dtype == _INT8:
        codes, a_zero = _converted(codes, lambda x: ex.bits(x, _UINT8) ^ 0x80), a_zero + 128
    b_zero -= flip

    def signed(weights: Array) -> Array:
        return (weights.view(_UINT8) ^ np.uint8(flip)).view(_INT8)

    def words(weights: Array) -> Array:
        return np.pad(signed(weights), [(0, 0), (0, 0), (0, -weights.shape[-1] % 4)]).view(np.int32)

    depth = int(ix.count(steps))
    weights = _derived(b.code, outer, steps, "int8", words)
    totals = _derived(b.code, outer, steps, "sums", lambda w: signed(w).sum((1, 2), np.int32))
    column_term = (totals[(*index_of(outer), 0)] - b_zero * depth) * a_zero
    row_term = ex.literal(0, ex.INT32) if b_zero.value == 0 else _row_sums(codes, steps) * b_zero
    operands = _by_word(codes, weights, outer, steps, "int8")
    return Words("int8", ex.INT32, *operands, lambda sums: ex.cast(sums - row_term - column_term, dtype))


def _row_sums(codes: Expr, steps: Axes) -> Expr:
    rows = tuple(sorted(codes.variables.difference(steps)))
    sums = Reduce(rows, steps, ex.cast(codes, ex.INT32), combiner("sum", ex.INT32), ex.INT32)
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


def _derived(load: Expr, outer: Axes, steps: Axes, kind: str, derive: Callable[[Array], Array]) -> Constant:
    """Weights of int32, each made from a word of steps; or from all of them, if `kind` is not a word's.

    `derive` is given the last step on an axis of its own.
    """
    plain = pack(load, (), (), (*outer, *steps), 1).tensor
    assert isinstance(plain, Constant)
    *runs, last = (int(step.extent) for step in steps)
    words = math.prod(runs) * -(-last // PER_WORD[kind]) if kind in PER_WORD else 1
    shape, make = (*(int(axis.extent) for axis in outer), words), plain.make
    key = (plain.key, kind, shape, last)
    return Constant(
        key, shape, ex.INT32, lambda: derive(make().reshape(-1, math.prod(runs), last)).reshape(shape)
    )
