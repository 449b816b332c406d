"""Inputs and outputs as kernels see them: the network's own buffer, or memory that was imported."""

from ctypes import c_size_t, c_void_p
from typing import Any, TypeAlias

import pyopencl as cl

from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.opencl import driver
from clinfer_server.backends.opencl.context import Context
from clinfer_server.backends.protocol import HostTensor

Transfer: TypeAlias = tuple[Any, ...]
"""The arguments of a write or a read, but for the queue."""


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

    def at_least(self, context: Context, size: int) -> "Memory":
        """Itself, or else a new buffer that takes its place."""
        if size <= self.size:
            return self
        larger = Memory(context.allocate(size))
        self.close()
        return larger

    def transfer(self, offset: int, size: int, address: c_void_p) -> Transfer:
        return self.handle, 0, c_size_t(offset), c_size_t(size), address, 0, None, None


class Imported(Memory):
    """Host memory that the device uses in place, or mirrors at full speed if it has memory of its own."""

    def __init__(self, context: Context, array: Array) -> None:
        super().__init__(context.wrap(array.reshape(-1).view("u1"), writable=array.flags.writeable))
        self.address = c_void_p(array.ctypes.data)


class Proxy:
    """Stands for one input or output. Pointing it elsewhere changes kernel arguments, and nothing else."""

    def __init__(self, context: Context, info: TensorInfo) -> None:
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

    def aim(self, tensor: HostTensor, transfers: list[Transfer]) -> Memory:
        """Target the tensor's import, or else the proxy's own buffer.

        Adds the transfers that make host and device agree. With imported memory that is a write or read of
        a buffer from its own host memory, which OpenCL allows for this purpose, and which a device that
        shares the memory skips.
        """
        array, imported, parts = tensor
        self._shape = array.shape
        target: Memory
        if isinstance(imported, Imported):
            target = self.target = imported
        else:
            own = self.own or Memory(self._context.allocate(array.nbytes))
            target = self.target = self.own = own.at_least(self._context, array.nbytes)
        offset = 0
        for array, imported, _ in parts or (tensor,):
            if size := array.nbytes:
                address = imported.address if isinstance(imported, Imported) else c_void_p(array.ctypes.data)
                transfers.append(target.transfer(offset, size, address))
                offset += size
        return target
