"""Runners, which take one request through a part's segments: on the device, or in a dry run."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic, perf_counter_ns
from typing import Protocol, cast

import numpy as np

from clinfer.descriptions import Shape
from clinfer.tensor_info import Array, DType
from clinfer_server.backends.opencl.compiler.ir.derived import MAX_HOST_ELEMENTS
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.buffers import Memory, Resident, Transfer, gather, transfer
from clinfer_server.backends.opencl.device.dma_buf_importer import DmaBufImport
from clinfer_server.backends.opencl.execution.segments.resident_pool import ResidentPool, array_over
from clinfer_server.backends.protocol import Executable, HostTensor, PlanInfo, Span

_MOST_SPANS = 10_000
"""A long Loop is timed only up to here."""
_SHORTEST_COMPILE_SECONDS = 0.01


class Runner(Protocol):
    """A tensor that it makes stays on the device. Its array has values only if the host can read them all."""

    is_dry: bool

    def call(
        self, executable: Executable, inputs: Sequence[HostTensor], trimmed: Collection[int] = ()
    ) -> list[HostTensor]:
        """Run one plain executable. `trimmed` are the positions of the outputs that a count will trim."""

    def count(self, counter: HostTensor, bound: int, mask: str = "") -> int:
        """The value of a count, perhaps of a named mask. Where the bound is 0, the counter may be empty."""

    def outline(self, shape: Shape) -> HostTensor:
        """A tensor for a segment that reads only its shape."""


class Segment(Protocol):
    def run(self, inputs: Sequence[HostTensor], runner: Runner) -> list[HostTensor]: ...


class DeviceRunner:
    is_dry = False

    def __init__(self, pool: ResidentPool, *, timed: bool) -> None:
        self.pool, self._timed = pool, timed
        self._started = perf_counter_ns() if timed else 0
        self.spans: list[Span] = []
        self.compile_seconds = 0.0

    def call(
        self, executable: Executable, inputs: Sequence[HostTensor], trimmed: Collection[int] = ()
    ) -> list[HostTensor]:
        asked = monotonic()
        plan = executable.plan([tensor.array for tensor in inputs])
        if (waited := monotonic() - asked) > _SHORTEST_COMPILE_SECONDS:
            self.compile_seconds += waited
        outputs = [
            self.pool.tensor(cast(Shape, info.shape), info.dtype, is_trimmed=position in trimmed)
            for position, info in enumerate(plan.info.outputs or ())
        ]
        if not self._timed or len(self.spans) >= _MOST_SPANS:
            plan.run(inputs, outputs)
            return outputs
        began = perf_counter_ns() - self._started
        spans = zip(plan.run(inputs, outputs, timed=True).spans, plan.info.workloads, strict=True)
        self.spans += (Span(began + span.start, began + span.end, workload) for span, workload in spans)
        return outputs

    def count(self, counter: HostTensor, bound: int, mask: str = "") -> int:
        """A client that rewrites an input during the run can spoil a count, so it is clamped."""
        return bound and min(max(counter.array.item(), 0), bound)

    def outline(self, shape: Shape) -> HostTensor:
        nothing = self.pool.tensor((0,), np.dtype(np.uint8))
        return nothing._replace(array=array_over(cast(Array, nothing.array.base), shape))

    def resident(self, tensor: HostTensor) -> HostTensor:
        """The tensor as a segment would have made it, so that those that read it do not each upload it."""
        array, imported, parts = tensor
        if isinstance(imported, Resident):
            return tensor
        if array.size <= MAX_HOST_ELEMENTS:
            return HostTensor(np.concatenate([part.array for part in parts]) if parts else array)
        copy = self.pool.tensor(array.shape, array.dtype)
        memory = cast(Resident, copy.imported)
        is_dma_buf = isinstance(imported, DmaBufImport)
        if is_dma_buf:
            self.move([memory.copy(cast(Memory, imported), array.nbytes)])
        else:
            self.move(list(gather(parts or [HostTensor(array)], memory)))
        return copy

    def host(self, tensors: Sequence[HostTensor]) -> list[Array]:
        """New arrays with the tensors' values."""
        arrays, reads = [], []
        for array, memory, _ in tensors:
            if isinstance(memory, Resident) and array.size > MAX_HOST_ELEMENTS:
                arrays.append(np.empty(array.shape, array.dtype))
                reads.append(memory.read(arrays[-1]))
            else:
                arrays.append(array.copy())
        if reads:
            self.move(reads)
        return arrays

    def move(self, transfers: Sequence[Transfer]) -> None:
        """Make the transfers, and wait for them."""
        queue = self.pool.queue
        try:
            transfer(queue, transfers)
        finally:
            status = driver.finish(queue)
        if status:
            raise driver.failure(status, "move a tensor")


class DryRunner:
    """Plans each segment and launches nothing. Tensors are zeros, and counts are what `choose` says."""

    is_dry = True

    def __init__(
        self, plan: Callable[[Executable, Sequence[Array]], PlanInfo], choose: Callable[[int], int]
    ) -> None:
        """`choose` is told how many counts came before. Those of one mask get the first's value."""
        self._plan, self._choose = plan, choose
        self.infos: list[PlanInfo] = []
        self.bounds: list[int] = []
        self._masks: dict[str, int] = {}

    def call(
        self, executable: Executable, inputs: Sequence[HostTensor], trimmed: Collection[int] = ()
    ) -> list[HostTensor]:
        self.infos.append(info := self._plan(executable, [tensor.array for tensor in inputs]))
        return [blank(cast(Shape, each.shape), each.dtype) for each in info.outputs or ()]

    def count(self, counter: HostTensor, bound: int, mask: str = "") -> int:
        position = self._masks.setdefault(mask, len(self.bounds)) if mask else len(self.bounds)
        self.bounds.append(bound)
        return min(bound, self._choose(position))

    def outline(self, shape: Shape) -> HostTensor:
        return HostTensor(array_over(np.zeros(1, np.uint8), shape))

    @contextmanager
    def unlisted(self) -> Iterator[None]:
        """For segments that are in `infos` already."""
        listed = len(self.infos)
        try:
            yield
        finally:
            del self.infos[listed:]


def blank(shape: Shape, dtype: DType) -> HostTensor:
    """A tensor of zeros, for a dry run."""
    return HostTensor(array_over(np.zeros(MAX_HOST_ELEMENTS, dtype), shape))
