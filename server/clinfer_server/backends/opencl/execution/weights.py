"""A network's weights on the device: uploaded once for all its executables, and freed once unused."""

import os
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant
from clinfer_server.backends.opencl.compiler.template import UNIT, Location, units
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.buffers import Memory
from clinfer_server.backends.opencl.device.device_context import DeviceContext

_MOST_THREADS = 4


class WeightSet(NamedTuple):
    """The weights of one template: its buffers by buffer index, and where each constant lies."""

    buffers: Mapping[int, Memory]
    locations: Mapping[Hashable, Location]


class _Contents(NamedTuple):
    offsets: Mapping[Hashable, int]
    """Where each constant lies in the buffer."""
    users: list[object]
    """The open shares that read it. Its bytes count for the first."""


class WeightShare:
    """One executable's use of its network's weights."""

    def __init__(self, weights: "Weights") -> None:
        self._weights = weights

    @property
    def device_bytes(self) -> int:
        """A buffer that several shares read counts for one of them."""
        return sum(memory.size for memory, (_, users) in self._weights.buffers() if users[:1] == [self])

    def upload(self, constants: Iterable[Constant], first_index: int) -> WeightSet:
        return self._weights.upload(self, constants, first_index)

    def close(self) -> None:
        self._weights.release(self)


class Weights:
    def __init__(self, context: DeviceContext) -> None:
        self._context = context
        self._contents: WeakKeyDictionary[Memory, _Contents] = WeakKeyDictionary()
        """A buffer lasts as long as a template that reads it."""
        self._lock = threading.Lock()

    def share(self) -> WeightShare:
        return WeightShare(self)

    def buffers(self) -> list[tuple[Memory, _Contents]]:
        """Unlike iterating, this is safe while another thread uploads."""
        alive = (memory for reference in self._contents.keyrefs() if (memory := reference()))
        return [(memory, contents) for memory in alive if (contents := self._contents.get(memory))]

    def upload(self, user: object, constants: Iterable[Constant], first_index: int) -> WeightSet:
        wanted = {constant.key: constant for constant in constants}
        with self._lock:
            buffers = [each for each, (offsets, _) in self.buffers() if not wanted.keys().isdisjoint(offsets)]
            stored = {key for memory in buffers for key in self._contents[memory].offsets}
            buffers += self._new_buffers(constant for key, constant in wanted.items() if key not in stored)
            locations: dict[Hashable, Location] = {}
            for index, memory in enumerate(buffers, first_index):
                offsets, users = self._contents[memory]
                locations |= {key: (index, offset) for key, offset in offsets.items()}
                if user not in users:
                    users.append(user)
        return WeightSet(dict(enumerate(buffers, first_index)), locations)

    def release(self, user: object) -> None:
        """Free what only this user reads, even if something still refers to its templates."""
        with self._lock:
            for memory, (_, users) in self.buffers():
                if users == [user]:
                    del self._contents[memory]
                    memory.close()
                elif user in users:
                    users.remove(user)

    def _new_buffers(self, constants: Iterable[Constant]) -> Iterator[Memory]:
        """As few as the device's limit on one buffer allows."""
        limit = self._context.device.handle.max_mem_alloc_size // UNIT
        batch: list[tuple[Constant, int]] = []
        end = 0
        for constant in constants:
            size = units(int(constant.size) * constant.dtype.itemsize)
            if batch and end + size > limit:
                yield self._new_buffer(batch, end)
                batch, end = [], 0
            batch.append((constant, end))
            end += size
        if batch:
            yield self._new_buffer(batch, end)

    def _new_buffer(self, constants: list[tuple[Constant, int]], size: int) -> Memory:
        memory, queue = Memory(self._context.allocate(size * UNIT)), self._context.queue()
        with driver.reporting("store the weights"):
            (_fill_in_place if self._context.device.kind == "cpu" else _fill)(queue, memory.buffer, constants)
        self._contents[memory] = _Contents({constant.key: offset for constant, offset in constants}, [])
        return memory


def _bytes_of(constant: Constant) -> Array:
    return np.ascontiguousarray(constant.make()).reshape(-1).view(np.uint8)


def _fill(queue: cl.CommandQueue, buffer: cl.Buffer, constants: list[tuple[Constant, int]]) -> None:
    for constant, offset in constants:
        cl.enqueue_copy(queue, buffer, _bytes_of(constant), dst_offset=offset * UNIT)
    queue.finish()  # a blocking write need not have reached the device, where other queues look


def _fill_in_place(queue: cl.CommandQueue, buffer: cl.Buffer, constants: list[tuple[Constant, int]]) -> None:
    """For a CPU, whose driver would copy on a thread that runs every network, a page fault at a time."""

    def store(constant: Constant, offset: int) -> None:
        content = _bytes_of(constant)
        memory[offset * UNIT :][: content.size] = content

    memory, _ = cl.enqueue_map_buffer(
        queue, buffer, cl.map_flags.WRITE, 0, (buffer.size,), np.dtype(np.uint8)
    )
    with memory.base, ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(store, *zip(*constants, strict=True)))
    queue.finish()
