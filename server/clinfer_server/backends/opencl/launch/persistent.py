"""The host's side of a persistent kernel, which runs the steps that a table lists in one launch."""

from ctypes import c_size_t, c_uint
from typing import Any

import pyopencl as cl

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.device_context import DeviceContext, Program
from clinfer_server.backends.opencl.launch.launcher import launch_arguments

_TABLE, _COUNTERS, _FIRST, _LAST, _FIRST_BUFFER = range(5)


def buffer_parameters(count: int) -> str:
    return ", ".join(f"global char* buffer{i}" for i in range(count))


def buffer_of(context: DeviceContext, numbers: Array) -> cl.Buffer:
    return cl.Buffer(context.handle, cl.mem_flags.COPY_HOST_PTR, hostbuf=numbers)


class PersistentKernel:
    def __init__(self, program: Program, counters: cl.Buffer, buffers: int) -> None:
        self.handle = driver.KernelHandle(program, "persistent")
        self._counters, self._buffers = counters, buffers  # an argument does not keep its buffer alive
        self._steps = (-1, -1)
        self.handle.set_buffer(_COUNTERS, counters)
        for index in range(buffers):
            self.handle.set_buffer(_FIRST_BUFFER + index, None)

    def set_table(self, table: cl.Buffer) -> None:
        self.handle.set_buffer(_TABLE, table)
        self._table = table

    def set_buffer(self, index: int, buffer: cl.Buffer) -> None:
        """Weights that were uploaded for other templates may have indices past the kernel's last."""
        if index < self._buffers:
            self.handle.set_buffer(_FIRST_BUFFER + index, buffer)

    def arguments(self, queue: cl.CommandQueue, groups: int, group_size: int) -> tuple[Any, ...]:
        return launch_arguments(queue, self.handle, c_size_t(groups * group_size), group_size)

    def set_steps(self, first: int, last: int) -> None:
        """The next launch runs the table's rows from `first` up to `last`."""
        if (first, last) != self._steps:
            ends = (_FIRST, c_uint(first)), (_LAST, c_uint(last))
            driver.set_arguments([self.handle.argument(*end) for end in ends])
            self._steps = first, last
