"""Translations of operators that move elements or create tensors."""

import math
from functools import partial

import numpy as np
import tflite

from clinfer_server.formats.tflite.builder import Builder, Quantized, Value, int64
from clinfer_server.formats.tflite.call import TfliteCall, Translation
from clinfer_server.graph.limits import MAX_RANK

_END = np.iinfo(np.int32).max
"""Past the end of any dimension. Negated, it is before the start."""


def _reshape(call: TfliteCall) -> Value:
    if call.has(1) and call.rank(1) == 1:
        return call.b.reshape(call[0], call.indices(1))
    shape = call.options.vector("NewShape")
    # The oldest files write a scalar's shape as [0].
    return call.b.reshape(call[0], [] if shape == [0] else shape)


def _squeeze(call: TfliteCall) -> Value:
    axes = sorted({axis % call.rank(0) for axis in call.options.vector("SqueezeDims")})
    return call.b.op("Squeeze", call[0], *([int64(axes)] if axes else []))


def _pack(call: TfliteCall) -> Value:
    axis = call.options["Axis"]
    return call.b.op("Concat", *(call.b.op("Unsqueeze", x, int64([axis])) for x in call.values), axis=axis)


def _unpack(call: TfliteCall) -> list[Value]:
    axis, count = call.options["Axis"], len(call.operator.outputs)
    parts = call.b.multi_op("Split", call[0], outputs=count, axis=axis, num_outputs=count)
    return [call.b.op("Squeeze", part, int64([axis])) for part in parts]


def _split(call: TfliteCall) -> list[Value]:
    count = len(call.operator.outputs)
    return call.b.multi_op("Split", call[1], outputs=count, axis=call.ints(0)[0], num_outputs=count)


def _split_by_sizes(call: TfliteCall) -> list[Value]:
    b, sizes, [axis] = call.b, call.indices(1), call.ints(2)
    if not isinstance(sizes, np.ndarray) or -1 in sizes:
        # The sum counts the -1 too.
        rest = b.op("Sub", b.vector([call.sizes(0)[axis]]), b.op("Add", b.op("ReduceSum", sizes), int64(1)))
        if isinstance(sizes, np.ndarray):
            sizes = b.vector(rest if size == -1 else size for size in sizes.tolist())
        else:
            sizes = b.op("Where", b.op("Equal", sizes, int64(-1)), rest, sizes)
    return b.multi_op("Split", call[0], sizes, outputs=len(call.operator.outputs), axis=axis)


def _slice(call: TfliteCall) -> Value:
    if call.tensor(1).shape == (0,):  # of a scalar
        return call[0]
    b, starts, sizes = call.b, call.indices(1), call.indices(2)
    ends = b.op("Where", b.op("Equal", sizes, int64(-1)), int64(_END), b.op("Add", starts, sizes))
    return b.op("Slice", call[0], starts, ends)


def _strided_slice(call: TfliteCall) -> Value:
    b, x, steps = call.b, call[0], int64(call.ints(3))
    ellipsis, new, shrink, from_start, to_end = (
        np.array([call.options[f"{name}Mask"] >> index & 1 for index in range(len(steps))], bool)
        for name in ("Ellipsis", "NewAxis", "ShrinkAxis", "Begin", "End")
    )
    new &= ~ellipsis
    shrink &= ~(ellipsis | new)
    # Each entry has one axis, once the new ones are there; those after an ellipsis count from the end.
    axes = np.arange(len(steps))
    axes[np.cumsum(ellipsis) > 0] += call.rank(0) + new.sum() - len(steps)
    if new.any():
        x = b.op("Unsqueeze", x, axes[new])

    starts, ends = call.indices(1), call.indices(2)
    steps = np.where(shrink, 1, steps)
    backwards = (steps < 0) & ~from_start
    if call.options["Offset"] or backwards.any():
        sizes = call.sizes(0)
        for axis in axes[new]:
            sizes.insert(axis, 1)
        lengths = b.vector(
            1 if skipped else sizes[axis] for axis, skipped in zip(axes, ellipsis, strict=True)
        )
        first = b.op("Add", starts, b.op("Where", b.op("Less", starts, int64(0)), lengths, int64(0)))
    if call.options["Offset"]:
        ends = b.op("Add", first, ends)
        ends = b.op("Where", b.op("Less", ends, int64(0)), int64(-_END), ends)
    starts = b.op("Where", from_start, np.where(steps > 0, 0, _END), starts)
    ends = b.op("Where", to_end, np.where(steps > 0, _END, -_END), ends)
    if backwards.any():
        # From before the start, TFLite takes nothing, and ONNX would take the first element.
        ends = b.op("Where", b.op("And", backwards, b.op("Less", first, int64(0))), int64(0), ends)
    after = b.op("Where", b.op("Equal", starts, int64(-1)), int64(_END), b.op("Add", starts, int64(1)))
    ends = b.op("Where", shrink, after, ends)
    [sliced] = np.nonzero(~(ellipsis | new))
    if sliced.size:
        x = b.op("Slice", x, *(b.op("Gather", each, sliced) for each in (starts, ends, axes, steps)))
    return b.op("Squeeze", x, axes[shrink]) if shrink.any() else x


