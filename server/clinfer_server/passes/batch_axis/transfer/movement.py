"""Transfer functions of operators that move, pick or repeat elements."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from clinfer_server.graph import append_to_cache
from clinfer_server.passes.batch_axis.facts import Fact, RowNumbers
from clinfer_server.passes.batch_axis.sizes import (
    ROWS,
    Size,
    UnprovedError,
    as_count,
    at_most,
    derived,
    fresh,
    has_rows,
    is_count,
    plus,
    quotient,
)
from clinfer_server.passes.batch_axis.transfer.context import TransferContext, aligned, renamed, transfer

_PAST_THE_END = 10**9
"""Converters write this, or more, for a slice with no end."""

_PLAIN_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
)
"""With these coordinate transformations, Resize leaves an axis of scale 1 as it is."""


@transfer("Transpose")
def _transpose(ctx: TransferContext) -> list[Fact]:
    labels = aligned(ctx[0].rank)
    order = ctx.attribute("perm")
    return ctx.follow({0: labels}, [labels[axis] for axis in order] if order else labels[::-1])


@transfer("Squeeze")
def _squeeze(ctx: TransferContext) -> list[Fact]:
    if not (axes := ctx.integers(1, "axes")):
        raise UnprovedError("names no axes, so it would drop the batch axis of a single row")
    rank = ctx[0].rank
    return ctx.follow({0: aligned(rank)}, [each for each in renamed(rank, axes) if isinstance(each, int)])


@transfer("Unsqueeze")
def _unsqueeze(ctx: TransferContext) -> list[Fact]:
    axes, old = ctx.integers(1, "axes"), aligned(ctx[0].rank)
    labels = list(old)
    for axis in sorted(range(len(old) + len(axes))[axis] for axis in axes):
        labels.insert(axis, "one")
    return ctx.follow({0: old}, labels, sizes={"one": 1})


@transfer("Flatten")
def _flatten(ctx: TransferContext) -> list[Fact]:
    x, axis = ctx.take(0), ctx.attribute("axis", 1)
    return [_reshaped(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])]


@transfer("Reshape")
def _reshape(ctx: TransferContext) -> list[Fact]:
    x, shape = ctx.take(0), list(ctx.values(1, "shape") or ())
    for axis, size in enumerate(shape):
        if size == 0 and not ctx.attribute("allowzero"):
            shape[axis] = x.shape[axis]
        elif size != -1 and not is_count(size):  # at run time it may be 0 or -1
            if has_rows(size) or axis == x.axis:
                raise UnprovedError("takes a shape that is not known at load")
            shape[axis] = fresh()
    if -1 in shape:
        others = math.prod(size for size in shape if size != -1)
        rest = None if x.sizes is None else quotient(x.size, others)
        shape[shape.index(-1)] = fresh() if rest is None else rest
    return [_reshaped(x, shape)]


def _reshaped(x: Fact, shape: Sequence[Size]) -> Fact:
    """Rows stay apart if the number of elements before the batch axis, or after it, is unchanged."""
    y = Fact(tuple(shape))
    if x.axis is None and y.axis is None:
        return y
    if x.axis is not None and y.axis is not None:
        old, new = quotient(x.shape[x.axis], ROWS), quotient(y.shape[y.axis], ROWS)
        assert old is not None
        assert new is not None
        before = math.prod(x.shape[: x.axis]) * (x.outer or 1)
        if (outer := quotient(before, math.prod(y.shape[: y.axis]))) and quotient(new, outer):
            return replace(y, outer=outer)
        after = math.prod(x.shape[x.axis + 1 :]) * (quotient(old, x.outer or 1) or 0)
        inner = quotient(after, math.prod(y.shape[y.axis + 1 :]))
        if inner and (outer := quotient(new, inner)):
            return replace(y, outer=outer)
    raise UnprovedError("gives a shape in which the rows may not lie apart")


def _filled(sizes: Sequence[Size] | None) -> Fact:
    return Fact(tuple(map(as_count, sizes or ())), outer=None)


@transfer("ConstantOfShape")
def _constant_of_shape(ctx: TransferContext) -> list[Fact]:
    return [_filled(ctx.values(0))]


@transfer("Expand")
def _expand(ctx: TransferContext) -> list[Fact]:
    facts = ctx.take(0), _filled(ctx.values(1))
    rank = max(fact.rank for fact in facts)
    return ctx.combine([(fact, aligned(fact.rank)) for fact in facts], aligned(rank), broadcasts=True)


@transfer("Tile")
def _tile(ctx: TransferContext) -> list[Fact]:
    x, repeats = ctx.take(0), _filled(ctx.values(1))
    y = Fact(tuple(size * times for size, times in zip(x.shape, repeats.shape, strict=True)))
    if x.axis is None:
        return [y]
    return [replace(y, outer=x.outer and x.outer * repeats.shape[x.axis])]


@transfer("Range")
def _range(ctx: TransferContext) -> list[Fact]:
    start, limit, stride = (ctx[index].array.item() for index in range(3) if ctx.values(index))
    if (start, limit, stride) == (0, ROWS, 1) and ctx[0].dtype == np.int64:
        return [Fact((ROWS,), row_numbers=RowNumbers(1))]
    if any(map(has_rows, (start, limit, stride))):
        raise UnprovedError("numbers the rows of the batch")
    is_plain = (start, stride) == (0, 1) and is_count(limit)
    return [Fact((limit if is_plain else derived("range", start, limit, stride),))]


@transfer("Concat")
def _concat(ctx: TransferContext) -> list[Fact]:
    axis, rank = ctx.axis(), ctx[0].rank
    operands = {index: renamed(rank, [axis], "part") for index in ctx.present}
    lengths = [ctx[index].shape[axis] for index in ctx.present]
    total = 0 if any(map(has_rows, lengths)) else reduce(plus, lengths)
    labels = renamed(rank, [axis])
    return ctx.follow(operands, labels, sizes={labels[axis]: total})


@transfer("Split")
def _split(ctx: TransferContext) -> list[Fact]:
    axis, rank = ctx.axis(), ctx[0].rank
    outputs = [renamed(rank, [axis], output) for output in range(len(ctx.node.outputs))]
    return ctx.follow({0: aligned(rank)}, *outputs)


def _changing(ctx: TransferContext, sizes: dict[int, Size | None]) -> list[Fact]:
    """The first input with some axes changed. ONNX's inference gives the sizes that are None."""
    if any(size and has_rows(size) for size in sizes.values()):
        raise UnprovedError("computes with the size of the batch")
    labels = renamed(ctx[0].rank, list(sizes))
    known: dict[Hashable, Size] = {labels[axis]: size for axis, size in sizes.items() if size is not None}
    return ctx.follow({0: aligned(ctx[0].rank)}, labels, sizes=known)


