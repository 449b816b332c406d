"""Copy and compute overlap: a second queue uploads an input's batch slices while kernels run."""

import itertools
from collections.abc import Iterator, Sequence
from ctypes import byref, c_void_p

import pyopencl as cl

from clinfer_server.backends.opencl.compiler.passes.batch_slicing import Slicing
from clinfer_server.backends.opencl.compiler.template import FIRST_PORT, Dispatch, PlanLayout
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.buffers import Memory, transfer
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.launch.launcher import Launcher, LauncherFactory, SliceUpload, StepEvents
from clinfer_server.backends.protocol import HostTensor


class Uploader:
    """Each slice has a buffer of its own, since two queues may not use one at a time if either writes."""

    def __init__(self, context: DeviceContext) -> None:
        self._context, self._queue = context, context.queue()
        self.handle = driver.handle(self._queue)
        self.memories: list[Memory] = []

    def send(self, tensor: HostTensor, ends: Sequence[int]) -> Iterator[SliceUpload]:
        parts = tensor.parts or [tensor]
        spans = list(itertools.pairwise(itertools.accumulate((x.array.nbytes for x in parts), initial=0)))
        for number, (first, end) in enumerate(itertools.pairwise([0, *ends])):
            if number == len(self.memories):
                self.memories.append(Memory(self._context.allocate(end - first)))
            memory = self.memories[number] = self.memories[number].at_least(self._context, end - first)
            *others, (enqueue, last) = (
                memory.fill(part, max(first - start, 0), min(end, stop) - start, max(start - first, 0))
                for part, (start, stop) in zip(parts, spans, strict=True)
                if max(first, start) < min(end, stop)
            )
            event = c_void_p()
            transfer(self.handle, [*others, (enqueue, (*last[:-1], byref(event))), (driver.flush, ())])
            yield SliceUpload(memory, driver.owned_event(event))


class OverlappedLauncher:
    """A launcher for each slice's steps, and one for those that follow."""

    def __init__(
        self,
        slicing: Slicing,
        launchers: Sequence[LauncherFactory],
        queue: cl.CommandQueue,
        dispatches: Sequence[Dispatch],
    ) -> None:
        self._input_index, self._queue = FIRST_PORT + slicing.position, queue
        pairs = zip(launchers, steps_by_slice(slicing), strict=True)
        self._launchers = [make(queue, dispatches[steps]) for make, steps in pairs]

    @property
    def launch_count(self) -> int:
        return sum(launcher.launch_count for launcher in self._launchers)

    def set_shape(self, layout: PlanLayout) -> None:
        for launcher in self._launchers:
            launcher.set_shape(layout)

    def set_buffer(self, index: int, buffer: cl.Buffer) -> None:
        for launcher in self._launchers:
            launcher.set_buffer(index, buffer)

    def enqueue(self, uploads: Sequence[SliceUpload]) -> None:
        for launcher in self._after_uploads(self._queue, uploads):
            launcher.enqueue(())

    def enqueue_timed(self, queue: cl.CommandQueue, uploads: Sequence[SliceUpload]) -> list[StepEvents]:
        launchers = self._after_uploads(queue, uploads)
        return [event for launcher in launchers for event in launcher.enqueue_timed(queue, ())]

    def _after_uploads(self, queue: cl.CommandQueue, uploads: Sequence[SliceUpload]) -> Iterator[Launcher]:
        """Each launcher, once the queue has been told to wait for its slice."""
        for launcher, (memory, event) in zip(self._launchers[:-1], uploads, strict=True):
            launcher.set_buffer(self._input_index, memory.buffer)
            transfer(driver.handle(queue), [(driver.enqueue_barrier, (1, byref(driver.handle(event)), None))])
            yield launcher
        yield self._launchers[-1]


def steps_by_slice(slicing: Slicing | None) -> list[slice]:
    """The steps of each batch slice, then those that follow the last."""
    return list(
        itertools.starmap(slice, itertools.pairwise([0, *(slicing.step_ends if slicing else ()), None]))
    )
