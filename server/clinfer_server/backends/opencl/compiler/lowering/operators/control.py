"""If and Scan, resolved at compile time: only the branch taken is compiled, and loops are unrolled."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import host, views
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.derived import depends_on_request
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.compiler.ir.tensor import Refusal, Tensor, copy, view
from clinfer_server.backends.opencl.compiler.ir.views import axis_of, describe
from clinfer_server.backends.opencl.compiler.lowering.operators.row_scan import RowScan
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, operator
from clinfer_server.backends.opencl.compiler.lowering.unrolling import at_step, stacked, step_numbers
from clinfer_server.graph import Graph


@operator("If")
def branch(
    condition: Tensor, *, then_branch: Graph, else_branch: Graph, context: NodeContext
) -> list[Tensor]:
    (taken,) = host.ints(condition)
    return context.run_subgraph(then_branch if taken else else_branch, [])


def evaluated_on_host(condition: Tensor) -> Tensor:
    """A branch's condition as a constant from the host, since a kernel could round to the opposite answer."""
    with contextlib.suppress(Refusal, ValueError):  # these are for the If to report
        if depends_on_request(host.scalar(condition)):
            return views.full(condition.shape, host.ints(condition)[0], condition.dtype)
    return condition


@operator("Scan")
def scan(
    *inputs: Tensor,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    context: NodeContext,
) -> list[Tensor]:
    if context.opset < 9:
        raise Refusal("Scan has a kernel from opset 9 on")
    states, sequences = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    axes = [axis_of(axis, x.rank) for x, axis in zip(sequences, _or_zeros(scan_input_axes), strict=False)]
    length, *others = (x.shape[axis] for x, axis in zip(sequences, axes, strict=True))
    if not all(ix.same(length, other) for other in others):
        raise ValueError(f"its sequences must have one length, not {describe([length, *others])}")

    def advance(old: Sequence[Tensor], step: Size) -> list[Tensor]:
        places = (length - 1 - step if back else step for back in _or_zeros(scan_input_directions))
        return context.run_subgraph(body, [*old, *map(at_step, sequences, places, axes)])

    steps_first = [
        views.transpose(x, (axis, *range(axis), *range(axis + 1, x.rank)))
        for x, axis in zip(sequences, axes, strict=True)
    ]
    directions = {
        *itertools.islice(_or_zeros(scan_input_directions), num_scan_inputs),
        *itertools.islice(_or_zeros(scan_output_directions), len(body.outputs) - len(states)),
    }
    if length == 0:  # one step on zeros gives the shapes, and none of it is computed
        stacks = [views.full((0, *y.shape), 0, y.dtype) for y in advance(states, 0)[len(states) :]]
    elif len(directions) == 1 and (rows := RowScan(body, states, steps_first, context)).is_better_looped():
        states, stacks = rows.results(backwards=bool(directions.pop()))
    else:
        states, stacks = _unrolled(advance, states, length, _or_zeros(scan_output_directions))
    outputs = []
    for stack, axis in zip(stacks, _or_zeros(scan_output_axes), strict=False):
        order = list(range(1, stack.rank))
        order.insert(axis_of(axis, stack.rank), 0)
        outputs.append(views.transpose(stack, order))
    return [*states, *outputs]


def _unrolled(
    advance: Callable[[Sequence[Tensor], Size], list[Tensor]],
    initial: list[Tensor],
    length: Size,
    directions: Iterator[int],
) -> tuple[list[Tensor], list[Tensor]]:
    """The last states, and each other result of the steps along a new first axis."""
    steps, states, rows = step_numbers(length), initial, []
    for step in steps:
        if isinstance(length, int):
            results = advance(states, step)
            new = results[: len(states)]
        else:
            # An extra step repeats the first, so it meets no index that is out of range, and is discarded.
            either = partial(_either, ex.within(step, length))
            results = advance(list(map(either, states, initial)), step - step * (step // length))
            new = list(map(either, results, states))
        rows.append(results[len(states) :])
        states = list(map(copy, new))
    stacks = []
    for items, back in zip(zip(*rows, strict=True), directions, strict=False):
        stack = stacked(items, steps[::-1] if back else steps)
        stacks.append(views.narrow(stack, 0, len(steps) - length if back else 0, length))
    return states, stacks


def _either(condition: Expr, a: Tensor, b: Tensor) -> Tensor:
    views.expect("each step's state", a, b.shape)
    return view(b.shape, lambda i: ex.where(condition, a[i], b[i]), a.dtype)


def _or_zeros(values: Sequence[int]) -> Iterator[int]:
    return itertools.chain(values, itertools.repeat(0))