def _reverse(call: TfliteCall) -> Value:
    axes = call.ints(1)
    starts, ends, steps = (int64([each] * len(axes)) for each in (-1, -_END, -1))
    return call.b.op("Slice", call[0], starts, ends, int64(axes), steps)


def _mirror_pad(call: TfliteCall) -> Value:
    b, x, pairs = call.b, call[0], int64(call.ints(1)).reshape(-1, 2)
    if call.options["Mode"] == tflite.MirrorPadMode.REFLECT:
        return b.op("Pad", x, pairs.T.ravel(), mode="reflect")
    for axis, (before, after) in enumerate(pairs.tolist()):
        head = [b.slice(x, axis, before - 1, -_END, -1)] if before else []
        tail = [b.slice(x, axis, -1, -1 - after, -1)] if after else []
        if head or tail:
            x = b.op("Concat", *head, x, *tail, axis=axis)
    return x


def _quotient(b: Builder, size: Value | int, divisor: int) -> Value:
    size = b.vector([size])
    return size // divisor if isinstance(size, np.ndarray) else b.op("Div", size, int64(divisor))


def _space_to_batch(call: TfliteCall) -> Value:
    b, blocks, sizes = call.b, call.ints(1), call.sizes(0)
    pairs = np.zeros((len(sizes), 2), np.int64)
    pairs[1 : 1 + len(blocks)] = int64(call.ints(2)).reshape(-1, 2)
    counts = [
        _quotient(b, b.op("Add", b.vector([size]), int64(extra)), block)
        for size, extra, block in zip(sizes[1:], pairs.sum(1).tolist()[1:], blocks, strict=False)
    ]
    rest, end = sizes[1 + len(blocks) :], 1 + 2 * len(blocks)
    split = [each for pair in zip(counts, blocks, strict=True) for each in pair]
    x = b.reshape(b.op("Pad", call[0], pairs.T.ravel()), b.vector([sizes[0], *split, *rest]))
    x = b.transpose(x, (*range(2, end, 2), 0, *range(1, end, 2), *range(end, end + len(rest))))
    batch = b.op("Mul", b.vector(sizes[:1]), int64(math.prod(blocks)))
    return b.reshape(x, b.vector([batch, *counts, *rest]))


def _batch_to_space(call: TfliteCall) -> Value:
    b, blocks, (images, *sizes) = call.b, call.ints(1), call.sizes(0)
    batch = _quotient(b, images, math.prod(blocks))
    count, crops = len(blocks), int64(call.ints(2)).reshape(-1, 2)
    x = b.reshape(call[0], b.vector([*blocks, batch, *sizes]))
    interleaved = (each for axis in range(count) for each in (count + 1 + axis, axis))
    x = b.transpose(x, (count, *interleaved, *range(2 * count + 1, count + 1 + len(sizes))))
    grown = b.op("Mul", b.vector(sizes), int64(blocks + [1] * (len(sizes) - count)))
    x = b.reshape(x, b.vector([batch, grown]))
    return b.op(
        "Slice", x, crops[:, 0], np.where(crops[:, 1], -crops[:, 1], _END), int64(range(1, count + 1))
    )


