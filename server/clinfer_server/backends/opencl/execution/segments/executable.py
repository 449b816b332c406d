"""A part that runs in segments, as one executable."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from clinfer.errors import ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer_server.backends.cancellation import run_limit
from clinfer_server.backends.opencl.compiler.segmenting.split import SegmentGraph
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.execution.executable import OpenCLExecutable
from clinfer_server.backends.opencl.execution.plan_cache import MAX_PLANS
from clinfer_server.backends.opencl.execution.segments import rehearsal
from clinfer_server.backends.opencl.execution.segments.fixed_sizes import FixedSizes
from clinfer_server.backends.opencl.execution.segments.resident_pool import ResidentPool
from clinfer_server.backends.opencl.execution.segments.runner import DeviceRunner, Segment
from clinfer_server.backends.opencl.execution.segments.sequence import SegmentSequence
from clinfer_server.backends.protocol import Executable, HostTensor, PlanInfo, Progress, Result
from clinfer_server.graph import Graph


@dataclass(frozen=True)
class SegmentedPlan:
    """Each segment finds its own plan during the run. `info` is for typical counts."""

    info: PlanInfo
    segments: Segment
    pool: ResidentPool

    def can_share(self, input_index: int, output_index: int) -> bool:
        return False

    def run(
        self, inputs: Sequence[HostTensor], outputs: Sequence[HostTensor | None], *, timed: bool = False
    ) -> Result:
        runner = DeviceRunner(self.pool, timed=timed)
        results = self.segments.run(inputs, runner)
        largest, limit = max(each.array.nbytes for each in results), run_limit.get()
        if limit and largest > limit.tensor_bytes:
            raise ResourceExhaustedError(
                f"an output needs {largest} bytes, and a tensor may have {limit.tensor_bytes}"
            )
        return Result(runner.host(results), runner.spans)


class SegmentedExecutable:
    def __init__(
        self, context: DeviceContext, graph: Graph, prepare_segment: Callable[[Graph], OpenCLExecutable]
    ) -> None:
        def prepare(part: SegmentGraph) -> OpenCLExecutable:
            self.executables.append(prepare_segment(part))
            return self.executables[-1]

        self.graph = graph
        self.executables: list[OpenCLExecutable] = []
        self._segments = SegmentSequence(graph, prepare)
        self._pool, self._fixed_sizes = ResidentPool(context), FixedSizes()
        self.concurrency = min((each.concurrency for each in self.executables), default=1)
        self._plans: dict[Hashable, SegmentedPlan] = {}
        self._lock = threading.Lock()

    @property
    def device_bytes(self) -> int:
        return self._pool.device_bytes + sum(each.device_bytes for each in self.executables)

    def describe(self, inputs: Sequence[Array]) -> PlanInfo:
        run = rehearsal.typical_run(self._segments, inputs, lambda each, arrays: each.describe(arrays))
        return rehearsal.summary(run.infos, self._segments)

    def plan(
        self, inputs: Sequence[Array], *, specialise: bool = False, progress: Progress | None = None
    ) -> SegmentedPlan:
        shapes = tuple([array.shape for array in inputs])
        if not specialise and (known := self._plans.get(shapes)):
            return known

        general = partial(self._plan_segment, specialise=False, progress=progress)
        typical = rehearsal.typical_run(self._segments, inputs, partial(general, specialise=specialise))
        if specialise or not self._plans:
            rehearsal.other_runs(self._segments, inputs, general, typical)
        plan = SegmentedPlan(rehearsal.summary(typical.infos, self._segments), self._segments, self._pool)
        with self._lock:
            if len(self._plans) >= MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[shapes] = plan
        return plan

    def tile_for(self, inputs: Sequence[Array]) -> None:
        def tiled(executable: Executable, arrays: Sequence[Array]) -> PlanInfo:
            if not _has_counts(executable) and executable.plan(arrays).info.is_far_from_example:
                executable.tile_for(arrays)
            return executable.plan(arrays).info

        rehearsal.typical_run(self._segments, inputs, tiled)
        with self._lock:
            self._plans = {}

    def close(self) -> None:
        for each in self.executables:
            each.close()
        self._pool.shrink()

    def _plan_segment(
        self, executable: Executable, inputs: Sequence[Array], *, specialise: bool, progress: Progress | None
    ) -> PlanInfo:
        """A segment that takes counts keeps its general kernels, as they were tiled at load."""
        segment, has_counts = cast(OpenCLExecutable, executable), _has_counts(executable)
        self._fixed_sizes.declare(segment, inputs)
        plan = segment.plan(inputs, specialise=specialise and not has_counts, progress=progress)
        self._fixed_sizes.learn(segment, inputs, plan)
        return replace(plan.info, is_far_from_example=False) if has_counts else plan.info


def _has_counts(executable: Executable) -> bool:
    return bool(cast(SegmentGraph, cast(OpenCLExecutable, executable).graph).counted)
