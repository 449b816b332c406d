"""The memory for the tensors that pass between a part's segments."""

import math
import threading
from collections import defaultdict

import numpy as np

from clinfer.descriptions import Shape
from clinfer.tensor_info import Array, DType
from clinfer_server.backends.opencl.compiler.ir.derived import MAX_HOST_ELEMENTS
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.buffers import Resident
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.protocol import HostTensor

_SMALLEST_BUFFER = 4096


class ResidentPool:
    """Buffers in sizes that are powers of two. One is free again once no array of its tensor is left."""

    user: int | None = None
    """Buffers that a run is using are never spare, so any thread may shrink the pool."""

    def __init__(self, context: DeviceContext) -> None:
        self._context = context
        self._buffers: dict[int, list[Resident]] = defaultdict(list)
        self._lock = threading.Lock()
        self._queue = context.queue()
        self.queue = driver.handle(self._queue)
        """For transfers outside any segment."""
        context.spare.add(self)

    @property
    def device_bytes(self) -> int:
        with self._lock:
            return sum(size * len(buffers) for size, buffers in self._buffers.items())

    @property
    def spare_bytes(self) -> int:
        with self._lock:
            return sum(each.size for buffers in self._buffers.values() for each in buffers if each.is_free)

    def shrink(self) -> None:
        with self._lock:
            for buffers in self._buffers.values():
                for each in [each for each in buffers if each.is_free]:
                    buffers.remove(each)
                    each.close()

    def tensor(self, shape: Shape, dtype: DType, *, is_trimmed: bool = False) -> HostTensor:
        """A new tensor on the device. The host gets its values if it is small, or may be once trimmed."""
        count = math.prod(shape)
        is_mirrored = is_trimmed or count <= MAX_HOST_ELEMENTS
        head = np.zeros(max(1, min(count, MAX_HOST_ELEMENTS) * is_mirrored), dtype)
        return HostTensor(array_over(head, shape), self._take(count * dtype.itemsize, head, is_mirrored))

    def _take(self, needed: int, head: Array, is_mirrored: bool) -> Resident:
        size = max(_SMALLEST_BUFFER, 1 << (needed - 1).bit_length())
        if size > _SMALLEST_BUFFER and size > (limit := self._context.device.handle.max_mem_alloc_size):
            size = max(needed, limit)
        with self._lock:
            for each in self._buffers.get(size, ()):
                if each.is_free:
                    return each.lent_to(head, is_mirrored)
        new = Resident(self._context.allocate(size)).lent_to(head, is_mirrored)
        with self._lock:
            self._buffers[size].append(new)
        return new


def array_over(head: Array, shape: Shape) -> Array:
    """An array that keeps `head` alive. It has the values if they are all there, or else only the shape."""
    strides = None if math.prod(shape) <= head.size else (0,) * len(shape)
    return np.ndarray(shape, head.dtype, head, 0, strides)
