"""Rules of operators that reshape, repeat, join or pad tensors."""

import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from clinfer_server.passes.batch_axis.sizes import Size, UnprovedError, has_rows, is_count, quotient
from clinfer_server.passes.length_axis.arithmetic import Rounded
from clinfer_server.passes.length_axis.formulas import Number
from clinfer_server.passes.length_axis.rules.context import RuleContext, rule
from clinfer_server.passes.length_axis.rules.elementwise import broadcast_with_numbers
from clinfer_server.passes.length_axis.tensors import Axis


@rule("Transpose Squeeze Unsqueeze Split")
def _view(ctx: RuleContext) -> None:
    ctx.view()


@rule("Flatten")
def _flatten(ctx: RuleContext) -> None:
    sizes, axis = [each.size for each in ctx.take(0).axes], ctx.attribute("axis", 1)
    _reshape_to(ctx, [math.prod(sizes[:axis]), math.prod(sizes[axis:])])


@rule("Reshape")
def _reshape(ctx: RuleContext) -> None:
    x, sizes, formulas = ctx.take(0), list(ctx.values(1)), ctx.formulas
    for axis, size in enumerate(sizes):
        if size == 0 and not ctx.attribute("allowzero"):
            sizes[axis] = x.axes[axis].size
        elif size != -1 and not is_count(ctx[1].fact.array[axis]):
            formulas.require(operator.gt, size, 0)  # 0 and -1 would mean something else.
    if -1 in sizes:
        others = [size for size in sizes if size != -1]
        rest = formulas.divided(math.prod(each.size for each in x.axes), math.prod(others))
        is_length = sum(map(formulas.varies, others)) < len(x.padded)
        sizes[sizes.index(-1)] = rest if is_length else formulas.made_uniform(rest)
    _reshape_to(ctx, sizes)


def _reshape_to(ctx: RuleContext, sizes: Sequence[Size]) -> None:
    """Padding stays in place if each length keeps the number of elements before it."""
    x, formulas = ctx[0], ctx.formulas
    old = [each.size for each in x.axes]
    padded = [axis for axis, size in enumerate(sizes) if formulas.varies(size)]
    if len(padded) != len(x.padded):
        raise UnprovedError("gives a shape in which the padding may not lie at the end of an axis")
    formulas.require(operator.eq, math.prod(old), math.prod(sizes))
    axes = list(map(Axis, sizes))
    for axis, was in zip(padded, x.padded, strict=True):
        before, now = math.prod(old[:was]) * x.axes[was].outer, math.prod(sizes[:axis])
        outer = quotient(before, now)
        if outer is None or formulas.varies(outer) or quotient(sizes[axis], outer) is None:
            outer = 1
            formulas.require(operator.eq, before, now)
        # Only the last length may be cut into larger or smaller steps, and not with the rows between them.
        if axis != padded[-1] or has_rows(math.prod(old[was:])):
            formulas.require(operator.eq, formulas.varying_part(old[was]), formulas.varying_part(sizes[axis]))
        axes[axis] = Axis(sizes[axis], outer)
    [y] = ctx.define(axes)
    y.source, y.bound = (x, dict(zip(padded, x.padded, strict=True))), x.bound


@rule("ConstantOfShape")
def _constant_of_shape(ctx: RuleContext) -> None:
    ctx.define(list(map(Axis, ctx.values(0))))


@rule("Expand")
def _expand(ctx: RuleContext) -> None:
    broadcast_with_numbers(ctx, [0], list(map(Axis, ctx.values(1)))).bound = ctx[0].bound


@rule("Tile")
def _tile(ctx: RuleContext) -> None:
    x, axes = ctx.take(0), []
    for index, ((size, outer), times) in enumerate(zip(x.axes, ctx.values(1), strict=True)):
        if times != 1 and (index == x.fact.axis or (ctx.formulas.varies(times) and index in x.padded)):
            raise UnprovedError("repeats the rows, or repeats the length by itself")
        axes.append(Axis(size * times, outer * times if index in x.padded else 1))
    ctx.define(axes)


