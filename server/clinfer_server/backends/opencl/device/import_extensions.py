"""The extensions that import memory: cl_arm_import_memory and cl_khr_external_memory."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_ssize_t, c_uint64, c_void_p
from typing import Any, cast

import pyopencl as cl

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.buffers import Imported, Transfer, transfer
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.protocol import DmaBufTensor

_IMPORT_TYPE_ARM, _IMPORT_TYPE_DMA_BUF_ARM = 0x40B2, 0x40B4
_DEVICE_IMPORT_HANDLE_TYPES_KHR, _HANDLE_DMA_BUF_KHR = 0x204F, 0x2067

_NO_TRANSFER: Transfer = (lambda queue: 0, ())


class CoherentImport(Imported):
    """Memory that the host and the device agree on without a command."""

    def write(self, array: Array, offset: int = 0) -> Transfer:
        return _NO_TRANSFER

    def read(self, array: Array) -> Transfer:
        return _NO_TRANSFER


class DirectImport(CoherentImport):
    """Memory in the device's page tables. Only kernels use it, since Arm's extension allows nothing else."""

    def __init__(self, buffer: cl.Buffer, array: Array) -> None:
        self._attach(buffer, array)
        self._array: Array | None = array  # the buffer does not keep it alive

    def close(self) -> None:
        super().close()
        self._array = None


class ArmImport:
    """cl_arm_import_memory. It never copies, and the driver maintains the caches around each kernel."""

    name = "cl_arm_import_memory"
    allows_sub_buffers = False

    def __init__(self, context: DeviceContext, function: Callable[..., Any]) -> None:
        self._context, self._import = context, function

    @classmethod
    def find(cls, context: DeviceContext, memory_type: str) -> "ArmImport | None":
        device = context.device.handle
        if f"{cls.name}_{memory_type}" not in device.extensions.split():
            return None
        function = driver.extension_function(device.platform, "clImportMemoryARM", c_void_p)
        return cls(context, function) if function else None

    def host_memory(self, array: Array) -> DirectImport:
        return DirectImport(self._buffer(array, None, c_void_p(array.ctypes.data), array.nbytes), array)

    def dma_buf(self, tensor: DmaBufTensor) -> cl.Buffer:
        properties = (c_ssize_t * 3)(_IMPORT_TYPE_ARM, _IMPORT_TYPE_DMA_BUF_ARM, 0)
        return self._buffer(tensor.staging, properties, byref(c_int(tensor.descriptor)), _whole_size(tensor))

    def acquire(self, buffer: cl.Buffer) -> None:
        pass

    def release(self, buffer: cl.Buffer) -> None:
        pass

    def _buffer(self, array: Array, properties: object, memory: object, size: int) -> cl.Buffer:
        context = driver.handle(self._context.handle)
        return _created(self._import, context, _access(array), properties, memory, c_size_t(size))


class ExternalMemory:
    """cl_khr_external_memory. Kernels may use a buffer while it is acquired, and nothing else may."""

    name = "cl_khr_external_memory"
    allows_sub_buffers = True

    def __init__(
        self, context: DeviceContext, acquire: Callable[..., int], release: Callable[..., int]
    ) -> None:
        self._context, self._acquire, self._release = context, acquire, release
        self._queue = context.queue()

    @classmethod
    def find(cls, context: DeviceContext) -> "ExternalMemory | None":
        """Intel's driver lists dma-bufs among its handle types, but not their extension among its names."""
        device = context.device.handle
        if cls.name not in device.extensions.split():
            return None
        acquire, release = (
            driver.extension_function(device.platform, f"clEnqueue{verb}ExternalMemObjectsKHR", c_int)
            for verb in ("Acquire", "Release")
        )
        has_dma_bufs = _HANDLE_DMA_BUF_KHR in driver.device_list(device, _DEVICE_IMPORT_HANDLE_TYPES_KHR)
        return cls(context, acquire, release) if has_dma_bufs and acquire and release else None

    def dma_buf(self, tensor: DmaBufTensor) -> cl.Buffer:
        context, size = driver.handle(self._context.handle), c_size_t(_whole_size(tensor))
        with _given_away(tensor.descriptor) as descriptor:
            properties = (c_uint64 * 3)(_HANDLE_DMA_BUF_KHR, descriptor, 0)
            create = driver.create_buffer_with_properties
            return _created(create, context, properties, _access(tensor.staging), size, None)

    def acquire(self, buffer: cl.Buffer) -> None:
        self._complete(self._acquire, buffer)

    def release(self, buffer: cl.Buffer) -> None:
        self._complete(self._release, buffer)

    def _complete(self, enqueue: Callable[..., int], buffer: cl.Buffer) -> None:
        arguments = 1, byref(driver.handle(buffer)), 0, None, None
        with self._context.watchdog:
            transfer(driver.handle(self._queue), [(enqueue, arguments), (driver.finish, ())])


@contextmanager
def _given_away(descriptor: int) -> Iterator[int]:
    """A duplicate, which belongs to the driver unless the block fails."""
    duplicate = os.dup(descriptor)
    try:
        yield duplicate
    except BaseException:
        os.close(duplicate)
        raise


def _whole_size(tensor: DmaBufTensor) -> int:
    return os.fstat(tensor.descriptor).st_size


def _access(array: Array) -> c_uint64:
    return c_uint64(cl.mem_flags.READ_WRITE if array.flags.writeable else cl.mem_flags.READ_ONLY)


def _created(create: Callable[..., Any], *arguments: object) -> cl.Buffer:
    status = ctypes.c_int()
    address = create(*arguments, byref(status))
    if status.value:
        raise driver.failure(status.value, "import the memory")
    return cast(cl.Buffer, cl.Buffer.from_int_ptr(address, retain=False))
