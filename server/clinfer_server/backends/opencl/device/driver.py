"""The OpenCL calls that are made with ctypes, through the ICD loader that pyopencl's extension links to.

pyopencl makes an event for every command, which doubles the gap between kernels on some GPUs.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from ctypes import c_size_t, c_void_p
from typing import Any

import pyopencl as cl

from clinfer.errors import DeviceError, Error, ResourceExhaustedError

_library = ctypes.CDLL(cl._cl.__file__)
# Brief calls keep the GIL, or a thread that is compiling would take it after each.
_holding_gil = ctypes.PyDLL(cl._cl.__file__)
_SHORT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
_POINTER_SIZE = c_size_t(ctypes.sizeof(c_void_p))

# Arguments are ctypes values made once, at load: declared argument types would convert them on each call.
enqueue_kernel = _holding_gil.clEnqueueNDRangeKernel
enqueue_write = _library.clEnqueueWriteBuffer
enqueue_read = _library.clEnqueueReadBuffer
enqueue_copy = _library.clEnqueueCopyBuffer
enqueue_copy_rect = _library.clEnqueueCopyBufferRect
enqueue_pinned_write = _holding_gil.clEnqueueWriteBuffer
enqueue_barrier = _holding_gil.clEnqueueBarrierWithWaitList
enqueue_marker = _holding_gil.clEnqueueMarkerWithWaitList
event_info = _holding_gil.clGetEventInfo
release_event = _holding_gil.clReleaseEvent
flush = _holding_gil.clFlush
finish = _library.clFinish
_set_argument = _holding_gil.clSetKernelArg
_create_kernel = _library.clCreateKernel
_create_kernel.restype = c_void_p
_find_function = _library.clGetExtensionFunctionAddressForPlatform
_find_function.restype = c_void_p


def handle(owner: Any) -> c_void_p:
    return c_void_p(owner.int_ptr)


def extension_function(platform: cl.Platform, name: str, result: type[Any]) -> Callable[..., Any] | None:
    if not (address := _find_function(handle(platform), name.encode())):
        return None
    return ctypes.CFUNCTYPE(result)(address)


def create_buffer_with_properties(*arguments: object) -> int:
    """It is looked up when it is needed, since a loader from before OpenCL 3.0 lacks it."""
    create = _library.clCreateBufferWithProperties
    create.restype = c_void_p
    return create(*arguments) or 0


def device_list(device: cl.Device, query: int) -> list[int]:
    """The answer to a query that gives an array of `cl_uint`. It is empty if the driver does not know it."""
    values, size = (ctypes.c_uint * 64)(), c_size_t()
    room = c_size_t(ctypes.sizeof(values))
    status = _library.clGetDeviceInfo(handle(device), query, room, values, ctypes.byref(size))
    return [] if status else values[: size.value // ctypes.sizeof(ctypes.c_uint)]


def owned_event(event: c_void_p) -> cl.Event:
    """An object that owns the event, and releases it when it is dropped."""
    return cl.Event.from_int_ptr(event.value or 0, retain=False)


class KernelHandle:
    """A `cl_kernel`. pyopencl's class generates a Python module for each, which is slow and never freed."""

    def __init__(self, program: cl.Program, name: str) -> None:
        status = ctypes.c_int()
        self.int_ptr = _create_kernel(handle(program), name.encode(), ctypes.byref(status))
        if status.value:
            raise failure(status.value, "make a kernel")
        self._program, self._handle = program, handle(self)
        weakref.finalize(self, _library.clReleaseKernel, self._handle).atexit = False

    def argument(self, position: int, value: Any) -> tuple[Any, ...]:
        """The call that sets an argument to a ctypes value, for `set_arguments`."""
        return self._handle, position, c_size_t(ctypes.sizeof(value)), ctypes.byref(value)

    def limits(self, device: cl.Device) -> tuple[int, int]:
        """The largest work-group that it allows on the device, and the bytes of local memory that it uses."""
        queries, items, used = cl.kernel_work_group_info, c_size_t(), ctypes.c_uint64()
        for query, answer in ((queries.WORK_GROUP_SIZE, items), (queries.LOCAL_MEM_SIZE, used)):
            room = c_size_t(ctypes.sizeof(answer)), ctypes.byref(answer), None
            if status := _library.clGetKernelWorkGroupInfo(handle(self), handle(device), int(query), *room):
                raise failure(status, "report a kernel's limits")
        return items.value, used.value

    def set_buffer(self, position: int, buffer: cl.Buffer | None) -> None:
        """The kernel does not keep the buffer alive."""
        value = c_void_p(None if buffer is None else buffer.int_ptr)
        if status := _set_argument(self._handle, position, _POINTER_SIZE, ctypes.byref(value)):
            raise failure(status, "set a kernel's argument")


def status_name(status: int) -> str:
    return str(cl.status_code.to_string(status, "error %d"))  # type: ignore[operator]


def set_arguments(prepared: Iterable[tuple[Any, ...]]) -> None:
    for arguments in prepared:
        if status := _set_argument(*arguments):
            raise failure(status, "set a kernel's argument")


def failure(status: int, action: str) -> Error:
    name = status_name(status)
    if status in _SHORT_OF_MEMORY:
        return ResourceExhaustedError(f"the device has too little memory to {action} ({name})")
    return DeviceError(f"the OpenCL driver could not {action} ({name})")


@contextmanager
def reporting(action: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise failure(error.code, action) from error
