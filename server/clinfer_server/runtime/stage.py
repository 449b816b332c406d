"""One partition of a network on its backend: binds its tensors, runs its plan, and counts transfers."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from time import perf_counter_ns
from typing import cast

from clinfer.descriptions import Shape, Workload
from clinfer.tensor_info import Array, DType, TensorInfo
from clinfer_server.backends.protocol import (
    Backend,
    Executable,
    HostTensor,
    ImportedDmaBuf,
    NodeRefusedError,
    Plan,
    PlanInfo,
    Result,
)
from clinfer_server.graph import Graph
from clinfer_server.graph.limits import check_shape
from clinfer_server.runtime.memory.views import BoundaryBuffers, DmaBufView, TensorView
from clinfer_server.runtime.profiling.counters import Counters
from clinfer_server.runtime.profiling.profiler import Trace
from clinfer_server.runtime.profiling.timeline import Timeline
from clinfer_server.runtime.request import Request, Value, host_tensor
from clinfer_server.runtime.signature import check_size
from clinfer_server.runtime.specialiser import Specialiser

TransferCounts = tuple[int, int, int, int]
"""What one run adds to each field of its backend's `Transfers`."""

_SMALLEST_SHARED_BOUNDARY = 64 << 10
"""In bytes. A smaller tensor is copied between stages, which costs less than importing memory for it."""
_LARGEST_SHARED_BOUNDARY = 16 << 20
"""A larger one is copied too, since that memory would be kept until the network is unloaded."""


