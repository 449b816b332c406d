"""Execution contexts: each has a queue and the memory for one run at a time. The request path ends here."""

import math
import mmap
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl

from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.coroutines import in_coroutine, suspend_until
from clinfer_server.backends.device_time import device_time
from clinfer_server.backends.opencl.compiler.template import ARENA, FAULTS, FIRST_PORT, UNIT
from clinfer_server.backends.opencl.device import completion, driver
from clinfer_server.backends.opencl.device.buffers import Imported, Memory, Resident, gather, transfer
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.device.spare_memory import NoRoomError
from clinfer_server.backends.opencl.execution.proxy import ImportLocks, Proxy, grown
from clinfer_server.backends.opencl.execution.templates import (
    BoundLauncher,
    CompiledTemplate,
    TemplateInstance,
)
from clinfer_server.backends.opencl.launch.launcher import SliceUpload, StepEvents
from clinfer_server.backends.opencl.launch.overlap import Uploader
from clinfer_server.backends.protocol import HostTensor, Result, Span

_COROUTINE_SECONDS, _RETRY_SECONDS = 0.1, 0.002
"""A coroutine's run is waited for only so long, since its thread may need a lock that the waiter holds."""


class ExecutionContext:
    def __init__(self, context: DeviceContext, ports: Sequence[TensorInfo]) -> None:
        self._context = context
        self._queue_on = cache(DeviceContext.queue)
        self.proxies = [Proxy(context, info) for info in ports]
        self._arena = Memory(context.allocate(0))
        self._faults = _FaultFlags(context, 1)
        self._launchers: WeakKeyDictionary[CompiledTemplate, BoundLauncher] = WeakKeyDictionary()
        self._locks = ImportLocks(context)
        self._uploader: Uploader | None = None
        self._instance: TemplateInstance | None = None
        self._bound: BoundLauncher
        self._in_use = threading.Lock()
        self._awaited_until = math.inf
        self.user: int | None = None
        self.reserved: list[int] = []
        """The bytes of the arena, then of each port, that its smallest run needed. The rest is spare."""
        self.spare = context.spare
        self.spare.add(self)

    @property
    def device_bytes(self) -> int:
        return sum(each.size for each in (*self._buffers, *self._slices) if each)

    @property
    def spare_bytes(self) -> int:
        pairs = zip(self._buffers, self.reserved, strict=False)
        return self._spare_slices + sum(max(own.size - max(size, 1), 0) for own, size in pairs if own)

    def shrink(self) -> None:
        while not self._in_use.acquire(timeout=_RETRY_SECONDS):
            if time.monotonic() > self._awaited_until:
                return
        self.user, self._instance = threading.get_ident(), None
        try:
            if self._spare_slices:
                while self._slices:
                    self._slices.pop().close()
            self._arena = self._arena.at_most(self._context, self.reserved[0])
            for proxy, size in zip(self.proxies, self.reserved[1:], strict=True):
                proxy.own = proxy.own and proxy.own.at_most(self._context, size)
        finally:
            self.user = None
            self._in_use.release()

    def run(
        self, instance: TemplateInstance, tensors: Sequence[HostTensor], input_count: int, timed: bool
    ) -> Result:
        """`tensors` are the inputs, then the outputs."""
        watched = self._context.watchdog
        with self._in_use:
            self.user = threading.get_ident()
            if in_coroutine():
                self._awaited_until = time.monotonic() + _COROUTINE_SECONDS
            watched.begin(instance.layout.info.workloads)
            began = time.monotonic() if (traced := device_time.get()) else 0
            try:
                return self._launch(instance, tensors, input_count, timed)
            finally:
                self.user, self._awaited_until = None, math.inf
                watched.end()
                if traced:
                    traced.add(self._context.device.name, began, time.monotonic())

    @property
    def _buffers(self) -> list[Memory | None]:
        return [self._arena, *(proxy.own for proxy in self.proxies)]

    @property
    def _slices(self) -> list[Memory]:
        return self._uploader.memories if self._uploader else []

    @property
    def _spare_slices(self) -> int:
        size = sum(memory.size for memory in self._slices)
        return size if size > max(self.reserved[1:], default=0) else 0

    def _launch(
        self, instance: TemplateInstance, tensors: Sequence[HostTensor], input_count: int, timed: bool
    ) -> Result:
        started = time.perf_counter_ns() if timed else 0
        if instance is not self._instance:
            needed = [instance.layout.info.arena_bytes, *(tensor.array.nbytes for tensor in tensors)]
            self.reserved = list(map(min, needed, self.reserved or needed))
            self._switch(instance)
        bound, template = self._bound, instance.compiled.template
        suspects, slicing = template.faults, template.slicing
        timing = self._queue_on(instance.compiled.context, timed=True) if timed else None
        queue = driver.handle(timing) if timing else self._queue_handle
        locks, reads = self._locks, [self._faults.read] if suspects else []
        copied = []
        uploads: Sequence[SliceUpload] = ()
        try:
            for position, proxy in enumerate(self.proxies):
                array, imported, parts = tensor = tensors[position]
                if slicing and position == slicing.position:
                    self._uploader = self._uploader or Uploader(self._context)
                    uploads = list(self._uploader.send(tensor, slicing.byte_ends))
                    continue
                if type(imported) is Resident:
                    bound.set_buffer(FIRST_PORT + position, imported)
                    if position >= input_count and array.size and imported.is_mirrored:
                        reads.append(imported.read(cast(Array, array.base)))
                    continue
                bound.set_buffer(FIRST_PORT + position, memory := proxy.bind(tensor, locks))
                if imported and memory is not imported:
                    copied.append(position)
                if parts:
                    transfer(queue, gather(parts, memory))
                elif array.size and position < input_count:
                    transfer(queue, (memory.write(array),))
                elif array.size:
                    reads.append(memory.read(array))
            if timing:
                queued = time.perf_counter_ns() - started
                events = bound.launcher.enqueue_timed(timing, uploads)
            else:
                bound.launcher.enqueue(uploads)
            transfer(queue, reads)
        finally:
            status = completion.finish(queue)
            if slicing and self._uploader:
                status = driver.finish(self._uploader.handle) or status
            locks.release()
        if status:
            raise driver.failure(status, "finish a run")
        if suspects and self._faults.any():
            nodes = suspects[int(self._faults.flags.any(axis=1).argmax())]
            self._faults.clear(self._queue_on(instance.compiled.context))
            raise InvalidArgumentError(f"an index is out of range in {' or '.join(map(repr, nodes))}")
        outputs = [tensor.array for tensor in tensors[input_count:]]
        return Result(outputs, _spans(events, queued) if timed else (), copied)

    def _switch(self, instance: TemplateInstance) -> None:
        self._instance = None
        queue = self._queue_on(instance.compiled.context)
        self._queue_handle = driver.handle(queue)
        with driver.reporting("prepare a run"):
            self._arena = grown(self._context, self._arena, instance.layout.info.arena_bytes)
            if (bound := self._launchers.get(instance.compiled)) is None:
                bound = self._launchers[instance.compiled] = BoundLauncher(instance.compiled, queue)
            self._bound = bound
            self._bound.set_layout(instance.layout)
            self._bound.set_buffer(ARENA, self._arena)
            if count := len(instance.compiled.template.faults):
                if count > len(self._faults.flags):
                    self._faults = _FaultFlags(self._context, count)
                self._bound.set_buffer(FAULTS, self._faults.memory)
        self._instance = instance


