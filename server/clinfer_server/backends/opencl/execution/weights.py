"""A network's weights on the device. Each is uploaded once, and freed with its last template."""

import os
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


class Weights:
    def __init__(self, context: DeviceContext) -> None:
        self._context = context
        self._offsets: WeakKeyDictionary[Memory, dict[Hashable, int]] = WeakKeyDictionary()
        """Where each constant lies in each buffer. A buffer lasts as long as a template that reads it."""

    @property
    def device_bytes(self) -> int:
        return sum(memory.size for memory in self._buffers())

    def upload(self, constants: Iterable[Constant], first_index: int) -> WeightSet:
        wanted = {constant.key: constant for constant in constants}
        buffers = [each for each in self._buffers() if not wanted.keys().isdisjoint(self._offsets[each])]
        stored = {key for memory in buffers for key in self._offsets[memory]}
        buffers += self._new_buffers(constant for key, constant in wanted.items() if key not in stored)
        by_index = dict(enumerate(buffers, first_index))
        locations = {key: (i, at) for i, each in by_index.items() for key, at in self._offsets[each].items()}
        return WeightSet(by_index, locations)

    def close(self) -> None:
        for memory in self._buffers():
            memory.close()
        self._offsets.clear()

    def _buffers(self) -> list[Memory]:
        """Unlike iterating, this is safe while another thread uploads."""
        return [memory for reference in self._offsets.keyrefs() if (memory := reference())]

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
        self._offsets[memory] = {constant.key: offset for constant, offset in constants}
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
