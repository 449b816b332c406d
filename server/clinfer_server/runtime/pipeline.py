"""A network as stages that run one after another."""

import math
from collections.abc import Mapping
from time import perf_counter_ns
from typing import cast

from clinfer.descriptions import Workload
from clinfer.tensor_info import Array
from clinfer_server.backends.cancellation import RunLimit, run_limit
from clinfer_server.backends.names import COPY
from clinfer_server.backends.protocol import NodeRefusedError
from clinfer_server.graph.structure import all_nodes
from clinfer_server.runtime.fallback import RequestFallback, Visit
from clinfer_server.runtime.memory.device_tensors import DeviceTensor
from clinfer_server.runtime.memory.views import BoundaryBuffers, TensorView
from clinfer_server.runtime.placement import PipelineSpec as PipelineSpec
from clinfer_server.runtime.placement import Placement
from clinfer_server.runtime.profiling.profiler import Trace
from clinfer_server.runtime.request import Request, Value, array_of
from clinfer_server.runtime.stage import Stage
from clinfer_server.runtime.weighing import weighed


class Pipeline:
    def __init__(self, spec: PipelineSpec) -> None:
        self.spec = spec = weighed(spec)
        self.placement = Placement(spec, spec.graph, {})
        self.stages = self.placement.stages
        self._fallback = RequestFallback()
        self._passed_through = [name for name in spec.graph.outputs if name not in self.placement.made_on]
        self.has_loop = any(node.op == "Loop" for node in all_nodes(spec.graph))
        self._loop_seconds = spec.loop_seconds if self.has_loop else math.inf
        self._spare: list[BoundaryBuffers] = []
        self.concurrency = min((stage.executable.concurrency for stage in self.stages), default=1)

    @property
    def all_stages(self) -> list[Stage]:
        return [*self.stages, *self._fallback.stages]

    def run(self, request: Request, trace: Trace | None) -> dict[str, Array]:
        run_limit.set(
            RunLimit(self._loop_seconds, request.cancelled, request.deadline, self.spec.max_tensor_bytes)
        )
        overlaps = request.overlaps()
        values = request.values.copy()
        passed = self._pass_through(request, trace) if self._passed_through else None
        if len(self.stages) == 1:
            try:
                plan = (stage := self.stages[0]).run(request, values, overlaps, None, trace)
                request.ran_as = None if passed else (stage, plan)
            except NodeRefusedError:
                self._run_stages(request, values, overlaps, trace)
        else:
            self._run_stages(request, values, overlaps, trace)
        if passed:
            values.update(passed)
        results = {}
        for name in self.spec.graph.outputs:
            value = values[name]
            if isinstance(value, TensorView):
                results[name] = value.array
            elif name in request.kept:
                results[name] = cast(Array, value)  # the retainer takes it out
            else:
                results[name] = request.deliver(name, array_of(value))
        return results

    def walk(self, visit: Visit, *, fall_back: bool) -> None:
        if fall_back:
            self._fallback.walk(self.placement, visit)
        else:
            for stage in self.stages:
                visit(stage, stage is self.stages[-1])

    def close(self) -> None:
        self._fallback.close()
        self.placement.close()

    def _run_stages(
        self,
        request: Request,
        values: dict[str, Value],
        overlaps: Mapping[str, list[str]],
        trace: Trace | None,
    ) -> None:
        try:
            buffers = self._spare.pop()
        except IndexError:
            buffers = BoundaryBuffers()
        try:
            # A batch that is refused runs as its requests, which may not be.
            self.walk(
                lambda stage, _: stage.run(request, values, overlaps, buffers, trace),
                fall_back=not request.joined,
            )
        finally:
            if len(self._spare) < self.concurrency:  # those that wait for the compiler may be many
                self._spare.append(buffers)

    def _pass_through(self, request: Request, trace: Trace | None) -> dict[str, Value]:
        """Copies of the outputs that are inputs or constants, taken before anything can overwrite them."""
        inputs, constants = request.values, self.spec.graph.constants
        copies: dict[str, Value] = {}
        for name in self._passed_through:
            start = perf_counter_ns()
            if name in request.kept and type(given := inputs.get(name)) is DeviceTensor:
                copies[name] = given
                continue
            copies[name] = copy = (array_of(inputs[name]) if name in inputs else constants[name]).copy()
            if request.counted:
                self.note_copy(name, "output", copy.nbytes, start, trace)
        return copies

    def note_copy(self, tensor: str, method: str, size: int, start: int, trace: Trace | None) -> None:
        """Account for a copy that the runtime itself began at `start`."""
        backend = next(iter(self.spec.backends))
        transfers = self.spec.counters.transfers[backend]
        transfers.copies += 1
        transfers.copied_bytes += size
        if trace is not None:
            trace.append((Workload(COPY, backend, (tensor,), method, bytes=size), start, perf_counter_ns()))
