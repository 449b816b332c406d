"""A queue with the memory for one run at a time. `Lane.run` is the end of the request path."""

import mmap
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl

from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.opencl import driver
from clinfer_server.backends.opencl.context import Context
from clinfer_server.backends.opencl.launches import Launcher, Launchers
from clinfer_server.backends.opencl.proxy import Imported, Memory, Proxy
from clinfer_server.backends.opencl.template import ARENA, FAULTS, FIRST_PORT, UNIT, Call, Calls, Template
from clinfer_server.backends.opencl.weights import Weights
from clinfer_server.backends.protocol import HostTensor, Outline, Span


@dataclass(frozen=True, eq=False)
class Compiled:
    template: Template
    context: Context
    launchers: Launchers


@dataclass(frozen=True, eq=False)
class Sized:
    """A compiled template, for one set of shapes."""

    compiled: Compiled
    outline: Outline
    calls: Calls


class Lane:
    def __init__(self, context: Context, ports: Sequence[TensorInfo], weights: Weights) -> None:
        self._context, self._weights = context, weights
        self._queue_on = cache(Context.queue)
        self.proxies = [Proxy(context, info) for info in ports]
        self._pointed: list[Memory | None] = []
        self._arena = context.allocate(0)
        self._faults = Proxy(context, TensorInfo("faults", np.dtype(np.uint8), None))
        self._flags = self._all_flags = np.zeros((0, UNIT), np.uint8)
        self._pinned_flags: Imported | None = None
        self._launchers: WeakKeyDictionary[Compiled, Launcher] = WeakKeyDictionary()
        self._bound: Sized | None = None
        self._launcher: Launcher | None = None

    @property
    def device_bytes(self) -> int:
        return self._arena.size + sum(proxy.own.size for proxy in self.proxies if proxy.own)

    def run(
        self, sized: Sized, tensors: Sequence[HostTensor], input_count: int, timed: bool
    ) -> Sequence[Span]:
        """`tensors` are the inputs, then the outputs."""
        started = time.perf_counter_ns() if timed else 0
        if sized is not self._bound:
            self._bind(sized)
        launcher, pointed = self._launcher, self._pointed
        assert launcher
        transfers = []
        for position, proxy in enumerate(self.proxies):
            transfers.append(proxy.aim(tensors[position]))
            if (target := proxy.target) is not pointed[position] and target:
                launcher.point(FIRST_PORT + position, target.buffer)
                pointed[position] = target
        writes, reads = transfers[:input_count], transfers[input_count:]
        if self._flags.size:
            reads.append(self._flags_transfer)
        timing = self._queue_on(sized.compiled.context, timed=True) if timed else None
        queue = driver.handle(timing) if timing else self._queue_handle
        try:
            _transfer(driver.enqueue_write, queue, writes)
            if timing:
                queued, events = time.perf_counter_ns() - started, launcher.enqueue_timed(timing)
            else:
                launcher.enqueue()
            _transfer(driver.enqueue_read, queue, reads)
        finally:
            status = driver.finish(queue)
        if status:
            raise driver.failure(status, "finish a run")
        if self._flags.size and self._flags.any():
            self._bound = None
            nodes = sized.compiled.template.faults[int(self._flags[:, :4].any(axis=1).argmax())]
            raise InvalidArgumentError(f"an index is out of range in {' or '.join(map(repr, nodes))}")
        return _spans(events, queued) if timed else ()

    def _bind(self, sized: Sized) -> None:
        self._bound = None
        queue = self._queue_on(sized.compiled.context)
        self._queue_handle = driver.handle(queue)
        with driver.reporting("prepare a run"):
            if self._arena.size < sized.outline.arena_bytes:
                self._arena, self._launcher = self._context.allocate(sized.outline.arena_bytes), None
            if (launcher := self._launchers.get(sized.compiled)) is None:
                launcher = self._launchers[sized.compiled] = sized.compiled.launchers(queue)
            launcher.bind([Call(*fields) for fields in sized.calls], sized.outline.workloads)
            if launcher is not self._launcher:
                launcher.point(ARENA, self._arena)
                for slot, slab in enumerate(self._weights.slabs, FIRST_PORT + len(self.proxies)):
                    launcher.point(slot, slab)
                self._pointed = [None] * len(self.proxies)
            self._flags = self._flag_memory(len(sized.compiled.template.faults))
            self._flags_transfer = self._faults.aim(HostTensor(self._flags, self._pinned_flags))
            if self._flags_transfer and self._faults.target:
                cl.enqueue_copy(queue, self._faults.target.buffer, self._flags)
                launcher.point(FAULTS, self._faults.target.buffer)
        self._launcher, self._bound = launcher, sized

    def _flag_memory(self, count: int) -> Array:
        """Cleared flags. They are read after each run, which is four times quicker into imported memory."""
        if count > len(self._all_flags):
            self._all_flags = np.ndarray((count, UNIT), np.uint8, mmap.mmap(-1, count * UNIT))
            self._pinned_flags = Imported(self._context, self._all_flags)
        self._all_flags[...] = 0
        return self._all_flags[:count]


def _transfer(enqueue: Any, queue: Any, transfers: Sequence[tuple[Any, ...] | None]) -> None:
    for arguments in transfers:
        if arguments and (status := enqueue(queue, *arguments)):
            raise driver.failure(status, "move a tensor")


def _spans(events: Sequence[cl.Event], queued: int) -> list[Span]:
    """The device's clock is tied to the host's at the moment the first kernel was queued."""
    origin = events[0].profile.queued - queued if events else 0
    return [Span(event.profile.start - origin, event.profile.end - origin) for event in events]
