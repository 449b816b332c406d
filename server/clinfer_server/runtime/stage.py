"""One part of a network on its backend. `Stage.run` is the middle of the request path."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from time import perf_counter_ns
from typing import cast

from clinfer.descriptions import Shape, Workload
from clinfer.tensor_info import Array, DType, TensorInfo
from clinfer_server.backends.protocol import Backend, Executable, HostTensor, NodeRefusedError, Plan, PlanInfo
from clinfer_server.graph import Graph
from clinfer_server.graph.limits import check_shape
from clinfer_server.runtime.memory.attachments import Attachment, Scratch
from clinfer_server.runtime.profiling.counters import Counters, Tally
from clinfer_server.runtime.profiling.profiler import Trace
from clinfer_server.runtime.profiling.timeline import Timeline
from clinfer_server.runtime.request import Request, Value, host_tensor
from clinfer_server.runtime.signature import check_size
from clinfer_server.runtime.specialiser import Specialiser

Moved = tuple[int, int, int, int]
"""What one run adds to each field of its backend's `Traffic`."""

_HOT_RUNS = 32
_SMALLEST_SHARED_BORDER = 64 << 10
"""A smaller tensor is copied: that costs less than keeping imported memory for it."""
_LARGEST_SHARED_BORDER = 16 << 20
"""So is a larger one, since that memory is kept until the network is unloaded."""


