"""The plain launcher: one launch for each kernel, which every device can do."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import pyopencl as cl

from clinfer.descriptions import Workload
from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
from clinfer_server.backends.opencl.compiler.template import UNIT, Dispatch, PlanStep
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.device_context import DeviceContext, Program
from clinfer_server.backends.opencl.device.programs import BinaryEdit
from clinfer_server.backends.opencl.launch.launcher import (
    PREAMBLE,
    LauncherFactory,
    SliceUpload,
    enqueue_all,
    enqueue_with_event,
)
from clinfer_server.backends.protocol import Progress

_PACK = 16
_CACHED_SHAPES = 32


def source_of(kernel: Kernel) -> str:
    """The kernel as a program. Offsets and sizes are packed in vectors, so a new shape sets few arguments."""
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
    steps: Sequence[PlanStep],
    progress: Progress | None,
    edit: BinaryEdit | None = None,
) -> LauncherFactory:
    return partial(
        SeparateLauncher, context.build([source_of(kernel) for kernel in kernels], progress, edit), steps
    )


class _DriverCalls(NamedTuple):
    """The driver's calls for one shape: those that set the kernels' offsets and sizes, and the launches."""

    numbers: list[tuple[Any, ...]]
    launches: list[tuple[Any, ...]]


def _driver_calls(
    kernels: Sequence[driver.KernelHandle],
    steps: Sequence[PlanStep],
    queue: cl.CommandQueue,
    *dispatches: Dispatch,
) -> _DriverCalls:
    calls = _DriverCalls([], [])
    for kernel, step, dispatch in zip(kernels, steps, dispatches, strict=True):
        numbers = [*(offset for _, offset in dispatch.locations), *dispatch.sizes]
        for position, first in enumerate(range(0, len(numbers), _PACK), len(dispatch.locations)):
            pack = (ctypes.c_uint * _PACK)(*numbers[first : first + _PACK])
            calls.numbers.append(kernel.argument(position, pack))
        calls.launches.append(
            (*driver.launch_arguments(queue, kernel, dispatch.groups, step.group_size), None)
        )
    return calls


class SeparateLauncher:
    def __init__(
        self, programs: Sequence[Program], steps: Sequence[PlanStep], queue: cl.CommandQueue
    ) -> None:
        self._kernels = [
            driver.KernelHandle(program, step.kernel) for program, step in zip(programs, steps, strict=True)
        ]
        self._driver_calls = lru_cache(_CACHED_SHAPES)(partial(_driver_calls, self._kernels, steps, queue))
        self._arguments_by_buffer: dict[int, list[tuple[driver.KernelHandle, int]]] = {}
        self._launches: list[tuple[Any, ...]] = []

    @property
    def launch_count(self) -> int:
        return len(self._launches)

    def set_shape(self, dispatches: Sequence[Dispatch], workloads: Sequence[Workload]) -> None:
        if not self._arguments_by_buffer:
            for kernel, dispatch in zip(self._kernels, dispatches, strict=True):
                for position, (index, _) in enumerate(dispatch.locations):
                    self._arguments_by_buffer.setdefault(index, []).append((kernel, position))
        numbers, self._launches = self._driver_calls(*dispatches)
        driver.set_arguments(numbers)

    def set_buffer(self, index: int, buffer: cl.Buffer) -> None:
        for kernel, position in self._arguments_by_buffer.get(index, ()):
            kernel.set_buffer(position, buffer)

    def enqueue(self, uploads: Sequence[SliceUpload]) -> None:
        enqueue_all(self._launches)

    def enqueue_timed(self, queue: cl.CommandQueue, uploads: Sequence[SliceUpload]) -> list[cl.Event]:
        return [enqueue_with_event(arguments) for arguments in self.arguments(queue)]

    def arguments(self, queue: cl.CommandQueue) -> list[tuple[Any, ...]]:
        return [(driver.handle(queue), *launch[1:-1]) for launch in self._launches]
