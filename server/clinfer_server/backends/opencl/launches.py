"""Running a template as one launch for each kernel, which every device can do."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import pyopencl as cl

from clinfer.descriptions import Workload
from clinfer_server.backends.opencl import driver
from clinfer_server.backends.opencl.context import Context, Program
from clinfer_server.backends.opencl.kernels.kernel import Kernel
from clinfer_server.backends.opencl.template import UNIT, Call, Step
from clinfer_server.backends.protocol import Progress

PREAMBLE = """\
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
"""


class Launcher(Protocol):
    """One lane's kernel objects for a template."""

    def bind(self, calls: Sequence[Call], workloads: Sequence[Workload]) -> None:
        """Take on a shape. Slots stay where they were pointed."""

    def point(self, slot: int, buffer: cl.Buffer) -> None: ...

    def enqueue(self) -> None: ...

    def enqueue_timed(self, queue: cl.CommandQueue) -> list[cl.Event]:
        """An event for each step."""


Launchers = Callable[[cl.CommandQueue], Launcher]
"""Makes a launcher for a lane's queue."""


def source_of(kernel: Kernel) -> str:
    count = len(kernel.tensors)
    offsets = [f"const uint offset{i}" for i in range(count)]
    parameters = ",\n    ".join([*kernel.declarations[:count], *offsets, *kernel.declarations[count:]])
    moves = "".join(f"    p{i} += (size_t)offset{i} * ({UNIT} / sizeof(*p{i}));\n" for i in range(count))
    return (
        f"{PREAMBLE}{kernel.preamble}__attribute__((reqd_work_group_size({kernel.grid.group_size}, 1, 1)))\n"
        f"kernel void {kernel.name}(\n    {parameters})\n{{\n"
        f"    const uint group = get_group_id(0), item = get_local_id(0), barrier_id = 0;\n"
        f"    {kernel.local_declaration}\n{moves}{kernel.body}\n}}\n"
    )


def build_separately(
    context: Context, kernels: Sequence[Kernel], steps: Sequence[Step], progress: Progress | None
) -> Launchers:
    return partial(
        SeparateLaunches, context.build([source_of(kernel) for kernel in kernels], progress), steps
    )


def set_span(kernel: cl.Kernel, first: int, last: int) -> None:
    """Which steps a kernel that can run many is to run."""
    driver.set_number(kernel, 2, first)
    driver.set_number(kernel, 3, last)


def enqueue_all(launches: Sequence[tuple[Any, ...]]) -> None:
    for arguments in launches:
        if status := driver.enqueue_kernel(*arguments):
            raise driver.failure(status, "launch a kernel")


def enqueue_with_event(arguments: tuple[Any, ...]) -> cl.Event:
    event = ctypes.c_void_p()
    enqueue_all([(*arguments, ctypes.byref(event))])
    return cl.Event.from_int_ptr(event.value or 0, retain=False)


class SeparateLaunches:
    def __init__(self, programs: Sequence[Program], steps: Sequence[Step], queue: cl.CommandQueue) -> None:
        self._steps, self._queue = steps, queue
        self._kernels = [
            cl.Kernel(program, step.kernel) for program, step in zip(programs, steps, strict=True)
        ]
        self._numbers: list[list[int | None]] = [[None] * (len(s.tensors) + len(s.sizes)) for s in steps]
        self._users: dict[int, list[tuple[cl.Kernel, int]]] = {}
        self._groups = [1] * len(steps)
        self._launches: list[tuple[Any, ...]] = []

    def bind(self, calls: Sequence[Call], workloads: Sequence[Workload]) -> None:
        if not self._launches:
            self._prepare(calls)
        for kernel, call, numbers in zip(self._kernels, calls, self._numbers, strict=True):
            for position, number in enumerate([*(offset for _, offset in call.locations), *call.sizes]):
                if numbers[position] != number:
                    driver.set_number(kernel, len(call.locations) + position, number)
                    numbers[position] = number
        self._groups = [call.groups for call in calls]
        for launch, groups, step in zip(self._launches, self._groups, self._steps, strict=True):
            driver.resize(launch, groups * step.group_size)

    def _prepare(self, calls: Sequence[Call]) -> None:
        """What is the same for every shape."""
        for kernel, call in zip(self._kernels, calls, strict=True):
            for position, (slot, _) in enumerate(call.locations):
                self._users.setdefault(slot, []).append((kernel, position))
        self._launches = [(*arguments, None) for arguments in self.arguments(self._queue)]

    def point(self, slot: int, buffer: cl.Buffer) -> None:
        for kernel, position in self._users.get(slot, ()):
            kernel.set_arg(position, buffer)

    def enqueue(self) -> None:
        enqueue_all(self._launches)

    def enqueue_timed(self, queue: cl.CommandQueue) -> list[cl.Event]:
        return [enqueue_with_event(arguments) for arguments in self.arguments(queue)]

    def arguments(self, queue: cl.CommandQueue) -> list[tuple[Any, ...]]:
        launches = zip(self._kernels, self._groups, self._steps, strict=True)
        return [
            driver.launch_arguments(queue, kernel, groups, step.group_size)
            for kernel, groups, step in launches
        ]
