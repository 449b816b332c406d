"""Inputs and outputs as kernels see them: the network's own buffer, or memory that was imported."""

from ctypes import c_size_t, c_void_p
from typing import Any

import pyopencl as cl

from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.opencl import driver
from clinfer_server.backends.opencl.context import Context
from clinfer_server.backends.protocol import HostTensor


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

    def aim(self, tensor: HostTensor) -> tuple[Any, ...] | None:
        """Target the tensor's import, or else the proxy's own buffer.

        Returns the arguments of the transfer that makes host and device agree; None for an empty tensor.
        With imported memory that is a write or read of a buffer from its own host memory, which OpenCL
        allows for this purpose, and which a device that shares the memory skips.
        """
        array, imported = tensor
        self._shape = array.shape
        if isinstance(imported, Imported):
            self.target, address = imported, imported.address
        else:
            if self.own is None or self.own.size < array.nbytes:
                self.own = Memory(self._context.allocate(array.nbytes))
            self.target, address = self.own, c_void_p(array.ctypes.data)
        size = c_size_t(array.nbytes)
        return (self.target.handle, 0, driver.ZERO, size, address, 0, None, None) if array.size else None
