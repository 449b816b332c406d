"""Translations of shifts and bit casts. ONNX shifts only unsigned numbers, so these multiply and divide."""

from functools import partial, reduce

import numpy as np
from onnx import helper

from clinfer.tensor_info import DType
from clinfer_server.formats.tflite.builder import Builder, Value, int64
from clinfer_server.formats.tflite.call import TfliteCall, Translation

_BIT_CAST_OPSET = 26


def _shift_operands(call: TfliteCall, most: int) -> tuple[Value, Value]:
    """The number and the power of two, both in 64 bits. The distance is clamped."""
    if call.tensor(0).dtype.itemsize > 4:
        call.refuse("64-bit numbers")
    distance = call.b.op("Clip", call.indices(1), int64(0), int64(most))
    return call.indices(0), call.b.op("Gather", 1 << np.arange(most + 1), distance)


def _right_shift(call: TfliteCall) -> Value:
    b, (x, power) = call.b, _shift_operands(call, 8 * call.result.dtype.itemsize - 1)
    return b.cast(b.op("Div", b.op("Sub", x, b.op("Mod", x, power)), power), call.result.dtype)


def _left_shift(call: TfliteCall) -> Value:
    return call.b.cast(
        call.b.op("Mul", *_shift_operands(call, 8 * call.result.dtype.itemsize)), call.result.dtype
    )


def _reinterpreted(b: Builder, x: Value, old: DType, new: DType) -> Value:
    """The same bits in a type of the same width."""
    if old.kind != "f" and new.kind != "f":
        return b.cast(x, new)
    b.totals.opsets[""] = _BIT_CAST_OPSET
    return b.op("BitCast", x, to=helper.np_dtype_to_tensor_dtype(new))


def _bitcast(call: TfliteCall) -> Value:
    """Where the widths differ, the narrow type has a last axis for the parts, the least significant first."""
    b, old, new = call.b, call.tensor(0).dtype, call.result.dtype
    if not {old.kind, new.kind} <= set("iuf"):
        call.refuse(f"a cast from {old} to {new}")
    if old.itemsize == new.itemsize:
        return _reinterpreted(b, call[0], old, new)
    old_bits, new_bits = (np.dtype(f"u{each.itemsize}") for each in (old, new))
    narrow, wide = sorted((old.itemsize, new.itemsize))
    powers = np.array([1 << 8 * start for start in range(0, wide, narrow)], np.uint64)
    x = b.cast(_reinterpreted(b, call[0], old, old_bits), np.uint64)
    if old.itemsize == wide:
        x = b.op("Div", b.op("Unsqueeze", x, int64([-1])), powers)
    else:
        terms = b.op("Mul", x, powers)
        x = reduce(
            partial(b.op, "Add"), (b.op("Gather", terms, int64(i), axis=-1) for i in range(len(powers)))
        )
    return _reinterpreted(b, b.cast(x, new_bits), new_bits, new)


BITS: dict[str, Translation] = {
    "BITCAST": _bitcast,
    "RIGHT_SHIFT": _right_shift,
    "STABLEHLO_SHIFT_LEFT": _left_shift,
}
