"""Rules for If, Loop and Scan. Every request must take the same branch, and as many turns."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from clinfer_server.passes.batch_axis.facts import Fact
from clinfer_server.passes.batch_axis.sizes import ROWS, Size, UnprovedError, derived, fresh, has_rows
from clinfer_server.passes.batch_axis.step import Step, rule


@rule("If")
def _branch(step: Step) -> list[Fact]:
    if not step[0].is_shared:
        raise step.fault(0)
    branches = {(1,): ["then_branch"], (0,): ["else_branch"]}
    names = next((n for key, n in branches.items() if key == step[0].values), ["then_branch", "else_branch"])
    results = [step.enter(step.attribute(name), []) for name in names]
    return [_either(a, b, fresh()) for a, b in zip(results[0], results[-1], strict=True)]


@rule("Loop")
def _loop(step: Step) -> list[Fact]:
    body = step.attribute("body")
    declared = (body.tensors[name].shape if name in body.tensors else () for name in body.inputs[:2])
    counters = [Fact((1,) * len(shape or ())) for shape in declared]

    def turn(states: Sequence[Fact]) -> list[Fact]:
        condition, *results = step.enter(body, [*counters, *states])
        if not condition.is_shared:
            raise UnprovedError("ends on a condition that depends on the batch")
        return results

    states, items = _settle(step, range(2, len(step.inputs)), turn)
    turns = fresh()
    return [*states, *(_stacked(item, 0, turns) for item in items)]


@rule("Scan")
def _scan(step: Step) -> list[Fact]:
    if step.opset < 9:
        raise UnprovedError("has a form that no rule covers")
    first = len(step.inputs) - step.attribute("num_scan_inputs")
    slices = []
    for index, axis in zip(range(first, len(step.inputs)), _axes(step, "scan_input_axes"), strict=False):
        shape = list(step.take(index).shape)
        if has_rows(turns := shape.pop(axis)):
            raise UnprovedError("steps through the rows of the batch")
        slices.append(Fact(tuple(shape), step[index].outer))
    body = step.attribute("body")
    states, items = _settle(step, range(first), lambda states: step.enter(body, [*states, *slices]))
    return [*states, *map(_stacked, items, _axes(step, "scan_output_axes"), itertools.repeat(turns))]


def _axes(step: Step, attribute: str) -> "itertools.chain[int]":
    return itertools.chain(step.attribute(attribute, ()), itertools.repeat(0))


def _settle(
    step: Step, indices: Sequence[int], turn: Callable[[Sequence[Fact]], list[Fact]]
) -> tuple[list[Fact], list[Fact]]:
    """The last states and one turn's items, from facts about the states that hold at every turn."""
    step.accounted.update(indices)
    first = states = [step[index] for index in indices]
    keys = [fresh() for _ in states]
    while True:
        results = turn(states)
        wider = list(map(_either, states, results, keys))
        if wider == states:
            # A size that changes has one value in a turn, and another after the last.
            return [_either(a, b, fresh()) for a, b in zip(first, states, strict=True)], results[
                len(states) :
            ]
        states = wider


def _either(a: Fact, b: Fact, key: Size) -> Fact:
    """What holds for both. Sizes that differ get symbols made from `key`."""
    if a.per_request or b.per_request:
        raise UnprovedError("passes on a dynamic scale")
    if a == b:
        return a
    if a.measures_batch or b.measures_batch:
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


def _stacked(item: Fact, axis: int, turns: Size) -> Fact:
    if item.axis is None and not item.is_shared:
        raise UnprovedError("collects the size of the batch, or a dynamic scale")
    shape = list(item.shape)
    shape.insert(range(item.rank + 1)[axis], turns)
    return replace(item, sizes=tuple(shape), values=None)
