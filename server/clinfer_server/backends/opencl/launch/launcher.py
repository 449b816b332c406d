"""What every way of launching a template offers, and what they share."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import pyopencl as cl

from clinfer.descriptions import Workload
from clinfer_server.backends.opencl.compiler.template import Dispatch
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.device_context import DeviceContext

PREAMBLE = """\
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
"""


class Launcher(Protocol):
    """One lane's kernel objects for a template."""

    @property
    def launch_count(self) -> int:
        """How many kernel launches `enqueue` makes for the bound shape."""

    def bind(self, dispatches: Sequence[Dispatch], workloads: Sequence[Workload]) -> None:
        """Take on a shape. Slots stay where they were pointed."""

    def point(self, slot: int, buffer: cl.Buffer) -> None: ...

    def enqueue(self) -> None: ...

    def enqueue_timed(self, queue: cl.CommandQueue) -> list[cl.Event]:
        """An event for each step."""


Launchers = Callable[[cl.CommandQueue], Launcher]
"""Makes a launcher for a lane's queue."""


class Built(NamedTuple):
    """A template's programs, ready to launch."""

    context: DeviceContext
    launchers: Launchers


def enqueue_all(launches: Sequence[tuple[Any, ...]]) -> None:
    for arguments in launches:
        if status := driver.enqueue_kernel(*arguments):
            raise driver.failure(status, "launch a kernel")


def enqueue_with_event(arguments: tuple[Any, ...]) -> cl.Event:
    event = ctypes.c_void_p()
    enqueue_all([(*arguments, ctypes.byref(event))])
    return driver.adopted(event)