def _looked_up(call: TfliteCall, table: Value, indices: Value, axis: int) -> Value:
    if isinstance(table, Quantized) and table.quantization.axis is None:
        # Only the rows that are picked are dequantised.
        rows = call.b.name(call.b.op("Gather", call.b.name(table.stored), indices, axis=axis))
        return Quantized(rows, table.dtype, table.quantization)
    return call.b.op("Gather", table, indices, axis=axis)


def _gather(call: TfliteCall) -> Value:
    axis, batch = call.options["Axis"] % call.rank(0), call.options["BatchDims"]
    if batch == 0:
        return _looked_up(call, call[0], call.indices(1), axis)
    b, batch = call.b, batch % call.rank(1) if batch < 0 else batch
    indices = b.op("Unsqueeze", call.indices(1), int64([-1]))
    if axis == batch:
        return b.op("GatherND", call[0], indices, batch_dims=batch)
    # ONNX gathers along the first axis after the batch, so those between move behind it, and back.
    x = b.transpose(call[0], [*range(batch), axis, *range(batch, axis), *range(axis + 1, call.rank(0))])
    picked, between = call.rank(1), call.rank(1) + axis - batch
    order = [*range(batch), *range(picked, between), *range(batch, picked)]
    rest = range(between, between + call.rank(0) - axis - 1)
    return b.transpose(b.op("GatherND", x, indices, batch_dims=batch), [*order, *rest])


def _zeros(call: TfliteCall, shape: Value, like: int) -> Value:
    return call.b.op("Expand", call.number(0, like), shape)


def _scatter(call: TfliteCall) -> Value:
    return call.b.op("ScatterND", _zeros(call, call.indices(2), 1), call.indices(0), call[1], reduction="add")


def _one_hot(call: TfliteCall) -> Value:
    b, rank = call.b, call.rank(0) + 1
    axis = call.options["Axis"] % rank
    classes = b.along(b.positions(call.vector(1)), axis, rank)
    return b.op(
        "Where", b.op("Equal", b.op("Unsqueeze", call.indices(0), int64([axis])), classes), call[2], call[3]
    )


def _reverse_sequence(call: TfliteCall) -> Value:
    leading = [call.options["BatchDim"], call.options["SeqDim"]]
    order = leading + [axis for axis in range(call.rank(0)) if axis not in leading]
    x = call.b.op(
        "ReverseSequence", call.b.transpose(call[0], order), call.indices(1), batch_axis=0, time_axis=1
    )
    return call.b.transpose(x, np.argsort(order).tolist())


def _update_slice(call: TfliteCall) -> Value:
    """A start is clamped, so that the update fits. It is read on the device, so new values cost nothing."""
    b, result = call.b, call[1]
    is_inside: Value = np.array(True)
    if 0 in call.tensor(1).shape:
        return call[0]
    for axis, (size, extent) in enumerate(zip(call.sizes(0), call.sizes(1), strict=True)):
        if isinstance(size, int) and isinstance(extent, int) and size == extent:
            continue
        room = b.op("Sub", b.vector([size]), b.vector([extent]))
        start = b.op("Max", b.op("Min", b.op("Gather", call.indices(2), int64([axis])), room), int64(0))
        place = b.op("Sub", b.positions(size), start)
        source = b.op("Max", b.op("Min", place, b.op("Sub", b.vector([extent]), int64(1))), int64(0))
        result = b.op("Gather", result, source, axis=axis)
        is_inside = b.op("And", is_inside, b.along(b.op("Equal", source, place), axis, call.rank(0)))
    return b.op("Where", is_inside, result, call[0])


def _is_diagonal(b: Builder, rows: Value | int, columns: Value | int) -> Value:
    return b.op("Equal", b.along(b.positions(rows), 0, 2), b.positions(columns))


def _matrix_diagonal(call: TfliteCall) -> Value:
    b, size = call.b, call.sizes(0)[-1]
    zero = np.zeros((), call.tensor(0).dtype)  # as in LiteRT, it is a stored 0 whatever the zero point
    return b.op("Where", _is_diagonal(b, size, size), b.op("Unsqueeze", call[0], int64([-1])), zero)


