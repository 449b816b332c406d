"""Products of narrow numbers, for CPUs that multiply and add all those in a 32-bit word at once.

The left operand is read a word at a time from a tensor of narrow elements. Where that tensor has to be
made, it is a plain Map, which its producer's kernel takes in. The weights are packed as words at load.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

from clinfer.tensor_info import Array, DType
from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir import index as ix
from clinfer_server.backends.opencl.ir.expr import Expr
from clinfer_server.backends.opencl.ir.index import Variable
from clinfer_server.backends.opencl.ir.packing import can_pack, pack, position
from clinfer_server.backends.opencl.ir.reductions import combiner
from clinfer_server.backends.opencl.ir.tensor import Axes, Constant, Map, Reduce, Tensor, axes_of, index_of
from clinfer_server.backends.opencl.target import Target

PER_WORD = {"int8": 4, "bfloat16": 2}

_INT8, _UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
_BFLOAT16 = tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
_MOST_INT8_STEPS = (2**31 - 1) // 255**2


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


def in_words(a: Expr, b: Expr, outer: Axes, steps: Axes, target: Target) -> Words | None:
    """The operands as words, if the device and they allow it. `outer` are the other axes of `b`."""
    if target.int8_products and (left := centred(a, steps)) and (right := centred(b, steps)):
        is_short = ix.evaluate(ix.product(step.extent for step in steps)) <= _MOST_INT8_STEPS
        if is_short and _fit(left.code, right.code, outer, steps, 4) and left.code.args[1] is ex.TRUE:
            return _int8(left, right, outer, steps, a.dtype)
    if target.bfloat16_products and a.dtype == ex.FLOAT32 and _fit(a, b, outer, steps, 2):
        words, first = _word_steps(steps, 2)
        weights = _derived(b, outer, steps, "bfloat16", lambda w: w.astype(_BFLOAT16).view(np.int32), 2)
        a = ex.substitute(_converted(a, _to_bfloat16), first)
        return Words(
            "bfloat16", ex.FLOAT32, words, a, weights[(*index_of(outer), position(words))], lambda x: x
        )
    return None


def _fit(a: Expr, b: Expr, outer: Axes, steps: Axes, per_word: int) -> bool:
    """Whether `b` is plain weights, and each word of `a` lies side by side in memory."""
    if not (a.op == b.op == "load" and can_pack(b) and b.variables == {*outer, *steps}):
        return False
    if not steps or not ix.is_multiple(steps[-1].extent, per_word) or steps[-1] in a.args[1].variables:
        return False
    _, first = _word_steps(steps, per_word)
    element = Variable(per_word)
    address = ix.substitute(a.args[0].address(a.args[2:]), {steps[-1]: first[steps[-1]] + element.index})
    return ix.stride_of(address, element) == 1


def _word_steps(steps: Axes, per_word: int) -> tuple[Axes, ix.Substitution]:
    word = Variable(steps[-1].extent // per_word)
    return (*steps[:-1], word), {steps[-1]: word.index * per_word}


def _int8(a: Centred, b: Centred, outer: Axes, steps: Axes, dtype: DType) -> Words:
    """The instruction takes unsigned by signed bytes, so an operand of the other kind moves by 128."""
    a_zero, b_zero = ex.cast(a.zero, ex.INT32), ex.cast(b.zero, ex.INT32)
    codes, flip = a.code, 0x80 * (b.code.dtype == _UINT8)
    if codes.dtype == _INT8:
        codes, a_zero = _converted(codes, lambda x: ex.bits(x, _UINT8) ^ 0x80), a_zero + 128
    b_zero -= flip

    def signed(weights: Array) -> Array:
        return (weights.view(_UINT8) ^ np.uint8(flip)).view(_INT8)

    depth = int(ix.product(step.extent for step in steps))
    weights = _derived(b.code, outer, steps, "int8", lambda w: signed(w).view(np.int32), 4)
    totals = _derived(b.code, outer, steps, "sums", lambda w: signed(w).sum(-1, np.int32), depth)
    correction = (totals[(*index_of(outer), 0)] - b_zero * depth) * a_zero
    row_term = ex.literal(0, ex.INT32) if b_zero.value == 0 else _row_sums(codes, steps) * b_zero
    words, first = _word_steps(steps, 4)
    right = weights[(*index_of(outer), position(words))]
    return Words(
        "int8",
        ex.INT32,
        words,
        ex.substitute(codes, first),
        right,
        lambda sums: ex.cast(sums - row_term - correction, dtype),
    )


def _row_sums(codes: Expr, steps: Axes) -> Expr:
    rows = tuple(sorted(codes.variables.difference(steps)))
    sums = Reduce(rows, steps, ex.cast(codes, ex.INT32), combiner("sum", ex.INT32), ex.INT32)
    sums.is_auxiliary = True
    return sums[index_of(rows)]


def _to_bfloat16(x: Expr) -> Expr:
    """Its bits, rounded to the nearest. Rounding could turn a NaN into a number."""
    raw = ex.bits(x, np.uint32)
    return ex.cast(ex.apply("shift_right", ex.where(ex.is_nan(x), 0x7FC00000, raw + 0x8000), 16), np.uint16)


def _converted(load: Expr, convert: Callable[[Expr], Expr]) -> Expr:
    """The same load, from a converted copy of its tensor."""
    source: Tensor = load.args[0]
    axes = axes_of(source.shape)
    copy = Map(axes, convert(source[index_of(axes)]), order=source.order)
    copy.is_auxiliary = True
    return copy.load(load.args[2:], load.args[1])


def _derived(
    load: Expr, outer: Axes, steps: Axes, name: str, derive: Callable[[Array], Array], per_word: int
) -> Constant:
    """Weights of int32, each made from so many neighbours along the steps."""
    plain: Constant = pack(load, (), (), (*outer, *steps), 1).args[0]
    *shape, depth = (*(int(axis.extent) for axis in outer), int(ix.product(step.extent for step in steps)))
    make = plain.make
    words = (*shape, depth // per_word)
    return Constant(
        (plain.key, name, words), words, ex.INT32, lambda: derive(make().reshape(-1, depth)).reshape(words)
    )
