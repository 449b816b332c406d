"""Symbolic evaluation of small tensors that hold shapes, and so may hold the size of the batch."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from onnx import TensorProto

from clinfer.tensor_info import Array
from clinfer_server.passes.batch_axis.facts import EXACT_IN_FLOAT, MOST_VALUES, Fact, of_values
from clinfer_server.passes.batch_axis.sizes import (
    ROWS,
    Size,
    UnprovedError,
    derived,
    is_count,
    plus,
    quotient,
)
from clinfer_server.passes.batch_axis.transfer.context import TransferContext, transfer

_INTEGERS = (np.dtype(np.int32), np.dtype(np.int64))


@transfer("Shape", "Size")
def _shape(ctx: TransferContext) -> list[Fact]:
    if (x := ctx[0]).per_request:
        raise ctx.unproved(0)
    ctx.accounted.add(0)
    if ctx.node.op == "Size":
        return [of_values(x.size)]
    return [of_values(x.shape[ctx.attribute("start") : ctx.attribute("end")])]


def evaluate(ctx: TransferContext) -> list[Fact] | None:
    """The outputs with their values, if the node is arithmetic on values that are all tracked."""
    op, facts = ctx.node.op, [ctx[index] for index in ctx.present]
    if ctx.node.domain or not facts or any(fact.values is None or fact.dtype is None for fact in facts):
        return None
    if op in _MOVES:
        result = _MOVES[op](ctx, facts[0].array)
    elif op == "Cast" or op in _ON_INTEGERS:
        _check_small(np.broadcast_shapes(*(fact.array.shape for fact in facts)))
        result = np.frompyfunc(_element(ctx), len(facts), 1)(*(fact.array for fact in facts))
    else:
        return None
    return [of_values(each) for each in (result if isinstance(result, list) else [result])]


def _element(ctx: TransferContext) -> Callable[..., Size]:
    op, dtype, to = ctx.node.op, ctx[ctx.present[-1]].dtype, ctx.attribute("to")

    def element(*values: Size) -> Size:
        if op == "Cast":
            result = values[0] if _survives_cast(values[0], dtype in _INTEGERS, to) else None
        elif dtype in _INTEGERS:
            result = _ON_INTEGERS[op](*values)
        else:
            result = _ON_FLOATS[op](*values) if op in _ON_FLOATS else None
        if result is None or (isinstance(result, int) and dtype in _INTEGERS and not _fits(result, dtype)):
            return derived(op, str(dtype), to, *values, is_count=False)
        return result

    return element


def _fits(value: int, dtype: np.dtype[np.integer] | None) -> bool:
    return dtype is not None and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def _survives_cast(value: Size, from_integer: bool, to: int) -> bool:
    if to not in (TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT, TensorProto.DOUBLE):
        return value in (0, 1)
    if isinstance(value, int):
        return abs(value) < EXACT_IN_FLOAT or (from_integer and to == TensorProto.INT64)
    return value == ROWS or (is_count(value) and to in (TensorProto.INT32, TensorProto.INT64))


def _divide(a: Size, b: Size) -> Size | None:
    if not (is_count(a) and is_count(b)):
        return a if b == 1 else None
    if isinstance(a, int) and isinstance(b, int) and b:
        return a // b
    return quotient(a, b) or derived("quotient", a, b)


def _equal(a: Size, b: Size) -> Size | None:
    if a == b or (isinstance(a, int) and isinstance(b, int)):
        return int(a == b)
    pairs = ((a, b), (b, a))
    never = (is_count(x) and isinstance(y, int) and (y < 0 or (x, y) == (ROWS, 0)) for x, y in pairs)
    return 0 if any(never) else None


def _less(a: Size, b: Size) -> Size | None:
    if isinstance(a, int) and isinstance(b, int):
        return int(a < b)
    return 0 if is_count(a) and isinstance(b, int) and b <= 0 else None


def _where(condition: Size, a: Size, b: Size) -> Size | None:
    return a if condition == 1 or a == b else b if condition == 0 else None


def _whole(a: Size) -> Size | None:
    return a if is_count(a) else None


def _remainder(a: Size, b: Size) -> Size | None:
    if not (is_count(a) and is_count(b)):
        return None
    if isinstance(a, int) and isinstance(b, int) and b:
        return a % b
    return 0 if quotient(a, b) else derived("remainder", a, b)


def _extreme(pick: Callable[[list[int]], int], *values: Size) -> Size | None:
    numbers = [value for value in values if isinstance(value, int)]
    if len(numbers) == len(values):
        return pick(numbers)
    others = {value for value in values if not (pick is max and value == 1 and ROWS in values)}
    return others.pop() if len(others) == 1 else None


_ON_INTEGERS: dict[str, Callable[..., Size | None]] = {
    "Add": plus,
    "Sub": lambda a, b: plus(a, b * -1),
    "Neg": lambda a: a * -1,
    "Mul": lambda a, b: a * b,
    "Div": _divide,
    "Equal": _equal,
    "Less": _less,
    "Where": _where,
    "Greater": lambda a, b: _less(b, a),
    "Mod": _remainder,
    "Max": partial(_extreme, max),
    "Min": partial(_extreme, min),
    **dict.fromkeys(("Abs", "Floor", "Ceil"), _whole),
}
"""Each gives None where it cannot tell."""

_ON_FLOATS: dict[str, Callable[..., Size | None]] = {
    "Mul": lambda a, b: a if b == 1 else b if a == 1 else None,
    "Div": lambda a, b: a if b == 1 else 1 if a == b == ROWS else None,
    "Where": _where,
    **dict.fromkeys(("Abs", "Floor", "Ceil"), _whole),
}
"""Only exact cases. They are used for narrow integers too."""


def _check_small(shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(shape) > MOST_VALUES:
        raise UnprovedError("computes with the size of the batch")
    return shape


def _slice(ctx: TransferContext, x: Array) -> Array:
    starts, ends = ctx.integers(1, "starts"), ctx.integers(2, "ends")
    axes, steps = ctx.integers(3, "axes") or range(len(starts)), ctx.integers(4, "steps")
    key = [slice(None)] * x.ndim
    for axis, start, end, stride in zip(axes, starts, ends, steps or [1] * len(starts), strict=True):
        key[axis] = slice(max(start, -x.shape[axis]), end, stride)
    return x[tuple(key)]


def _split(ctx: TransferContext, x: Array) -> list[Array]:
    lengths = ctx.integers(1, "split")
    return np.split(x, np.cumsum(lengths[:-1], dtype=int) if lengths else len(ctx.node.outputs), ctx.axis())


def _fill(ctx: TransferContext, _: Array) -> Array:
    value = np.asarray(ctx.attribute("value", 0.0))
    if value.dtype not in _INTEGERS:
        raise UnprovedError("fills a tensor with floats")
    return np.full(_check_small(tuple(ctx.integers(0, "sizes"))), value.item(), object)


def _expand(ctx: TransferContext, x: Array) -> Array:
    return np.broadcast_to(x, _check_small(np.broadcast_shapes(x.shape, tuple(ctx.integers(1, "sizes")))))


def _range(ctx: TransferContext, _: Array) -> Array:
    numbers = range(*(ctx.integers(index, "bounds")[0] for index in range(3)))
    _check_small((len(numbers),))
    return np.array(numbers, object)


def _reduce_product(ctx: TransferContext, x: Array) -> Array:
    if x.ndim != 1 or ctx[0].dtype not in _INTEGERS or ctx.attribute("noop_with_empty_axes"):
        raise UnprovedError("computes with the size of the batch")
    total = np.array(reduce(lambda a, b: a * b, x, 1), object)
    return total[None] if ctx.attribute("keepdims", 1) else total


_MOVES: dict[str, Callable[[TransferContext, Array], Array | list[Array]]] = {
    "Identity": lambda ctx, x: x,
    "Gather": lambda ctx, x: x.take(np.reshape(ctx.integers(1, "indices"), ctx[1].array.shape), ctx.axis()),
    "Concat": lambda ctx, x: np.concatenate([ctx[index].array for index in ctx.present], ctx.axis()),
    "Reshape": lambda ctx, x: x.reshape(ctx.integers(1, "sizes")),
    "Squeeze": lambda ctx, x: x.squeeze(tuple(ctx.integers(1, "axes")) or None),
    "Unsqueeze": lambda ctx, x: np.expand_dims(x, ctx.integers(1, "axes")),
    "Transpose": lambda ctx, x: x.transpose(ctx.attribute("perm")),
    "Slice": _slice,
    "Split": _split,
    "Expand": _expand,
    "ConstantOfShape": _fill,
    "Range": _range,
    "ReduceProd": _reduce_product,
}
