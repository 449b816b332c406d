"""Translations of the StableHLO operators that LiteRT runs, and of its own forms of two of them.

Models converted from JAX and PyTorch have them. Each becomes a gather or a scatter at computed positions.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import tflite

from clinfer.tensor_info import Array
from clinfer_server.formats.tflite.builder import Builder, Value, int64
from clinfer_server.formats.tflite.call import TfliteCall, Translation


class _Combiner(NamedTuple):
    """ONNX's names for an operation: on two tensors, along an axis, and in a scatter."""

    binary: str
    reduction: str
    scatter: str


_ADD, _MUL = _Combiner("Add", "ReduceSum", "add"), _Combiner("Mul", "ReduceProd", "mul")
_MAX, _MIN = _Combiner("Max", "ReduceMax", "max"), _Combiner("Min", "ReduceMin", "min")
_AND, _OR = _MIN._replace(binary="And"), _MAX._replace(binary="Or")

_COMBINERS = {
    **dict.fromkeys(("ADD", "STABLEHLO_ADD"), _ADD),
    **dict.fromkeys(("MUL", "STABLEHLO_MULTIPLY"), _MUL),
    **dict.fromkeys(("MAXIMUM", "STABLEHLO_MAXIMUM"), _MAX),
    **dict.fromkeys(("MINIMUM", "STABLEHLO_MINIMUM"), _MIN),
    **dict.fromkeys(("LOGICAL_AND", "STABLEHLO_AND"), _AND),
    **dict.fromkeys(("LOGICAL_OR", "STABLEHLO_OR"), _OR),
}
_REDUCE_FUNCTIONS = {
    tflite.ReduceWindowFunction.ADD: _ADD,
    tflite.ReduceWindowFunction.MUL: _MUL,
    tflite.ReduceWindowFunction.MAXIMUM: _MAX,
    tflite.ReduceWindowFunction.MINIMUM: _MIN,
    tflite.ReduceWindowFunction.ALL: _AND,
    tflite.ReduceWindowFunction.ANY: _OR,
}


def _combiner(call: TfliteCall, role: str) -> _Combiner:
    codes = [operator.code for operator in call.subgraph(role).operators]
    combiner = _COMBINERS.get(codes[0]) if len(codes) == 1 else None
    if combiner is None or (combiner in (_AND, _OR) and call.result.dtype != bool):
        call.refuse(f"a body of {codes[:8]}")
    return combiner


def _binary(combiner: _Combiner, call: TfliteCall) -> Value:
    is_bitwise = combiner is _AND and call.result.dtype != bool
    return call.b.op("BitwiseAnd" if is_bitwise else combiner.binary, call[0], call[1])


def _spread(
    call: TfliteCall, fill: Value, dilations: Sequence[int], lows: Sequence[int], highs: Sequence[int]
) -> tuple[Value, list[Value]]:
    """Input 0 with `fill` between its elements and at its ends, and the new sizes. A negative end crops."""
    b, x, sizes = call.b, call[0], [call.b.vector([size]) for size in call.sizes(0)]
    for axis, (size, step, low, high) in enumerate(zip(sizes, dilations, lows, highs, strict=True)):
        if (step, low, high) == (1, 0, 0):
            continue
        if step < 1:
            raise ValueError(f"a dilation is {step}")
        last = b.op("Mul", b.op("Sub", size, int64(1)), int64(step))
        sizes[axis] = b.op("Add", last, int64(1 + low + high))
        place = b.op("Sub", b.positions(sizes[axis]), int64(low))
        source = b.op("Div", b.op("Max", b.op("Min", place, last), int64(0)), int64(step))
        is_element = b.op("Equal", b.op("Mul", source, int64(step)), place)
        x = b.op("Where", b.along(is_element, axis, len(sizes)), b.op("Gather", x, source, axis=axis), fill)
    return x, sizes


def _dilate(call: TfliteCall) -> Value:
    none = [0] * call.rank(0)
    return _spread(call, call.b.reshape(call[2], []), call.ints(1), none, none)[0]


def _pad(call: TfliteCall) -> Value:
    gaps, lows, highs = map(call.options.vector, ("InteriorPadding", "EdgePaddingLow", "EdgePaddingHigh"))
    return _spread(call, call.b.reshape(call[1], []), [gap + 1 for gap in gaps], lows, highs)[0]


def _reduced_windows(
    call: TfliteCall, x: Value, sizes: Sequence[Value], combiner: _Combiner, *window: Sequence[int]
) -> Value:
    """One axis at a time. `window` has the extents, strides and dilations, and input 1 the initial value."""
    b = call.b
    for axis, (size, extent, stride, dilation) in enumerate(zip(sizes, *window, strict=True)):
        if min(extent, stride, dilation) < 1:
            raise ValueError("a window's extent, stride or dilation is below 1")
        if (extent, stride) != (1, 1):
            starts = b.positions(b.op("Sub", size, int64((extent - 1) * dilation)), stride)
            taps = b.op("Add", b.along(starts, 0, 2), b.positions(extent * dilation, dilation))
            x = b.op(combiner.reduction, b.op("Gather", x, taps, axis=axis), int64([axis + 1]), keepdims=0)
    return b.op(combiner.binary, x, b.reshape(call[1], []))


