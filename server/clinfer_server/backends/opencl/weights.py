"""A network's weights on the device. Each is uploaded once, however many plans read it."""

from collections.abc import Hashable, Iterable

import numpy as np
import pyopencl as cl

from clinfer_server.backends.opencl import driver
from clinfer_server.backends.opencl.context import Context
from clinfer_server.backends.opencl.ir.tensor import Constant
from clinfer_server.backends.opencl.template import UNIT, Location, units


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
            for constant, offset in constants:
                content = np.ascontiguousarray(constant.make()).reshape(-1).view(np.uint8)
                cl.enqueue_copy(queue, slab, content, dst_offset=offset * UNIT)
        self.slabs.append(slab)
        slot = self._first_slot + len(self.slabs) - 1
        self.locations.update((constant.key, (slot, offset)) for constant, offset in constants)