def _set_diagonal(call: TfliteCall) -> Value:
    b, (*_, rows, columns) = call.b, call.sizes(0)
    last = b.op("Sub", b.vector(call.sizes(1)[-1:]), int64(1))
    for_each_row = b.op("Gather", call[1], b.along(b.op("Min", b.positions(rows), last), 0, 2), axis=-1)
    return b.op("Where", _is_diagonal(b, rows, columns), for_each_row, call[0])


def _broadcast_shapes(call: TfliteCall) -> Value:
    b, lengths = call.b, [call.tensor(index).shape[0] for index in (0, 1)]
    known = [length for length in lengths if length is not None]
    if len(known) < 2 or max(known) > MAX_RANK:
        call.refuse(f"shapes whose rank is open or above {MAX_RANK}")
    first, second = (b.vector([*[1] * (max(known) - known[index]), call.indices(index)]) for index in (0, 1))
    return b.cast(b.op("Where", b.op("Equal", first, int64(1)), second, first), call.result.dtype)


def _random(op: str, call: TfliteCall) -> Value:
    return call.b.op(op, call.b.op("Expand", np.zeros((), call.result.dtype), call.indices(0)))


def _multinomial(call: TfliteCall) -> Value:
    return call.b.cast(call.b.op("Multinomial", call[0], sample_size=call.ints(1)[0]), call.result.dtype)


MOVEMENT: dict[str, Translation] = {
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "BROADCAST_TO": lambda call: call.b.op("Expand", call[0], call.indices(1)),
    "CONCATENATION": lambda call: call.b.op("Concat", *call.values, axis=call.options["Axis"]),
    "DYNAMIC_UPDATE_SLICE": _update_slice,
    "EXPAND_DIMS": lambda call: call.b.op("Unsqueeze", call[0], call.vector(1)),
    "GATHER": _gather,
    "GATHER_ND": lambda call: call.b.op("GatherND", call[0], call.indices(1)),
    "MATRIX_DIAG": _matrix_diagonal,
    "MATRIX_SET_DIAG": _set_diagonal,
    "MIRROR_PAD": _mirror_pad,
    "PACK": _pack,
    "RESHAPE": _reshape,
    "REVERSE_SEQUENCE": _reverse_sequence,
    "REVERSE_V2": _reverse,
    "SLICE": _slice,
    "SPLIT": _split,
    "SPLIT_V": _split_by_sizes,
    "SQUEEZE": _squeeze,
    "STRIDED_SLICE": _strided_slice,
    "TILE": lambda call: call.b.op("Tile", call[0], call.indices(1)),
    "TRANSPOSE": lambda call: call.b.transpose(call[0], [axis % call.rank(0) for axis in call.ints(1)]),
    "UNPACK": _unpack,
}
"""These never look at a value, so they can move quantised integers or the parts of complex numbers."""

CREATION: dict[str, Translation] = {
    "BROADCAST_ARGS": _broadcast_shapes,
    "EMBEDDING_LOOKUP": lambda call: _looked_up(call, call[1], call.indices(0), 0),
    "FILL": lambda call: call.b.op("Expand", call[1], call.indices(0)),
    "MULTINOMIAL": _multinomial,
    "ONE_HOT": _one_hot,
    "RANDOM_STANDARD_NORMAL": partial(_random, "RandomNormalLike"),
    "RANDOM_UNIFORM": partial(_random, "RandomUniformLike"),
    "RANGE": lambda call: call.b.op("Range", *(call.b.reshape(value, []) for value in call.values)),
    "RANK": lambda call: np.array(call.rank(0), np.int32),
    "SCATTER_ND": _scatter,
    "SHAPE": lambda call: call.b.cast(call.b.op("Shape", call.stored(0)), call.result.dtype),
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "WHERE": lambda call: call.b.transpose(call.b.op("NonZero", call[0]), (1, 0)),
    "ZEROS_LIKE": lambda call: _zeros(call, call.b.op("Shape", call.stored(0)), 0),
}