@rule("Range")
def _range(ctx: RuleContext) -> None:
    (start,), (limit,), (step,) = map(ctx.values, range(3))
    if ctx.formulas.varies(start) or not isinstance(step, int):
        raise UnprovedError("counts from the length, or by it")
    is_plain = (start, step) == (0, 1) and ctx[1].dtype.kind == "i"
    [y] = ctx.define([Axis(limit if is_plain else ctx.formulas.apply(_count_steps, start, limit, step))])
    y.bound = limit if is_plain else None


def _count_steps(start: Number, limit: Number, step: int) -> int:
    if isinstance(start, Rounded) or isinstance(limit, Rounded):
        raise ArithmeticError("the count depends on how floats are rounded")
    return math.ceil((limit - start) / step)


@rule("Concat")
def _concat(ctx: RuleContext) -> None:
    """Along the length, each row's parts are moved together."""
    axis = ctx.axis()
    if not any(axis in ctx[index].padded for index in ctx.present):
        ctx.follow()
        return
    parts = list(map(ctx.take, ctx.present))
    others = [ctx.common([x.axes[at] for x in parts]) for at in range(ctx[0].rank) if at != axis]
    ends = list(itertools.accumulate((x.length(axis) for x in parts), ctx.formulas.plus))
    [y] = ctx.define([*others[:axis], Axis(ends[-1]), *others[axis:]])
    gaps = [(x, end) for x, end in zip(parts[:-1], ends, strict=False) if axis in x.padded]

    def places(positions: str) -> str:
        moved = positions
        for x, end in gaps:
            gap = ctx.emit("Sub", ctx.masker.padded_size(x.name, axis), ctx.masker.per_row(x.length(axis), y))
            is_before = ctx.emit("Less", positions, ctx.masker.per_row(end, y))
            moved = ctx.emit("Add", moved, ctx.emit("Where", is_before, np.int32(0), gap))
        return moved

    if gaps:
        joined = ctx.uncorrected()
        ctx.replace_by_picking(joined, joined, axis, places)


@rule("Pad")
def _pad(ctx: RuleContext) -> None:
    x, pads, formulas = ctx.take(0), ctx.values(1), ctx.formulas
    which = [range(x.rank)[axis] for axis in ctx.integers(3) or range(x.rank)]
    axes, ends = list(x.axes), {}
    for axis, before, after in zip(which, pads[: len(which)], pads[len(which) :], strict=True):
        if (before, after) == (0, 0):
            continue
        if formulas.varies(before):
            raise UnprovedError("pads the start of an axis by the length")
        end = formulas.plus(x.length(axis), before)
        axes[axis] = Axis(formulas.plus(end, after))
        if axis in x.padded or formulas.varies(after):
            _check_pads(ctx, x.length(axis), before, after)
        if axis in x.padded and after != 0:
            ends[axis] = end
    [y] = ctx.define(axes)
    if (mode := ctx.attribute("mode", "constant")) == "constant":
        if ends:
            ctx.mask(0, ends, _pad_value(ctx))
    elif mode not in ("reflect", "edge") or len(ends) > 1:
        raise ctx.unproved(0)
    elif ends:
        [(axis, end)] = ends.items()
        last, padded = ctx.masker.per_row(formulas.plus(end, -1), y), ctx.uncorrected()

        def places(positions: str) -> str:
            inside = last if mode == "edge" else ctx.emit("Sub", ctx.emit("Add", last, last), positions)
            return ctx.emit("Where", ctx.emit("Greater", positions, last), inside, positions)

        ctx.replace_by_picking(padded, padded, axis, places)


def _check_pads(ctx: RuleContext, size: Size, before: Size, after: Size) -> None:
    """Implementations differ on cutting and padding at once, and on reflecting more than there is."""
    for pad in (before, after):
        ctx.formulas.require(operator.ge, pad, 0)
        if ctx.attribute("mode") == "reflect":
            ctx.formulas.require(operator.lt, pad, size)


def _pad_value(ctx: RuleContext) -> Number:
    if (given := ctx.get(2)) is None:
        return 0
    if given.name not in ctx.graph.constants:
        raise UnprovedError("pads with a value that is not known at load")
    value: Number = ctx.graph.constants[given.name].item()
    return value