def _reduce_window(call: TfliteCall) -> Value:
    sizes = [call.b.vector([size]) for size in call.sizes(0)]
    combiner = _REDUCE_FUNCTIONS[call.options["ReduceFunction"]]
    return _reduced_windows(call, call[0], sizes, combiner, *map(call.ints, (2, 3, 4)))


def _stablehlo_reduce_window(call: TfliteCall) -> Value:
    ones, pads = [1] * call.rank(0), call.options.vector("Padding") or [0, 0] * call.rank(0)
    bases, *window = (
        call.options.vector(name) or ones
        for name in ("BaseDilations", "WindowDimensions", "WindowStrides", "WindowDilations")
    )
    x, sizes = _spread(call, call.b.reshape(call[1], []), bases, pads[::2], pads[1::2])
    return _reduced_windows(call, x, sizes, _combiner(call, "Body"), *window)


def _fixed(call: TfliteCall, sizes: Sequence[int | None]) -> list[int]:
    if None in sizes:
        call.refuse("an operand or a window of open size")
    return [size or 0 for size in sizes]


def _starts(call: TfliteCall) -> tuple[Value, int]:
    """Input 1 with its index vectors on the last axis, and how many other axes it has."""
    rank, vector_axis = call.rank(1), call.options["IndexVectorDim"]
    if vector_axis == rank:
        return call.b.op("Unsqueeze", call.indices(1), int64([-1])), rank
    others = [axis for axis in range(rank) if axis != vector_axis]
    return call.b.transpose(call.indices(1), [*others, vector_axis]), rank - 1


def _flat_positions(b: Builder, shape: Sequence[int], starts: Value, axes: list[int], window: Array) -> Value:
    """As [*batch, element of the window]. `starts` are along `axes`, and `window` is from `_window`."""
    strides = int64([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    return b.op("Add", b.op("ReduceSum", b.op("Mul", starts, strides[axes]), int64([-1])), window @ strides)


def _window(b: Builder, extents: Sequence[int]) -> Array:
    """Each element's offsets from the window's start, as [element, axis]."""
    b.totals.count_constant(math.prod(extents) * len(extents))
    return np.indices(extents, np.int64).reshape(len(extents), math.prod(extents)).T


def _batch_first(window_axes: list[int], batch_rank: int) -> list[int]:
    return [axis for axis in range(batch_rank + len(window_axes)) if axis not in window_axes] + window_axes


def _gather(call: TfliteCall) -> Value:
    """A start is clamped, so that its window fits."""
    b, shape, (starts, batch_rank) = call.b, _fixed(call, call.tensor(0).shape), _starts(call)
    extents, axes, collapsed, offset_axes = map(
        call.options.vector, ("SliceSizes", "StartIndexMap", "CollapsedSliceDims", "OffsetDims")
    )
    starts = b.op("Max", b.op("Min", starts, (int64(shape) - extents)[axes]), int64(0))
    places = _flat_positions(b, shape, starts, axes, _window(b, extents))
    kept = [extent for axis, extent in enumerate(extents) if axis not in collapsed]
    result_shape = b.vector([b.op("Shape", starts, end=batch_rank), *kept])
    result = b.reshape(b.op("Gather", b.reshape(call[0], [-1]), places), result_shape)
    return b.transpose(result, np.argsort(_batch_first(offset_axes, batch_rank)).tolist())


def _scatter(call: TfliteCall) -> Value:
    """An update that falls outside the operand is dropped: it goes to a spare element after the last."""
    b, shape, (starts, batch_rank) = call.b, _fixed(call, call.tensor(0).shape), _starts(call)
    window_axes, inserted, axes = map(
        call.options.vector, ("UpdateWindowDims", "InsertedWindowDims", "ScatterDimsToOperandDims")
    )
    extents = _fixed(call, [call.tensor(2).shape[axis] for axis in window_axes])
    for axis in sorted(inserted):
        extents.insert(axis, 1)
    window, size = _window(b, extents), math.prod(shape)
    moved = b.op("Add", b.op("Unsqueeze", starts, int64([-2])), window[:, axes])
    is_inside = b.op("And", b.op("GreaterOrEqual", moved, int64(0)), b.op("Less", moved, int64(shape)[axes]))
    is_inside = b.op("ReduceMin", is_inside, int64([-1]), keepdims=0)
    places = b.op("Where", is_inside, _flat_positions(b, shape, starts, axes, window), int64(size))
    updates = b.reshape(b.transpose(call[2], _batch_first(window_axes, batch_rank)), [-1])
    replaces = not call.subgraph("UpdateComputation").operators
    result = b.op(
        "ScatterElements",
        b.op("Concat", b.reshape(call[0], [-1]), call.number(0).reshape(1), axis=0),
        b.reshape(places, [-1]),
        updates,
        reduction="none" if replaces else _combiner(call, "UpdateComputation").scatter,
    )
    return b.reshape(b.slice(result, 0, 0, size), shape)


_BINARY = ("ADD", "AND", "MAXIMUM", "MINIMUM", "MULTIPLY")

STABLEHLO: dict[str, Translation] = {
    **{f"STABLEHLO_{name}": partial(_binary, _COMBINERS[f"STABLEHLO_{name}"]) for name in _BINARY},
    "DILATE": _dilate,
    "REDUCE_WINDOW": _reduce_window,
    "STABLEHLO_GATHER": _gather,
    "STABLEHLO_PAD": _pad,
    "STABLEHLO_REDUCE_WINDOW": _stablehlo_reduce_window,
    "STABLEHLO_SCATTER": _scatter,
}