class ContextPool:
    """Up to `count` execution contexts, made as they are needed."""

    def __init__(self, count: int, make: Callable[[], ExecutionContext]) -> None:
        self._make = make
        self.made: list[ExecutionContext] = []
        self._idle: list[ExecutionContext] = []
        self._permits: SimpleQueue[None] = SimpleQueue()  # a semaphore takes ten times as long
        for _ in range(count):
            self._permits.put(None)

    def run(
        self, instance: TemplateInstance, tensors: Sequence[HostTensor], input_count: int, timed: bool
    ) -> Result:
        while True:
            try:
                self._permits.get(not in_coroutine())
                break
            except Empty:  # a run in the background has one, and a coroutine may have the other
                suspend_until(lambda: not self._permits.empty())
        try:
            try:
                context = self._idle.pop()
            except IndexError:
                context = self._make()
                if self.made:  # only the first keeps its memory when the device is short
                    context.reserved = [0] * (1 + len(tensors))
                self.made.append(context)
            try:
                return context.run(instance, tensors, input_count, timed)
            except NoRoomError:  # no kernel has run yet
                return context.spare.with_room(partial(context.run, instance, tensors, input_count, timed))
            finally:
                self._idle.append(context)
        finally:
            self._permits.put(None)

    def close(self) -> None:
        self.made, self._idle = [], []


class _FaultFlags:
    """A flag for each kernel that checks indices, in imported memory, since each run reads them back."""

    def __init__(self, context: DeviceContext, count: int) -> None:
        self.flags = np.ndarray((count, UNIT), np.uint8, mmap.mmap(-1, count * UNIT))
        self.memory = Imported(context, self.flags)
        self.read = self.memory.read(self.flags)
        self._cleared = self.flags.tobytes()

    def any(self) -> bool:
        return self.flags.tobytes() != self._cleared  # NumPy's `any` takes ten times as long

    def clear(self, queue: cl.CommandQueue) -> None:
        self.flags[...] = 0
        with driver.reporting("clear a fault"):
            cl.enqueue_copy(queue, self.memory.buffer, self.flags)
            queue.finish()


def _spans(steps: Sequence[StepEvents], queued: int) -> list[Span]:
    """The device's clock is tied to the host's at the moment the first kernel was queued."""
    ends = [(each[0], each[-1]) if isinstance(each, Sequence) else (each, each) for each in steps]
    try:
        # NVIDIA's driver can complete them a moment after their queue.
        cl.wait_for_events([last for _, last in ends])
        origin = ends[0][0].profile.queued - queued if ends else 0
        return [Span(first.profile.start - origin, last.profile.end - origin) for first, last in ends]
    except cl.Error:  # the results are good, and times are not worth a failed request
        return [Span(queued, queued)] * len(ends)