class Stage:
    def __init__(
        self,
        backend: Backend,
        executable: Executable,
        graph: Graph,
        borders: Mapping[str, Workload],
        results: Iterable[str],
        counters: Counters,
        worker: Executor,
        max_tensor_bytes: int,
    ) -> None:
        """`borders` has the copy of each input that an earlier stage makes. `results` leave the network."""
        self.backend = backend
        self.executable = executable
        self.graph = graph
        self.borders = borders
        self.specialiser = Specialiser(executable, worker)
        self.unbound = [None] * len(graph.outputs)
        self._results = frozenset(results)
        self._timeline = Timeline(backend.name, graph, borders, self._results)
        self._counters = counters
        self._traffic = counters.traffic[backend.name]
        self._max_tensor_bytes = max_tensor_bytes

    def run(
        self,
        request: Request,
        values: dict[str, Value],
        overlaps: Mapping[str, Sequence[str]],
        scratch: Scratch | None,
        trace: Trace | None,
    ) -> Plan:
        """Add this stage's outputs to `values`: as attachments, if they were written to one."""
        backend = self.backend
        inputs, arrays = [], []
        for name in self.graph.inputs:
            value = values[name]
            tensor = host_tensor(value, backend)
            inputs.append(tensor)
            arrays.append(tensor.array)
        plan = self.executable.plan(arrays)
        plan_info = plan.info
        tally = self._counters.tallies.get(id(plan_info)) or self._meet(plan_info)

        outputs: Sequence[HostTensor | None] = self.unbound
        if (request.targets or scratch) and plan_info.outputs:
            outputs = self._bind(plan, plan_info.outputs, request, values, overlaps, scratch)
        start = 0 if trace is None else perf_counter_ns()
        result = plan.run(inputs, outputs, timed=trace is not None)
        if result.copied:
            inputs, outputs = _as_copied(inputs, outputs, result.copied)
        if trace is not None:
            trace += self._timeline.trace(plan_info, inputs, outputs, result, start, perf_counter_ns())

        for name, given, array in zip(self.graph.outputs, outputs, result.outputs):  # noqa: B905
            if given is None:
                values[name] = array
        if request.counted:
            is_hot = not request.joined and (request.hot or tally.runs + 1 >= _HOT_RUNS)
            self._count(tally, self._measure(inputs, outputs, result.outputs), arrays, is_hot)
        return plan

    def repeater(self, request: Request, plan: Plan) -> Callable[[], bool] | None:
        """A function that runs the request again, if the plan writes every output straight to its target.

        It declines once the inputs' values pick another plan, or the specialiser has made a better one.
        """
        values, plan_info = request.values.copy(), plan.info
        if not plan_info.outputs:
            return None
        inputs = [host_tensor(values[name], self.backend) for name in self.graph.inputs]
        outputs = self._bind(plan, plan_info.outputs, request, values, request.overlaps(), None)
        if not all(outputs):
            return None
        arrays, tallies = [tensor.array for tensor in inputs], self._counters.tallies
        moved = self._measure(inputs, outputs, [tensor.array for tensor in outputs if tensor])

        def repeat() -> bool:
            try:
                if self.executable.plan(arrays) is not plan or not (tally := tallies.get(id(plan_info))):
                    return False
            except NodeRefusedError:
                return False
            results, _, copied = plan.run(inputs, outputs)
            actual = self._measure(*_as_copied(inputs, outputs, copied), results) if copied else moved
            self._count(tally, actual, arrays, True)
            return True

        return repeat

    def check_plan_info(self, plan_info: PlanInfo) -> None:
        for info in plan_info.outputs or ():
            check_size(f"tensor {info.name!r}", info.dtype, info.shape or (), self._max_tensor_bytes)
            check_shape(info.name, info.shape or ())  # an empty tensor has no bytes, but may be too wide

    def close(self) -> None:
        self.specialiser.stop(then=self.executable.close)

    def _measure(
        self, inputs: Sequence[HostTensor], outputs: Sequence[HostTensor | None], results: Sequence[Array]
    ) -> Moved:
        copies = syncs = copied_bytes = shared_bytes = 0
        for name, (array, imported, _) in zip(self.graph.inputs, inputs):  # noqa: B905 (strict is slow)
            if imported is None:
                copies += 1
                copied_bytes += array.nbytes
            else:
                syncs += name in self.borders
                shared_bytes += array.nbytes
        for name, given, array in zip(self.graph.outputs, outputs, results):  # noqa: B905
            if name not in self._results:
                continue
            if given is None or given.imported is None:
                copies += 1
                copied_bytes += array.nbytes
            else:
                syncs += 1
                shared_bytes += array.nbytes
        return copies, syncs, copied_bytes, shared_bytes

    def _count(self, tally: Tally, moved: Moved, arrays: Sequence[Array], is_hot: bool) -> None:
        traffic = self._traffic
        copies, syncs, copied_bytes, shared_bytes = moved
        traffic.copies += copies
        traffic.syncs += syncs
        traffic.copied_bytes += copied_bytes
        traffic.shared_bytes += shared_bytes
        tally.runs += 1
        if tally.cold and is_hot:
            tally.cold = False
            self.specialiser.offer(arrays)

    def _meet(self, plan_info: PlanInfo) -> Tally:
        self.check_plan_info(plan_info)
        return self._counters.new_tally(plan_info)

    def _bind(
        self,
        plan: Plan,
        infos: Sequence[TensorInfo],
        request: Request,
        values: dict[str, Value],
        overlaps: Mapping[str, Sequence[str]],
        scratch: Scratch | None,
    ) -> list[HostTensor | None]:
        """The memory for each output that can be written where it is wanted."""
        outputs: list[HostTensor | None] = []
        for name, info in zip(self.graph.outputs, infos):  # noqa: B905
            attachment, shape = None, cast(Shape, info.shape)
            if target := request.targets.get(name):
                attachment = target.fit(name, shape)
                if attachment.segment:
                    attachment = attachment.checked() if attachment.mapped else None
                # A later stage may still need the input, and a caller that times out may rewrite it.
                if name in overlaps and (
                    scratch
                    or request.may_expire
                    or not self._in_place(plan, name, attachment, values, overlaps)
                ):
                    attachment = None
                if attachment:
                    request.exposed += (attachment,)
            elif scratch and name not in self._results:
                attachment = self._border_memory(scratch, name, info.dtype, shape)
            if attachment:
                values[name] = attachment
            tensor = attachment.on(self.backend) if attachment else None
            if tensor and name in overlaps:  # OpenCL allows a kernel only one buffer over the same memory
                array, imported, _ = host_tensor(values[overlaps[name][0]], self.backend)
                tensor = HostTensor(tensor.array, imported) if array.flags.writeable else tensor
            outputs.append(tensor)
        return outputs

    def _in_place(
        self,
        plan: Plan,
        output: str,
        attachment: Attachment | None,
        values: Mapping[str, Value],
        overlaps: Mapping[str, Sequence[str]],
    ) -> bool:
        return attachment is not None and all(
            isinstance(value := values[name], Attachment)
            and value.extent == attachment.extent
            and name in self.graph.inputs
            and plan.can_share(self.graph.inputs.index(name), self.graph.outputs.index(output))
            for name in overlaps[output]
        )

    def _border_memory(self, scratch: Scratch, name: str, dtype: DType, shape: Shape) -> Attachment | None:
        size = math.prod(shape) * dtype.itemsize
        if dtype.hasobject or not _SMALLEST_SHARED_BORDER <= size < _LARGEST_SHARED_BORDER:
            return None
        attachment = scratch.take(name, dtype, shape)
        return None if attachment.copy_reason(self.backend) else attachment


def _as_copied(
    inputs: Sequence[HostTensor], outputs: Sequence[HostTensor | None], copied: Collection[int]
) -> tuple[list[HostTensor], list[HostTensor | None]]:
    """A run's tensors as it really used them: those that it copied have no import."""

    def used(place: int, tensor: HostTensor) -> HostTensor:
        return tensor._replace(imported=None) if place in copied else tensor

    return (
        [used(place, tensor) for place, tensor in enumerate(inputs)],
        [tensor and used(place, tensor) for place, tensor in enumerate(outputs, len(inputs))],
    )
