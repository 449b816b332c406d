"""A network's weights on the device. Each is uploaded once, however many plans read it."""

import os
from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl import driver
from clinfer_server.backends.opencl.context import Context
from clinfer_server.backends.opencl.ir.tensor import Constant
from clinfer_server.backends.opencl.template import UNIT, Location, units

_MOST_THREADS = 4


class Weights:
    def __init__(self, context: Context, first_slot: int) -> None:
        self._context, self._first_slot = context, first_slot
        self.slabs: list[cl.Buffer] = []
        self.locations: dict[Hashable, Location] = {}

    def upload(self, constants: Iterable[Constant]) -> None:
        """The new ones share as few buffers as the device's limit on one allows."""
        limit = self._context.device.handle.max_mem_alloc_size // UNIT
        batch: list[tuple[Constant, int]] = []
        end = 0
        for constant in {c.key: c for c in constants if c.key not in self.locations}.values():
            size = units(int(constant.size) * constant.dtype.itemsize)
            if batch and end + size > limit:
                self._add_slab(batch, end)
                batch, end = [], 0
            batch.append((constant, end))
            end += size
        if batch:
            self._add_slab(batch, end)

    def _add_slab(self, constants: list[tuple[Constant, int]], size: int) -> None:
        slab, queue = self._context.allocate(size * UNIT), self._context.queue()
        with driver.reporting("store the weights"):
            (_fill_in_place if self._context.device.kind == "cpu" else _fill)(queue, slab, constants)
        self.slabs.append(slab)
        slot = self._first_slot + len(self.slabs) - 1
        self.locations.update((constant.key, (slot, offset)) for constant, offset in constants)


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
