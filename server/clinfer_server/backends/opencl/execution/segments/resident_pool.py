"""The memory for the tensors that pass between a part's segments."""

import math
import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np

from clinfer.descriptions import Shape
from clinfer.tensor_info import Array, DType
from clinfer_server.backends.opencl.compiler.ir.derived import MAX_HOST_ELEMENTS
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.buffers import Resident
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.protocol import HostTensor

_SMALLEST_BUFFER = 4096


class _Loan(weakref.ref[Array]):
    """A weak reference to a tensor's head, which goes to a free list once that has gone."""

    __slots__ = ("memory",)
    memory: Resident


class ResidentPool:
    """Buffers in sizes that are powers of two. One is free again once no array of its tensor is left."""

    user: int | None = None
    """Buffers that a run is using are never spare, so any thread may shrink the pool."""

    def __init__(self, context: DeviceContext) -> None:
        self._context = context
        self._largest_buffer = context.device.handle.max_mem_alloc_size
        self._buffers: set[Resident] = set()
        self._free: dict[int, list[_Loan]] = defaultdict(list)
        """By size. Whoever pops one owns it, so there is no lock."""
        self._queue = context.queue()
        self.queue = driver.handle(self._queue)
        """For transfers outside any segment."""
        context.spare.add(self)

    @property
    def device_bytes(self) -> int:
        return sum(each.size for each in self._buffers.copy())

    @property
    def spare_bytes(self) -> int:
        return sum(loan.memory.size for loans in self._free.copy().values() for loan in loans.copy())

    def shrink(self) -> None:
        for loans in self._free.copy().values():
            with suppress(IndexError):
                while memory := loans.pop().memory:
                    self._buffers.remove(memory)
                    memory.close()

    def tensor(self, shape: Shape, dtype: DType, *, is_trimmed: bool = False) -> HostTensor:
        """A new tensor on the device. The host gets its values if it is small, or may be once trimmed."""
        count = math.prod(shape)
        is_mirrored = is_trimmed or count <= MAX_HOST_ELEMENTS
        head = np.zeros(min(count or 1, MAX_HOST_ELEMENTS) if is_mirrored else 1, dtype)
        needed = count * dtype.itemsize
        size = 1 << (max(needed, _SMALLEST_BUFFER) - 1).bit_length()
        if size > self._largest_buffer:
            size = max(needed, self._largest_buffer)
        free = self._free[size]
        try:
            memory = free.pop().memory
        except IndexError:
            self._buffers.add(memory := Resident(self._context.allocate(size)))
        loan = memory.loan = _Loan(head, free.append)
        loan.memory, memory.is_mirrored = memory, is_mirrored
        return HostTensor(array_over(head, shape), memory)


def unpooled_tensor(context: DeviceContext, shape: Shape, dtype: DType) -> HostTensor:
    """A tensor in a buffer of just its size, which is freed with its array. The host gets no values."""
    memory = Resident(context.allocate(math.prod(shape) * dtype.itemsize))
    memory.is_mirrored, head = False, np.zeros(1, dtype)
    weakref.finalize(head, memory.close).atexit = False  # a launcher may still refer to it
    return HostTensor(array_over(head, shape), memory)


def array_over(head: Array, shape: Shape) -> Array:
    """An array that keeps `head` alive. It has the values if they are all there, or else only the shape."""
    strides = None if math.prod(shape) <= head.size else (0,) * len(shape)
    return np.ndarray(shape, head.dtype, head, 0, strides)