class Stage:
    def __init__(
        self,
        backend: Backend,
        executable: Executable,
        graph: Graph,
        boundaries: Mapping[str, Workload],
        results: Iterable[str],
        counters: Counters,
        background: Executor,
        max_tensor_bytes: int,
        *,
        has_caches: bool,
    ) -> None:
        """`boundaries` has the copy of each input from an earlier stage. `results` leave the network."""
        self.backend = backend
        self.executable = executable
        self.graph = graph
        self.boundaries = boundaries
        self.specialiser = Specialiser(executable, background, has_caches=has_caches)
        self.unbound = [None] * len(graph.outputs)
        self._results = frozenset(results)
        self._timeline = Timeline(backend.name, graph, boundaries, self._results)
        self._counters = counters
        self._transfers = counters.transfers[backend.name]
        self._max_tensor_bytes = max_tensor_bytes
        self._checked: PlanInfo | None = None

    def run(
        self,
        request: Request,
        values: dict[str, Value],
        overlaps: Mapping[str, Sequence[str]],
        buffers: BoundaryBuffers | None,
        trace: Trace | None,
    ) -> Plan:
        """Add this stage's outputs to `values`: as views, if they were written to shared memory."""
        backend = self.backend
        inputs, arrays = [], []
        for name in self.graph.inputs:
            value = values[name]
            tensor = host_tensor(value, backend)
            inputs.append(tensor)
            arrays.append(tensor.array)
        plan = self.executable.plan(arrays)
        plan_info = plan.info
        if plan_info is not self._checked:
            self.check_plan_info(plan_info)
            self._checked = plan_info

        outputs: Sequence[HostTensor | None] = self.unbound
        if (request.targets or buffers or request.kept) and plan_info.outputs:
            outputs = self._bind(plan, plan_info.outputs, request, values, overlaps, buffers)
        start = 0 if trace is None else perf_counter_ns()
        if request.has_dma_bufs:
            result = self._run_with_dma_bufs(plan, values, inputs, outputs, timed=trace is not None)
        else:
            result = plan.run(inputs, outputs, timed=trace is not None)
        if result.copied:
            inputs, outputs = _as_copied(inputs, outputs, result.copied)
        if trace is not None:
            trace += self._timeline.trace(plan_info, inputs, outputs, result, start, perf_counter_ns())

        for name, given, array in zip(self.graph.outputs, outputs, result.outputs):  # noqa: B905
            if given is None:
                values[name] = array
        if request.counted:
            self._count(plan_info, self._measure(inputs, outputs, result.outputs))
            if plan_info is not self.specialiser.settled:
                self.specialiser.note_run(arrays, plan_info, request.joined, request.hot)
        return plan

    def bind_run(self, request: Request, plan: Plan) -> Callable[[], bool] | None:
        """A function that runs the request again, if the plan writes every output straight to its target.

        It returns False once the inputs' values pick another plan, or the specialiser has made a better one.
        """
        values, plan_info = request.values.copy(), plan.info
        if not plan_info.outputs:
            return None
        inputs = [host_tensor(values[name], self.backend) for name in self.graph.inputs]
        outputs = self._bind(plan, plan_info.outputs, request, values, request.overlaps(), None)
        if not all(outputs):
            return None
        arrays = [tensor.array for tensor in inputs]
        transferred = self._measure(inputs, outputs, [tensor.array for tensor in outputs if tensor])

        def repeat() -> bool:
            try:
                if self.executable.plan(arrays) is not plan:
                    return False
            except NodeRefusedError:
                return False
            results, _, copied = plan.run(inputs, outputs)
            actual = self._measure(*_as_copied(inputs, outputs, copied), results) if copied else transferred
            self._count(plan_info, actual)
            if plan_info is not self.specialiser.settled:
                self.specialiser.note_run(arrays, plan_info, False, True)
            return True

        return repeat

    def check_plan_info(self, plan_info: PlanInfo) -> None:
        for info in plan_info.outputs or ():
            check_size(f"tensor {info.name!r}", info.dtype, info.shape or (), self._max_tensor_bytes)
            check_shape(info.name, info.shape or ())  # an empty tensor has no bytes, but may be too wide

    def close(self) -> None:
        self.specialiser.stop(then=self.executable.close)

    def _run_with_dma_bufs(
        self,
        plan: Plan,
        values: Mapping[str, Value],
        inputs: Sequence[HostTensor],
        outputs: Sequence[HostTensor | None],
        *,
        timed: bool,
    ) -> Result:
        """The device acquires those that it uses in place. The others were copied to staging memory."""
        staged, imports = [], set()
        named = zip((*self.graph.inputs, *self.graph.outputs), (*inputs, *outputs), strict=True)
        for position, (name, tensor) in enumerate(named):
            if tensor and isinstance(view := values.get(name), DmaBufView):
                if view.is_bound_in_place(tensor, self.backend):
                    imports.add(cast(ImportedDmaBuf, tensor.imported))
                else:
                    staged.append(position)
        with ExitStack() as acquired:
            for imported in imports:
                acquired.enter_context(imported)
            result = plan.run(inputs, outputs, timed=timed)
        return result._replace(copied=[*result.copied, *staged])

    def _measure(
        self, inputs: Sequence[HostTensor], outputs: Sequence[HostTensor | None], results: Sequence[Array]
    ) -> TransferCounts:
        copies = syncs = copied_bytes = shared_bytes = 0
        for name, (array, imported, _) in zip(self.graph.inputs, inputs):  # noqa: B905 (strict is slow)
            if imported is None:
                copies += 1
                copied_bytes += array.nbytes
            else:
                syncs += name in self.boundaries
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

    def _count(self, plan_info: PlanInfo, transferred: TransferCounts) -> None:
        transfers = self._transfers
        copies, syncs, copied_bytes, shared_bytes = transferred
        if copies:
            transfers.copies += copies
            transfers.copied_bytes += copied_bytes
        transfers.syncs += syncs
        transfers.shared_bytes += shared_bytes
        counter = self._counters.plans.get(plan_info.family) or self._counters.add_plan(plan_info)
        counter.runs += 1

    def _bind(
        self,
        plan: Plan,
        infos: Sequence[TensorInfo],
        request: Request,
        values: dict[str, Value],
        overlaps: Mapping[str, Sequence[str]],
        buffers: BoundaryBuffers | None,
    ) -> list[HostTensor | None]:
        """The memory for each output that can be written where it is wanted."""
        outputs: list[HostTensor | None] = []
        for name, info in zip(self.graph.outputs, infos):  # noqa: B905
            view, shape = None, cast(Shape, info.shape)
            keeper = request.keeper if name in request.kept else None
            if keeper and (kept := keeper.output_of(self.backend, shape, info.dtype)):
                values[name] = kept
                outputs.append(kept.tensor)
                continue
            if target := request.targets.get(name):
                view = target.fit(name, shape)
                if view.segment:
                    view = view.checked() if view.mapped else None
                elif isinstance(view, DmaBufView):
                    view = view if name not in overlaps and view.import_for_run(self.backend) else None
                # A later stage may still need the input, and a caller that times out may rewrite it.
                if name in overlaps and (
                    buffers or request.may_expire or not self._in_place(plan, name, view, values, overlaps)
                ):
                    view = None
                if view:
                    request.exposed += (view,)
            elif buffers and name not in self._results:
                view = self._boundary_buffer(buffers, name, info.dtype, shape)
            if view:
                values[name] = view
            tensor = view.on(self.backend) if view else None
            if tensor and name in overlaps:  # OpenCL allows a kernel only one buffer over the same memory
                array, imported, _ = host_tensor(values[overlaps[name][0]], self.backend)
                tensor = HostTensor(tensor.array, imported) if array.flags.writeable else tensor
            outputs.append(tensor)
        return outputs

    def _in_place(
        self,
        plan: Plan,
        output: str,
        view: TensorView | None,
        values: Mapping[str, Value],
        overlaps: Mapping[str, Sequence[str]],
    ) -> bool:
        return view is not None and all(
            isinstance(value := values[name], TensorView)
            and value.extent == view.extent
            and name in self.graph.inputs
            and plan.can_share(self.graph.inputs.index(name), self.graph.outputs.index(output))
            for name in overlaps[output]
        )

    def _boundary_buffer(
        self, buffers: BoundaryBuffers, name: str, dtype: DType, shape: Shape
    ) -> TensorView | None:
        size = math.prod(shape) * dtype.itemsize
        if dtype.hasobject or not _SMALLEST_SHARED_BOUNDARY <= size < _LARGEST_SHARED_BOUNDARY:
            return None
        view = buffers.take(name, dtype, shape)
        return None if view.copy_reason(self.backend) else view


def _as_copied(
    inputs: Sequence[HostTensor], outputs: Sequence[HostTensor | None], copied: Collection[int]
) -> tuple[list[HostTensor], list[HostTensor | None]]:
    """A run's tensors as it really used them: those that it copied have no import."""

    def used(index: int, tensor: HostTensor) -> HostTensor:
        return tensor._replace(imported=None) if index in copied else tensor

    return (
        [used(index, tensor) for index, tensor in enumerate(inputs)],
        [tensor and used(index, tensor) for index, tensor in enumerate(outputs, len(inputs))],
    )