@transfer("Slice")
def _slice(ctx: TransferContext) -> list[Fact]:
    starts, ends = ctx.values(1, "starts") or (), ctx.values(2, "ends") or ()
    axes = ctx.integers(3, "axes") or range(len(starts))
    sizes: dict[int, Size | None] = {}
    for axis, start, end, stride in zip(axes, starts, ends, ctx.values(4) or [1] * len(axes), strict=True):
        size, is_head = ctx[0].shape[axis], (start, stride) == (0, 1)
        is_endless = isinstance(end, int) and end >= _PAST_THE_END and not isinstance(size, int)
        if is_head and (is_endless or end == size):
            continue
        if has_rows(size):
            raise UnprovedError("picks rows of the batch")
        if is_head and is_count(end):
            sizes[axis] = at_most(size, end)
        elif isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and stride == 1:
            sizes[axis] = len(range(size)[start:end])
        elif all(isinstance(each, int) for each in (size, start, end, stride)):
            sizes[axis] = None
        else:
            sizes[axis] = derived("slice", size, start, end, stride)
    return _changing(ctx, sizes)


@transfer("Pad")
def _pad(ctx: TransferContext) -> list[Fact]:
    x, pads = ctx[0], ctx.values(1, "pads") or ()
    axes = ctx.integers(3, "axes") or range(x.rank)
    sizes: dict[int, Size | None] = {}
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if any(map(has_rows, (before, after))) or (has_rows(x.shape[axis]) and (before, after) != (0, 0)):
            raise UnprovedError("pads along the batch axis, or by its size")
        if (before, after) != (0, 0):
            sizes[axis] = as_count(plus(x.shape[axis], plus(before, after)))
    return _changing(ctx, sizes)


