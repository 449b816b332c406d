"""Inputs and outputs as kernels see them: the network's own buffer, or memory that was imported."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from ctypes import c_size_t, c_void_p
from typing import Any, TypeAlias

import pyopencl as cl
from numpy.lib.array_utils import byte_bounds

from clinfer.errors import ResourceExhaustedError
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.protocol import HostTensor

Transfer: TypeAlias = tuple[Callable[..., int], tuple[Any, ...]]
"""A function of the driver, and its arguments but for the queue."""


class Memory:
    """A buffer that can be dropped while proxies still remember it."""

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
        """Itself, or else a new buffer that takes its place."""
        if size <= self.size:
            return self
        larger = Memory(context.allocate(size))
        self.close()
        return larger

    def at_most(self, context: DeviceContext, size: int) -> "Memory":
        """Itself, or else a new buffer that takes its place: an empty one, if others took the room first."""
        if self.size <= max(size, 1):
            return self
        empty = Memory(context.allocate(0))
        self.close()
        with suppress(ResourceExhaustedError):
            return empty.at_least(context, size)
        return empty

    def write(self, array: Array, offset: int = 0) -> Transfer:
        return driver.enqueue_write, self._span(array, offset)

    def read(self, array: Array) -> Transfer:
        return driver.enqueue_read, self._span(array, 0)

    def _span(self, array: Array, offset: int) -> tuple[Any, ...]:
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
        super().__init__(context.wrap(array.reshape(-1).view("u1"), writable=array.flags.writeable))
        self.start, self.end = byte_bounds(array)
        self._address = c_void_p(self.start)
        whole = self._span(array, 0)
        self._write_all, self._read_all = (driver.enqueue_write, whole), (driver.enqueue_read, whole)

    def write(self, array: Array, offset: int = 0) -> Transfer:
        return self._write_all if array.nbytes == self.size else super().write(array, offset)

    def read(self, array: Array) -> Transfer:
        return self._read_all if array.nbytes == self.size else super().read(array)

    def _address_of(self, array: Array) -> c_void_p:
        return self._address


class Claims:
    """The imports that one lane's run is using.

    OpenCL does not define a buffer that two queues use at once, nor two buffers over the same memory.
    """

    def __init__(self, context: DeviceContext) -> None:
        self._claimed: dict[Imported, object] = context.claimed
        self._own: list[Imported] = []

    def take(self, memory: Imported) -> bool:
        """False if it has to be copied. Runs claim before they look, so in a race one sees the other."""
        if self._claimed.setdefault(memory, self) is not self:
            return False
        if memory in self._own:
            return True
        for other in self._claimed.copy():
            if other is not memory and other.start < memory.end and memory.start < other.end:
                del self._claimed[memory]
                return False
        self._own.append(memory)
        return True

    def release(self) -> None:
        while self._own:
            del self._claimed[self._own.pop()]


class Proxy:
    """Stands for one input or output. Pointing it elsewhere changes kernel arguments, and nothing else."""

    def __init__(self, context: DeviceContext, info: TensorInfo) -> None:
        self._context, self._declared = context, info
        self._shape: tuple[int, ...] | None = None
        self.own: Memory | None = None
        self.target: Memory | None = None

    @property
    def info(self) -> TensorInfo:
        """The target's shape, type and quantisation."""
        declared = self._declared
        shape = declared.shape if self._shape is None else self._shape
        return TensorInfo(declared.name, declared.dtype, shape, declared.quantization)

    def aim(self, tensor: HostTensor, claims: Claims) -> Memory:
        """Target the tensor's import, or else the proxy's own buffer."""
        array, imported, _ = tensor
        self._shape, size = array.shape, array.nbytes
        if isinstance(imported, Imported):
            if claims.take(imported):
                self.target = imported
                return imported
            size = size or imported.size  # working memory has no array, since none of it goes to the host
        own = self.own or Memory(self._context.allocate(size))
        self.target = self.own = own.at_least(self._context, size)
        return self.target


def transfer(queue: c_void_p, transfers: Iterable[Transfer]) -> None:
    for enqueue, arguments in transfers:
        if status := enqueue(queue, *arguments):
            raise driver.failure(status, "move a tensor")


def gather(parts: Sequence[HostTensor], target: Memory) -> Iterator[Transfer]:
    """An imported part is pinned, so its write is over in a moment and can keep the interpreter's lock."""
    offset = 0
    for array, imported, _ in parts:
        enqueue, arguments = target.write(array, offset)
        yield (driver.enqueue_pinned_write if imported else enqueue), arguments
        offset += array.nbytes
