"""A kernel that runs many steps in one launch, as a table lists them. Chains and relays are such kernels."""

from collections.abc import Sequence
from ctypes import c_uint

import numpy as np
import pyopencl as cl

from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.device_context import DeviceContext, Program

_TABLE, _COUNTERS, _FIRST, _LAST, _FIRST_BUFFER = range(5)


def buffer_parameters(count: int) -> str:
    return ", ".join(f"global char* buffer{i}" for i in range(count))


def buffer_of(context: DeviceContext, numbers: Sequence[int]) -> cl.Buffer:
    return cl.Buffer(context.handle, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.array(numbers, np.uint32))


class TableKernel:
    def __init__(self, program: Program, name: str, counters: cl.Buffer, buffers: int) -> None:
        self.handle = driver.Kernel(program, name)
        self._counters, self._buffers = counters, buffers  # an argument does not keep its buffer alive
        self._span = (-1, -1)
        self.handle.point(_COUNTERS, counters)
        for slot in range(buffers):
            self.handle.point(_FIRST_BUFFER + slot, None)

    def follow(self, table: cl.Buffer) -> None:
        self.handle.point(_TABLE, table)
        self._table = table

    def point(self, slot: int, buffer: cl.Buffer) -> None:
        """Weights that came later, for other templates, may lie past the kernel's last slot."""
        if slot < self._buffers:
            self.handle.point(_FIRST_BUFFER + slot, buffer)

    def span(self, first: int, last: int) -> None:
        """Which of the table's rows the next launch runs."""
        if (first, last) != self._span:
            ends = (_FIRST, c_uint(first)), (_LAST, c_uint(last))
            driver.set_arguments([self.handle.argument(*end) for end in ends])
            self._span = first, last
