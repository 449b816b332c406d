"""Device buffers, buffers over imported host memory, and transfers between them and the host."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from ctypes import c_size_t, c_void_p
from typing import Any, TypeAlias

import pyopencl as cl
from numpy.lib.array_utils import byte_bounds

from clinfer.errors import ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.protocol import HostTensor

Transfer: TypeAlias = tuple[Callable[..., int], tuple[Any, ...]]
"""An enqueue function of the driver, and all its arguments after the queue."""

_BRIEF_WRITE_BYTES = 64 << 10
"""A write of up to this size keeps the GIL, which would take longer to get back."""


class Memory:
    """A device buffer. Closing it frees the buffer, even while this object is still referred to."""

    def __init__(self, buffer: cl.Buffer) -> None:
        self._buffer: cl.Buffer | None = buffer
        self.handle = driver.handle(buffer)
        self.size = buffer.size

    @property
    def buffer(self) -> cl.Buffer:
        assert self._buffer is not None, "the memory was closed"
        return self._buffer

    def close(self) -> None:
        self._buffer = None

    def at_least(self, context: DeviceContext, size: int) -> "Memory":
        """Itself if it is large enough. Otherwise it is closed, and a new buffer is returned."""
        if size <= self.size:
            return self
        larger = Memory(context.allocate(size))
        self.close()
        return larger

    def at_most(self, context: DeviceContext, size: int) -> "Memory":
        """Itself if it is small enough, or else a new buffer: an empty one, if the memory has been taken."""
        if self.size <= max(size, 1):
            return self
        empty = Memory(context.allocate(0))
        self.close()
        with suppress(ResourceExhaustedError):
            return empty.at_least(context, size)
        return empty

    def write(self, array: Array, offset: int = 0) -> Transfer:
        enqueue = driver.enqueue_pinned_write if array.nbytes <= _BRIEF_WRITE_BYTES else driver.enqueue_write
        return enqueue, self._arguments(array, offset)

    def read(self, array: Array) -> Transfer:
        return driver.enqueue_read, self._arguments(array, 0)

    def copy(self, source: "Memory", size: int, offset: int = 0, first: int = 0) -> Transfer:
        """Puts bytes of another buffer, from its `first`, at the offset."""
        place = c_size_t(first), c_size_t(offset), c_size_t(size)
        return driver.enqueue_copy, (source.handle, self.handle, *place, 0, None, None)

    def copy_rows(
        self, source: "Memory", firsts: tuple[int, int], pitches: tuple[int, int], size: int, rows: int
    ) -> Transfer:
        """So many bytes of each row. `firsts` and `pitches` are the source's, then this buffer's."""
        origins, region = ((c_size_t * 3)(first, 0, 0) for first in firsts), (c_size_t * 3)(size, rows, 1)
        steps = map(c_size_t, (pitches[0], pitches[0] * rows, pitches[1], pitches[1] * rows))
        return driver.enqueue_copy_rect, (source.handle, self.handle, *origins, region, *steps, 0, None, None)

    def fill(self, tensor: HostTensor, first: int, end: int, offset: int) -> Transfer:
        """Puts a range of the tensor's bytes at the offset, from the host or from the device."""
        if isinstance(tensor.imported, Resident):
            return self.copy(tensor.imported, end - first, offset, first)
        return self.write(tensor.array.reshape(-1).view("u1")[first:end], offset)

    def _arguments(self, array: Array, offset: int) -> tuple[Any, ...]:
        place = c_size_t(offset), c_size_t(array.nbytes)
        return self.handle, 0, *place, self._address_of(array), 0, None, None

    def _address_of(self, array: Array) -> c_void_p:
        return c_void_p(array.ctypes.data)


class Imported(Memory):
    """Host memory that the device uses in place, or mirrors at full speed if it has memory of its own.

    It is written from, or read into, its own host memory. OpenCL allows that as a way to make the two agree,
    and a device that shares the memory skips it.
    """

    def __init__(self, context: DeviceContext, array: Array) -> None:
        self._attach(context.wrap(array.reshape(-1).view("u1"), writable=array.flags.writeable), array)
        self._address = c_void_p(self.start)
        whole = self._arguments(array, 0)
        self._write_all, self._read_all = (driver.enqueue_write, whole), (driver.enqueue_read, whole)

    def write(self, array: Array, offset: int = 0) -> Transfer:
        return self._write_all if array.nbytes == self.size else super().write(array, offset)

    def read(self, array: Array) -> Transfer:
        return self._read_all if array.nbytes == self.size else super().read(array)

    def _attach(self, buffer: cl.Buffer, array: Array) -> None:
        super().__init__(buffer)
        self.start, self.end = byte_bounds(array)

    def _address_of(self, array: Array) -> c_void_p:
        return self._address


class Resident(Memory):
    """Memory for a tensor that stays on the device between runs, so that no run uploads it.

    It is lent to an array for the tensor's first elements, its head, and is free again once that has gone.
    """

    loan: object
    """The pool's weak reference to the head."""
    is_mirrored: bool
    """Whether a run that makes the tensor fills the head."""


def transfer(queue: c_void_p, transfers: Iterable[Transfer]) -> None:
    for enqueue, arguments in transfers:
        if status := enqueue(queue, *arguments):
            raise driver.failure(status, "move a tensor")


def gather(parts: Sequence[HostTensor], target: Memory) -> Iterator[Transfer]:
    """Writes that put the parts end to end. An imported part is pinned, so its brief write keeps the GIL."""
    offset = 0
    for array, imported, _ in parts:
        if type(imported) is Resident:
            yield target.copy(imported, array.nbytes, offset)
        else:
            enqueue, arguments = target.write(array, offset)
            yield (driver.enqueue_pinned_write if imported else enqueue), arguments
        offset += array.nbytes
