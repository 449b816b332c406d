"""Dry runs with made-up counts, which describe a part and compile what any count will need."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.execution.segments.runner import DryRunner, Segment
from clinfer_server.backends.protocol import Executable, HostTensor, NodeRefusedError, PlanInfo

Planner = Callable[[Executable, Sequence[Array]], PlanInfo]

_TYPICAL_COUNT = 250
"""Kernels are tiled for this count, or for its bound if that is less."""
_MOST_MORE_TEMPLATES = 16
"""With k counts, there may be 2**k combinations that each need their own."""


def typical_run(segments: Segment, inputs: Sequence[Array], plan: Planner) -> DryRunner:
    """A graph may reject made-up counts and values after its first segment, and the run then ends there."""
    runner = DryRunner(plan, lambda *_: _TYPICAL_COUNT)
    try:
        segments.run(list(map(HostTensor, inputs)), runner)
    except (InvalidArgumentError, ResourceExhaustedError):
        if not runner.infos:
            raise
    return runner


def other_runs(segments: Segment, inputs: Sequence[Array], plan: Planner, typical: DryRunner) -> None:
    """Guards on a count hold over ranges of it, so first every count takes the same few values.

    Then each alone is 0, and 1. Where that calls for a new template, the others are varied from there too.
    """
    templates = {info.family for info in typical.infos}
    most = len(templates) + _MOST_MORE_TEMPLATES

    def needs_template(default: int, own: Mapping[int, int]) -> bool:
        runner = DryRunner(plan, lambda position: own.get(position, default))
        with suppress(InvalidArgumentError, ResourceExhaustedError, NodeRefusedError):
            segments.run(list(map(HostTensor, inputs)), runner)
        before = len(templates)
        templates.update(info.family for info in runner.infos)
        return len(templates) > before

    if not (bounds := typical.bounds):
        return
    powers = [1 << power for power in reversed(range(max(bounds).bit_length()))]
    for count in (sys.maxsize, _TYPICAL_COUNT + 1, *powers, 3):
        needs_template(count, {})
    choices: list[dict[int, int]] = [{}]
    for choice, position, count in ((c, p, n) for c in choices for p in range(len(bounds)) for n in (0, 1)):
        varied = {position: count} | choice
        if position not in choice and len(templates) < most and needs_template(_TYPICAL_COUNT, varied):
            choices.append(varied)
    needs_template(0, {})


def summary(infos: Sequence[PlanInfo], family: object) -> PlanInfo:
    """Only a run tells the outputs' shapes."""
    return PlanInfo(
        [workload for info in infos for workload in info.workloads],
        None,
        sum(info.weight_bytes for info in infos),
        sum(info.arena_bytes for info in infos),
        family,
        any(info.is_far_from_example for info in infos),
    )
