"""Translations of operators that group, look up or scatter rows by their ids."""

from functools import partial

import numpy as np
import tflite

from clinfer_server.formats.tflite.builder import Builder, Value, int64
from clinfer_server.formats.tflite.call import TfliteCall, Translation

_UNSORTED = {"MAX": "max", "MIN": "min", "PROD": "mul", "SUM": "add"}


def _segments(b: Builder, rows: Value, ids: Value, start: Value, shape: Value, reduction: str) -> Value:
    filled = b.op("Expand", start, shape)
    return b.op("ScatterND", filled, b.op("Unsqueeze", ids, int64([-1])), rows, reduction=reduction)


def _segment_sum(call: TfliteCall) -> Value:
    b, ids = call.b, call.indices(1)
    last = b.op("ReduceMax", b.op("Concat", ids, int64([-1]), axis=0))
    shape = b.vector([b.op("Add", last, int64(1)), *call.sizes(0)[1:]])
    return _segments(b, call[0], ids, call.number(0), shape, "add")


def _unsorted_segments(reduction: str, call: TfliteCall) -> Value:
    """A row with a negative id is dropped: it goes to a spare segment before the first."""
    b, dtype = call.b, call.number(0).dtype
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    start = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[reduction]
    ids = b.op("Max", b.op("Add", call.indices(1), int64(1)), int64(0))
    shape = b.vector([b.op("Add", call.vector(2), int64(1)), *call.sizes(0)[call.rank(1) :]])
    return b.slice(_segments(b, call[0], ids, np.array(start, dtype), shape, reduction), 0, 1)


def _unique(call: TfliteCall) -> list[Value]:
    values, _, places = call.b.multi_op("Unique", call[0], outputs=3, sorted=0)
    return [values, call.b.cast(places, call.operator.outputs[1].dtype)]


def _sparse_to_dense(call: TfliteCall) -> Value:
    b = call.b
    indices = call.indices(0) if call.rank(0) == 2 else b.reshape(call.indices(0), [-1, 1])
    values = b.op("Expand", call[2], b.op("Shape", indices, end=1))
    return b.op("ScatterND", b.op("Expand", b.reshape(call[3], []), call.indices(1)), indices, values)


def _bucketize(call: TfliteCall) -> Value:
    """How many boundaries are not above the value, which for NaN is all of them."""
    b, dtype = call.b, np.float64 if call.tensor(0).dtype == np.float64 else np.float32
    column = b.op("Unsqueeze", b.cast(call[0], dtype), int64([-1]))
    is_passed = b.op("Not", b.op("Less", column, call.options.array("Boundaries").astype(dtype)))
    return b.op("ReduceSum", b.cast(is_passed, np.int32), int64([-1]), keepdims=0)


def _hashtable_lookup(call: TfliteCall) -> list[Value]:
    b = call.b
    matches = b.cast(b.op("Equal", b.op("Unsqueeze", call[0], int64([1])), call[1]), np.int32)
    hits = b.op("ReduceMax", matches, int64([1]), keepdims=0)
    rows = b.op("Gather", call[2], b.op("ArgMax", matches, axis=1, keepdims=0))
    blank = np.array("", object) if call.tensor(2).dtype.hasobject else call.number(0, 2)
    return [b.op("Where", b.along(b.cast(hits, bool), 0, call.rank(2)), rows, blank), b.cast(hits, np.uint8)]


def _embedding_lookup_sparse(call: TfliteCall) -> Value:
    """The weighted rows of each bag, whose place is given by all of an id's indices but the last."""
    b, combiner = call.b, call.options["Combiner"]
    places, bags = b.slice(call.indices(1), 1, 0, -1), b.slice(call.indices(2), 0, 0, -1)
    weights = b.along(call[3], 0, call.rank(4))

    def summed(rows: Value, sizes: list[Value | int]) -> Value:
        zeros = b.op("Expand", call.number(0, 4), b.vector([bags, *sizes]))
        return b.op("ScatterND", zeros, places, rows, reduction="add")

    total = summed(b.op("Mul", b.op("Gather", call[4], call.indices(0)), weights), call.sizes(4)[1:])
    if combiner == tflite.CombinerType.SUM:
        return total
    ones: list[Value | int] = [1] * (call.rank(4) - 1)
    if combiner == tflite.CombinerType.MEAN:
        divisor = summed(weights, ones)
    else:
        divisor = b.op("Sqrt", summed(b.op("Mul", weights, weights), ones))
    return b.op("Where", b.op("Equal", divisor, call.number(0, 4)), total, b.op("Div", total, divisor))


SEGMENTS: dict[str, Translation] = {
    **{f"UNSORTED_SEGMENT_{name}": partial(_unsorted_segments, each) for name, each in _UNSORTED.items()},
    "BUCKETIZE": _bucketize,
    "EMBEDDING_LOOKUP_SPARSE": _embedding_lookup_sparse,
    "HASHTABLE_LOOKUP": _hashtable_lookup,
    "SEGMENT_SUM": _segment_sum,
    "UNIQUE": _unique,
    "SPARSE_TO_DENSE": _sparse_to_dense,
}
