"""Running a template as one launch for each kernel, which every device can do."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import pyopencl as cl

from clinfer.descriptions import Workload
from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
from clinfer_server.backends.opencl.compiler.template import UNIT, Dispatch, Step
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.device_context import DeviceContext, Program
from clinfer_server.backends.opencl.device.programs import Edit
from clinfer_server.backends.opencl.launch.launcher import (
    PREAMBLE,
    Launchers,
    enqueue_all,
    enqueue_with_event,
)
from clinfer_server.backends.protocol import Progress

_PACK = 16
_READY_SHAPES = 32


def source_of(kernel: Kernel) -> str:
    """Offsets and sizes come sixteen to an argument, so that a change of shape has few to set."""
    count = len(kernel.tensors)
    numbers = [*(f"const uint offset{i}" for i in range(count)), *kernel.declarations[count:]]
    packs = [f"const uint{_PACK} numbers{i}" for i in range(-(-len(numbers) // _PACK))]
    parameters = ",\n    ".join([*kernel.declarations[:count], *packs])
    lines = [
        "const uint group = get_group_id(0), item = get_local_id(0), barrier_id = 0;",
        kernel.local_declaration,
        *(f"{number} = numbers{i // _PACK}.s{i % _PACK:x};" for i, number in enumerate(numbers)),
        *(f"p{i} += (size_t)offset{i} * ({UNIT} / sizeof(*p{i}));" for i in range(count)),
    ]
    opening = "".join(f"    {line}\n" for line in lines)
    return (
        f"{PREAMBLE}{kernel.preamble}__attribute__((reqd_work_group_size({kernel.grid.group_size}, 1, 1)))\n"
        f"kernel void {kernel.name}(\n    {parameters})\n{{\n{opening}{kernel.body}\n}}\n"
    )


def build_separately(
    context: DeviceContext,
    kernels: Sequence[Kernel],
    steps: Sequence[Step],
    progress: Progress | None,
    edit: Edit | None = None,
) -> Launchers:
    return partial(
        SeparateLaunches, context.build([source_of(kernel) for kernel in kernels], progress, edit), steps
    )


class _Ready(NamedTuple):
    """The driver's calls for one shape: those that set the kernels' numbers, and the launches."""

    numbers: list[tuple[Any, ...]]
    launches: list[tuple[Any, ...]]


def _ready(
    kernels: Sequence[driver.Kernel], steps: Sequence[Step], queue: cl.CommandQueue, *dispatches: Dispatch
) -> _Ready:
    ready = _Ready([], [])
    for kernel, step, dispatch in zip(kernels, steps, dispatches, strict=True):
        numbers = [*(offset for _, offset in dispatch.locations), *dispatch.sizes]
        for position, first in enumerate(range(0, len(numbers), _PACK), len(dispatch.locations)):
            pack = (ctypes.c_uint * _PACK)(*numbers[first : first + _PACK])
            ready.numbers.append(kernel.argument(position, pack))
        ready.launches.append(
            (*driver.launch_arguments(queue, kernel, dispatch.groups, step.group_size), None)
        )
    return ready


class SeparateLaunches:
    def __init__(self, programs: Sequence[Program], steps: Sequence[Step], queue: cl.CommandQueue) -> None:
        self._kernels = [
            driver.Kernel(program, step.kernel) for program, step in zip(programs, steps, strict=True)
        ]
        self._ready = lru_cache(_READY_SHAPES)(partial(_ready, self._kernels, steps, queue))
        self._users: dict[int, list[tuple[driver.Kernel, int]]] = {}
        self._launches: list[tuple[Any, ...]] = []

    @property
    def launch_count(self) -> int:
        return len(self._launches)

    def bind(self, dispatches: Sequence[Dispatch], workloads: Sequence[Workload]) -> None:
        if not self._users:
            for kernel, dispatch in zip(self._kernels, dispatches, strict=True):
                for position, (slot, _) in enumerate(dispatch.locations):
                    self._users.setdefault(slot, []).append((kernel, position))
        numbers, self._launches = self._ready(*dispatches)
        driver.set_arguments(numbers)

    def point(self, slot: int, buffer: cl.Buffer) -> None:
        for kernel, position in self._users.get(slot, ()):
            kernel.point(position, buffer)

    def enqueue(self) -> None:
        enqueue_all(self._launches)

    def enqueue_timed(self, queue: cl.CommandQueue) -> list[cl.Event]:
        return [enqueue_with_event(arguments) for arguments in self.arguments(queue)]

    def arguments(self, queue: cl.CommandQueue) -> list[tuple[Any, ...]]:
        return [(driver.handle(queue), *launch[1:-1]) for launch in self._launches]
