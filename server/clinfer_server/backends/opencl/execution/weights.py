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
    """The weights of one template: its slabs by slot, and where each constant lies."""

    slabs: Mapping[int, Memory]
    locations: Mapping[Hashable, Location]


class Weights:
    def __init__(self, context: DeviceContext) -> None:
        self._context = context
        self._offsets: WeakKeyDictionary[Memory, dict[Hashable, int]] = WeakKeyDictionary()
        """Where each constant lies in each slab. A slab lasts as long as a template that reads it."""

    @property
    def device_bytes(self) -> int:
        return sum(slab.size for slab in self._slabs())

    def upload(self, constants: Iterable[Constant], first_slot: int) -> WeightSet:
        wanted = {constant.key: constant for constant in constants}
        slabs = [slab for slab in self._slabs() if not wanted.keys().isdisjoint(self._offsets[slab])]
        stored = {key for slab in slabs for key in self._offsets[slab]}
        slabs += self._new_slabs(constant for key, constant in wanted.items() if key not in stored)
        slots = dict(enumerate(slabs, first_slot))
        places = {key: (slot, at) for slot, slab in slots.items() for key, at in self._offsets[slab].items()}
        return WeightSet(slots, places)

    def close(self) -> None:
        for slab in self._slabs():
            slab.close()
        self._offsets.clear()

    def _slabs(self) -> list[Memory]:
        """Unlike iterating, this is safe while another thread uploads."""
        return [slab for reference in self._offsets.keyrefs() if (slab := reference())]

    def _new_slabs(self, constants: Iterable[Constant]) -> Iterator[Memory]:
        """As few as the device's limit on one buffer allows."""
        limit = self._context.device.handle.max_mem_alloc_size // UNIT
        batch: list[tuple[Constant, int]] = []
        end = 0
        for constant in constants:
            size = units(int(constant.size) * constant.dtype.itemsize)
            if batch and end + size > limit:
                yield self._new_slab(batch, end)
                batch, end = [], 0
            batch.append((constant, end))
            end += size
        if batch:
            yield self._new_slab(batch, end)

    def _new_slab(self, constants: list[tuple[Constant, int]], size: int) -> Memory:
        slab, queue = Memory(self._context.allocate(size * UNIT)), self._context.queue()
        with driver.reporting("store the weights"):
            (_fill_in_place if self._context.device.kind == "cpu" else _fill)(queue, slab.buffer, constants)
        self._offsets[slab] = {constant.key: offset for constant, offset in constants}
        return slab


def _bytes_of(constant: Constant) -> Array:
    return np.ascontiguousarray(constant.make()).reshape(-1).view(np.uint8)


def _fill(queue: cl.CommandQueue, slab: cl.Buffer, constants: list[tuple[Constant, int]]) -> None:
    for constant, offset in constants:
        cl.enqueue_copy(queue, slab, _bytes_of(constant), dst_offset=offset * UNIT)
    queue.finish()  # a blocking write need not have reached the device, where other queues look


def _fill_in_place(queue: cl.CommandQueue, slab: cl.Buffer, constants: list[tuple[Constant, int]]) -> None:
    """A CPU's driver would copy on one of the threads that run every network, a page fault at a time."""

    def store(constant: Constant, offset: int) -> None:
        content = _bytes_of(constant)
        memory[offset * UNIT :][: content.size] = content

    memory, _ = cl.enqueue_map_buffer(queue, slab, cl.map_flags.WRITE, 0, (slab.size,), np.dtype(np.uint8))
    with memory.base, ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(store, *zip(*constants, strict=True)))
    queue.finish()
