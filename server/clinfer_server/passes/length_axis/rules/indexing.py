"""Rules of slices and gathers. An index counts within the row's own length, and padding holds a valid one."""

import operator

import numpy as np

from clinfer_server.passes.batch_axis.sizes import Size, UnprovedError
from clinfer_server.passes.batch_axis.transfer.compute import microsoft
from clinfer_server.passes.length_axis.rules.context import RuleContext, rule
from clinfer_server.passes.length_axis.tensors import Axis

_LONG, _FEW = 2**30, 16


def _sliced(size: int, start: int, end: int, step: int) -> range:
    """Unlike Python, ONNX starts a backward slice from before the start at the first element."""
    return range(size)[max(start, -size) : end : step]


def _slice_size(size: int, start: int, end: int, step: int) -> int:
    return len(_sliced(size, start, end, step))


def _slice_start(size: int, start: int, end: int, step: int) -> int:
    return _sliced(size, start, end, step).start


@rule("Slice")
def _slice(ctx: RuleContext) -> None:
    x, starts, ends, formulas = ctx.take(0), ctx.values(1), ctx.values(2), ctx.formulas
    which = [range(x.rank)[axis] for axis in ctx.integers(3) or range(len(starts))]
    axes, shifted, is_view = list[Axis | None](x.axes), [], True
    for axis, start, end, step in zip(which, starts, ends, ctx.integers(4) or [1] * len(which), strict=True):
        if ctx.signature.operands[0][axis] in ctx.signature.outputs[0]:  # The whole axis is taken.
            continue
        if start == x.length(axis) * -1 and step > 0:
            start = 0
        bounds = x.length(axis), start, end, step
        if not any(map(formulas.varies, bounds)):
            axes[axis] = None
            continue
        axes[axis], is_view = Axis(_size_of_slice(ctx, *bounds)), False
        if step < 0 or formulas.varies(start) or (isinstance(start, int) and start < 0):
            shifted.append((axis, formulas.apply(_slice_start, *bounds), step))
        else:
            formulas.require(operator.ge, start, 0)
    [y] = ctx.define(axes)
    if is_view:
        y.source = x, {axis: axis for axis in y.padded}
    if shifted and len(which) > 1:
        raise UnprovedError("slices from the end of the length, and along another axis too")
    for axis, start, step in shifted:
        _pick(ctx, ctx.uncorrected(), axis, ctx.masker.per_row(start, y), step)


def _size_of_slice(ctx: RuleContext, size: Size, start: Size, end: Size, step: int) -> Size:
    formulas = ctx.formulas
    if (start, step) == (0, 1) and not formulas.varies(size):  # The start of a table, such as of positions.
        formulas.require(operator.le, end, size)
        return end
    count = formulas.apply(_slice_size, size, start, end, step)
    if isinstance(start, int) and isinstance(end, int):
        # From a few elements at either end, all rows but the shortest get equally many.
        most = _slice_size(_LONG, start, end, step)
        if 0 < most <= _FEW:
            formulas.require(operator.eq, count, most)
            return most
    return count


def _pick(ctx: RuleContext, like: str, axis: int, start: str, step: int) -> None:
    def places(positions: str) -> str:
        return ctx.emit("Add", start, ctx.emit("Mul", positions, np.int32(step)))

    ctx.replace_by_picking(ctx[0].name, like, axis, places)


def _from_start(index: int, size: int) -> int:
    return index + size if index < 0 else index


@rule("Gather")
def _gather(ctx: RuleContext) -> None:
    x, indices, axis = ctx[0], ctx[1], ctx.axis()
    if indices.values is not None and (axis in x.padded or indices.holds_length):
        _gather_known(ctx, axis)
    elif axis in x.padded:
        ctx.require_indices_below(x.length(axis))
        ctx.follow(reads=[ctx.signature.operands[0][axis]])
    elif indices.fact.size == 1:
        ctx.view()
    else:
        _mask_indices(ctx)
        ctx.follow()


def _gather_known(ctx: RuleContext, axis: int) -> None:
    """For indices that the host knows, such as that of the first or the last token."""
    x, indices, formulas = ctx.take(0), ctx.values(1), ctx.formulas
    size = x.length(axis)
    for index in indices:
        formulas.require(operator.lt, index, size)
        formulas.require(operator.ge, index, size * -1)
    ctx.define([*x.axes[:axis], *ctx[1].axes, *x.axes[axis + 1 :]])
    if all(isinstance(index, int) and index >= 0 for index in indices):
        return
    if len(indices) != 1:
        raise UnprovedError("picks several elements from the end of the length")
    shape = ctx.emit("Shape", ctx.emit("Gather", x.name, np.zeros(1, np.int64), axis=axis))
    own = ctx.masker.per_row(formulas.apply(_from_start, indices[0], size), x)
    picked = ctx.emit("GatherElements", x.name, ctx.emit("Expand", own, shape), axis=axis)
    ctx.replace("Gather", picked, np.zeros([1] * ctx[1].rank, np.int64), axis=axis)


def _mask_indices(ctx: RuleContext) -> None:
    """Indices that all rows share need no mask: they are those of the longest."""
    if ctx[1].fact.axis is not None and ctx[1].bound is None:
        ctx.mask(1, ctx[1].padded, 0)


@rule("GatherElements")
def _gather_elements(ctx: RuleContext) -> None:
    x, indices, axis = ctx[0], ctx[1], ctx.axis()
    for other in set(range(x.rank)) - {axis}:
        if (other in x.padded) != (other in indices.padded):
            raise ctx.unproved(0 if other in x.padded else 1)
    ctx.follow(reads=[ctx.signature.operands[0][axis]])
    _mask_indices(ctx)
    if axis in x.padded:
        given, size = (
            ctx.new_inputs.get(1, indices.name),
            ctx.masker.per_row(x.length(axis), indices, indices.dtype),
        )
        zero, outside = np.zeros((), indices.dtype), np.array(np.iinfo(np.int32).max, indices.dtype)
        own = ctx.emit("Where", ctx.emit("Less", given, zero), ctx.emit("Add", given, size), given)
        is_inside = ctx.emit("And", ctx.emit("Greater", own, zero - 1), ctx.emit("Less", own, size))
        ctx.new_inputs[1] = ctx.emit("Where", is_inside, own, outside)


@rule("GatherND", microsoft("GatherBlockQuantized"))
def _gather_tuples(ctx: RuleContext) -> None:
    _mask_indices(ctx)
    ctx.follow()
