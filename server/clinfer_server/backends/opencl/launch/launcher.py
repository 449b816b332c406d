"""The launcher interface, which enqueues a template's kernels, and helpers for its implementations."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import pyopencl as cl

from clinfer_server.backends.opencl.compiler.template import Dispatch, PlanLayout
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.buffers import Memory
from clinfer_server.backends.opencl.device.device_context import DeviceContext

PREAMBLE = """\
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
"""

StepEvents: TypeAlias = cl.Event | Sequence[cl.Event]
"""The event of a step's launch, or those of its ranges of groups."""


class SliceUpload(NamedTuple):
    """A batch slice's buffer, and the event of its upload."""

    memory: Memory
    event: cl.Event


class Launcher(Protocol):
    """One execution context's kernel objects for a template."""

    @property
    def launch_count(self) -> int:
        """How many kernel launches `enqueue` makes for the current shape."""

    def set_shape(self, layout: PlanLayout) -> None:
        """Set the offsets, sizes and grids for one set of shapes. Buffers stay as they were set."""

    def set_buffer(self, index: int, buffer: cl.Buffer) -> None: ...

    def enqueue(self, uploads: Sequence[SliceUpload]) -> None:
        """`uploads` are the batch slices of the input, if the template has it in slices."""

    def enqueue_timed(self, queue: cl.CommandQueue, uploads: Sequence[SliceUpload]) -> Sequence[StepEvents]:
        """Enqueue each step by itself, and return their events."""


LauncherFactory = Callable[[cl.CommandQueue, Sequence[Dispatch]], Launcher]
"""Makes a launcher for an execution context's queue, given each of its steps' arguments."""


class Built(NamedTuple):
    """A template's compiled programs, and the device that they were compiled for."""

    context: DeviceContext
    launchers: LauncherFactory


def launch_arguments(
    queue: cl.CommandQueue,
    kernel: driver.KernelHandle,
    items: ctypes.c_size_t,
    group_size: int,
    first_item: int = 0,
) -> tuple[Any, ...]:
    """The arguments of `enqueue_kernel` but its last, which receives the event. Each launch reads `items`."""
    sizes = ctypes.byref(items), ctypes.byref(ctypes.c_size_t(group_size))
    offset = ctypes.byref(ctypes.c_size_t(first_item)) if first_item else None
    return (driver.handle(queue), driver.handle(kernel), 1, offset, *sizes, 0, None)


def enqueue_all(launches: Sequence[tuple[Any, ...]]) -> None:
    for arguments in launches:
        if status := driver.enqueue_kernel(*arguments):
            raise driver.failure(status, "launch a kernel")


def enqueue_with_event(arguments: tuple[Any, ...]) -> cl.Event:
    event = ctypes.c_void_p()
    enqueue_all([(*arguments, ctypes.byref(event))])
    return driver.owned_event(event)
