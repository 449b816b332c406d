"""A timed run of one stage, as the profiler shows it: transfers in, the workloads, transfers out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from clinfer.descriptions import Workload
from clinfer_server.backends.names import COPY, SYNC
from clinfer_server.backends.protocol import HostTensor, PlanInfo, Result
from clinfer_server.graph import Graph
from clinfer_server.runtime.profiling.profiler import Trace


class Timeline:
    def __init__(
        self, backend: str, graph: Graph, boundaries: Mapping[str, Workload], results: Collection[str]
    ) -> None:
        self._backend, self._graph, self._boundaries, self._results = backend, graph, boundaries, results

    def trace(
        self,
        plan_info: PlanInfo,
        inputs: Sequence[HostTensor],
        outputs: Sequence[HostTensor | None],
        result: Result,
        start: int,
        end: int,
    ) -> Trace:
        """Transfers have no clock of their own: they get the time before and after the computing."""
        computing = [
            (span.workload or plan_info.workloads[step], start + span.start, start + span.end)
            for step, span in enumerate(result.spans)
        ]
        before = [
            self._transfer(name, "input", array.nbytes, imported is not None)
            for name, (array, imported, _) in zip(self._graph.inputs, inputs, strict=True)
            if imported is None or name in self._boundaries
        ]
        after = [
            self._transfer(name, "output", array.nbytes, given is not None and given.imported is not None)
            for name, given, array in zip(self._graph.outputs, outputs, result.outputs, strict=True)
            if name in self._results
        ]
        middle = (start + end) // 2
        first, last = (computing[0][1], computing[-1][2]) if computing else (middle, middle)
        return [*_spread(before, start, first), *computing, *_spread(after, last, max(last, end))]

    def _transfer(self, tensor: str, direction: str, size: int, shared: bool) -> Workload:
        plain = Workload(COPY, self._backend, (tensor,), direction)
        return replace(self._boundaries.get(tensor, plain), name=SYNC if shared else COPY, bytes=size)


def _spread(workloads: Sequence[Workload], start: int, end: int) -> Trace:
    """The workloads one after another, each with a share of the time that follows its bytes."""
    trace, total = [], sum(workload.bytes + 1 for workload in workloads)
    step = (end - start) / (total or 1)
    for workload in workloads:
        trace.append((workload, start, start := start + int(step * (workload.bytes + 1))))
    return trace