@transfer("Resize Upsample")
def _resize(ctx: TransferContext) -> list[Fact]:
    x = ctx[0]
    axes = ctx.attribute("axes") or range(x.rank)
    # Some implementations interpolate along every axis of a small tensor, where NaN times 0 is NaN.
    is_apart = ctx.attribute("mode", "nearest") == "nearest" or (x.rank >= 4 and not x.axis)
    is_plain = ctx.attribute("coordinate_transformation_mode", "half_pixel") in _PLAIN_COORDINATES
    if not is_apart or not is_plain or ctx.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnprovedError("may read from neighbouring rows")
    if wanted := ctx.values(3):
        pairs = zip(axes, map(as_count, wanted), strict=True)
        return _changing(ctx, {axis: size for axis, size in pairs if size != x.shape[axis]})
    scales = ctx.values(2 if ctx.opset >= 11 else 1, "scales") or ()
    if any(map(has_rows, scales)):
        raise UnprovedError("computes with the size of the batch")
    scaled = ((axis, scale) for axis, scale in zip(axes, scales, strict=True) if scale != 1)
    return _changing(ctx, dict.fromkeys(axis for axis, _ in scaled))


@transfer("Gather")
def _gather(ctx: TransferContext) -> list[Fact]:
    data, axis = aligned(ctx[0].rank), ctx.axis()
    indices = renamed(ctx[1].rank, range(ctx[1].rank))
    return ctx.follow({0: data, 1: indices}, [*data[:axis], *indices, *data[axis + 1 :]])


@transfer("GatherElements")
def _gather_elements(ctx: TransferContext) -> list[Fact]:
    indices = renamed(ctx[0].rank, [ctx.axis()])
    return ctx.follow({1: indices, 0: aligned(ctx[0].rank)}, indices)


@transfer("ScatterElements Scatter")
def _scatter_elements(ctx: TransferContext) -> list[Fact]:
    data, indices = aligned(ctx[0].rank), renamed(ctx[0].rank, [ctx.axis()])
    if ctx[0].axis == ctx.axis():
        raise UnprovedError("picks rows of the batch")
    return ctx.follow({0: data, 1: indices, 2: indices}, data)


def _index_tuples(
    ctx: TransferContext, shared: int = 0
) -> tuple[list[Hashable], list[Hashable], list[Hashable]]:
    """The labels of the data, the indices and the picked elements. The first `shared` axes are in all."""
    data, (*leading, depth) = aligned(ctx[0].rank), ctx[1].shape
    if not isinstance(depth, int):
        raise UnprovedError("has indices whose length is unknown")
    if ctx[0].axis in range(shared, shared + depth):
        raise UnprovedError("picks rows of the batch")
    own = [*data[:shared], *(("leading", axis) for axis in range(shared, len(leading)))]
    return data, [*own, "depth"], [*own, *data[shared + depth :]]


@transfer("GatherND")
def _gather_tuples(ctx: TransferContext) -> list[Fact]:
    data, indices, picked = _index_tuples(ctx, ctx.attribute("batch_dims", 0))
    return ctx.follow({1: indices, 0: data}, picked)


@transfer("ScatterND")
def _scatter_tuples(ctx: TransferContext) -> list[Fact]:
    data, indices, picked = _index_tuples(ctx)
    return ctx.follow({0: data, 1: indices, 2: picked}, data)


@transfer("OneHot")
def _one_hot(ctx: TransferContext) -> list[Fact]:
    old, axis = aligned(ctx[0].rank), ctx.axis(-1, ctx[0].rank + 1)
    return ctx.follow({0: old}, [*old[:axis], "depth", *old[axis:]])


@transfer("Compress")
def _compress(ctx: TransferContext) -> list[Fact]:
    if ctx.attribute("axis") is None:
        raise UnprovedError("picks from all the rows at once")
    return _changing(ctx, {ctx.axis(): None})


@transfer("ReverseSequence")
def _reverse_sequences(ctx: TransferContext) -> list[Fact]:
    labels = aligned(ctx[0].rank)
    if ctx[0].axis == ctx.attribute("time_axis", 0):
        raise UnprovedError("works across the rows of the batch")
    return ctx.follow({0: labels, 1: [labels[ctx.attribute("batch_axis", 1)]]}, labels)


@transfer(append_to_cache.FULL_NAME)
def _append_to_cache(ctx: TransferContext) -> list[Fact]:
    """All rows share the pool, in which the runtime gives each a run of entries of its own."""
    new = aligned(ctx[append_to_cache.NEW].rank)
    whole = renamed(len(new), [ctx.attribute("axis")])
    starts = [new[0], whole[ctx.attribute("axis")]]
    return ctx.follow({append_to_cache.NEW: new, append_to_cache.STARTS: starts}, whole)
