"""Transfer functions of If, Loop and Scan. All requests must take one branch, and iterate equally often."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from clinfer_server.passes.batch_axis.facts import Fact
from clinfer_server.passes.batch_axis.sizes import ROWS, Size, UnprovedError, derived, fresh, has_rows
from clinfer_server.passes.batch_axis.transfer.context import TransferContext, transfer


@transfer("If")
def _branch(ctx: TransferContext) -> list[Fact]:
    if not ctx[0].is_shared:
        raise ctx.unproved(0)
    branches = {(1,): ["then_branch"], (0,): ["else_branch"]}
    names = next((n for key, n in branches.items() if key == ctx[0].values), ["then_branch", "else_branch"])
    results = [ctx.enter(ctx.attribute(name), []) for name in names]
    return [_join(a, b, fresh()) for a, b in zip(results[0], results[-1], strict=True)]


@transfer("Loop")
def _loop(ctx: TransferContext) -> list[Fact]:
    body = ctx.attribute("body")
    declared = (body.tensors[name].shape if name in body.tensors else () for name in body.inputs[:2])
    counters = [Fact((1,) * len(shape or ())) for shape in declared]

    def iterate(states: Sequence[Fact]) -> list[Fact]:
        condition, *results = ctx.enter(body, [*counters, *states])
        if not condition.is_shared:
            raise UnprovedError("ends on a condition that depends on the batch")
        return results

    states, items = _fixed_point(ctx, range(2, len(ctx.inputs)), iterate)
    iterations = fresh()
    return [*states, *(_stacked(item, 0, iterations) for item in items)]


@transfer("Scan")
def _scan(ctx: TransferContext) -> list[Fact]:
    if ctx.opset < 9:
        raise UnprovedError("has a form that no rule covers")
    first = len(ctx.inputs) - ctx.attribute("num_scan_inputs")
    slices = []
    for index, axis in zip(range(first, len(ctx.inputs)), _axes(ctx, "scan_input_axes"), strict=False):
        shape = list(ctx.take(index).shape)
        if has_rows(iterations := shape.pop(axis)):
            raise UnprovedError("steps through the rows of the batch")
        slices.append(Fact(tuple(shape), ctx[index].outer))
    body = ctx.attribute("body")
    states, items = _fixed_point(ctx, range(first), lambda states: ctx.enter(body, [*states, *slices]))
    return [*states, *map(_stacked, items, _axes(ctx, "scan_output_axes"), itertools.repeat(iterations))]


def _axes(ctx: TransferContext, attribute: str) -> "itertools.chain[int]":
    return itertools.chain(ctx.attribute(attribute, ()), itertools.repeat(0))


def _fixed_point(
    ctx: TransferContext, indices: Sequence[int], iterate: Callable[[Sequence[Fact]], list[Fact]]
) -> tuple[list[Fact], list[Fact]]:
    """The final loop-carried values and one iteration's scan outputs, by widening to an invariant."""
    ctx.accounted.update(indices)
    first = states = [ctx[index] for index in indices]
    keys = [fresh() for _ in states]
    while True:
        results = iterate(states)
        wider = list(map(_join, states, results, keys))
        if wider == states:
            # A size that changes has one value during an iteration, and another after the last.
            last = [_join(a, b, fresh()) for a, b in zip(first, states, strict=True)]
            return last, results[len(states) :]
        states = wider


def _join(a: Fact, b: Fact, key: Size) -> Fact:
    """The least upper bound. Sizes that differ get symbols made from `key`."""
    if a.per_request or b.per_request:
        raise UnprovedError("passes on a dynamic scale")
    if a == b:
        return a
    if a.holds_batch_size or b.holds_batch_size:
        raise UnprovedError("computes with the size of the batch")
    same_rank = a.sizes is not None and b.sizes is not None and a.rank == b.rank
    if a.is_shared and b.is_shared and not same_rank:
        return Fact(None, dtype=a.dtype)
    if not same_rank or a.axis != b.axis or len({a.outer, b.outer} - {None}) > 1:
        raise UnprovedError("has a result whose batch axis depends on the path taken")
    outer = b.outer if a.outer is None else a.outer
    shape = [
        size if size == other else derived(key, axis) * (ROWS * (outer or 1) if axis == a.axis else 1)
        for axis, (size, other) in enumerate(zip(a.shape, b.shape, strict=True))
    ]
    return Fact(tuple(shape), outer, dtype=a.dtype)


def _stacked(item: Fact, axis: int, iterations: Size) -> Fact:
    if item.axis is None and not item.is_shared:
        raise UnprovedError("collects the size of the batch, or a dynamic scale")
    shape = list(item.shape)
    shape.insert(range(item.rank + 1)[axis], iterations)
    return replace(item, sizes=tuple(shape), values=None)
