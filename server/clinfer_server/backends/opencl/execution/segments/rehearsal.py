"""Dry runs with made-up counts, which describe a part and compile what any count will need."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.execution.segments.runner import DryRunner, Segment
from clinfer_server.backends.protocol import Executable, HostTensor, NodeRefusedError, PlanInfo

Planner = Callable[[Executable, Sequence[Array]], PlanInfo]

_TYPICAL_COUNT = 250
"""Kernels are tiled for this count, or for its bound if that is less."""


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
    """Guards on a count hold over ranges of it, and on few of its values otherwise."""
    for choose in _choices(typical.bounds):
        with suppress(InvalidArgumentError, ResourceExhaustedError, NodeRefusedError):
            segments.run(list(map(HostTensor, inputs)), DryRunner(plan, choose))


def _choices(bounds: Sequence[int]) -> Iterator[Callable[[int, int], int]]:
    """Every count at its bound, at each power of two, at odd numbers and at 0; then each alone at 0 and 1."""

    def every(count: int) -> Callable[[int, int], int]:
        return lambda *_: count

    def alone(position: int, count: int) -> Callable[[int, int], int]:
        return lambda own, _: count if own == position else _TYPICAL_COUNT

    if bounds:
        yield lambda _, bound: bound
        powers = (1 << power for power in reversed(range(max(bounds).bit_length())))
        yield from map(every, (_TYPICAL_COUNT + 1, *powers, 3, 0))
    if len(bounds) > 1:
        yield from (alone(position, count) for position in range(len(bounds)) for count in (0, 1))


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
