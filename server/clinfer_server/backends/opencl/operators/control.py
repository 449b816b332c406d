"""Control flow, which is settled when the plan is made: only the branch taken is compiled."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from clinfer_server.backends.opencl.ir import host, views
from clinfer_server.backends.opencl.ir.derived import depends_on_request
from clinfer_server.backends.opencl.ir.tensor import Refusal, Tensor, copy
from clinfer_server.backends.opencl.ir.views import axis_of
from clinfer_server.backends.opencl.operators.steps import at_step, stacked, step_numbers
from clinfer_server.backends.opencl.operators.table import Call, operator
from clinfer_server.graph import Graph


@operator("If")
def branch(condition: Tensor, *, then_branch: Graph, else_branch: Graph, call: Call) -> list[Tensor]:
    (taken,) = host.ints(condition)
    return call.run_subgraph(then_branch if taken else else_branch, [])


def settled(condition: Tensor) -> Tensor:
    """A branch's condition as the host finds it. A kernel could round otherwise, and come to the opposite."""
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
    call: Call,
) -> list[Tensor]:
    if call.opset < 9:
        raise Refusal("Scan has a kernel from opset 9 on")
    states, sequences = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    axes = [axis_of(axis, x.rank) for x, axis in zip(sequences, _or_zeros(scan_input_axes), strict=False)]
    lengths = sorted({int(x.shape[axis]) for x, axis in zip(sequences, axes, strict=True)})
    if len(lengths) > 1:
        raise ValueError(f"its sequences must have one length, not {lengths}")
    steps = step_numbers(lengths[0])
    rows = []
    for both_ways in zip(steps, reversed(steps), strict=True):
        slices = map(at_step, sequences, (both_ways[way] for way in _or_zeros(scan_input_directions)), axes)
        results = call.run_subgraph(body, [*states, *slices])
        rows.append(results[len(states) :])
        states = [copy(state) for state in results[: len(states)]]
    outputs = []
    layouts = zip(_or_zeros(scan_output_axes), _or_zeros(scan_output_directions), strict=False)
    for items, (axis, backwards) in zip(zip(*rows, strict=True), layouts, strict=False):
        order = list(range(1, items[0].rank + 1))
        order.insert(axis_of(axis, len(order) + 1), 0)
        outputs.append(views.transpose(stacked(items, steps[::-1] if backwards else steps), order))
    return [*states, *outputs]


def _or_zeros(values: Sequence[int]) -> Iterator[int]:
    return itertools.chain(values, itertools.repeat(0))
