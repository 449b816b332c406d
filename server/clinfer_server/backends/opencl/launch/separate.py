"""The plain launcher: one launch for each kernel, which every device can do."""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from clinfer_server.backends.opencl.compiler.codegen.kernel import KernelText
from clinfer_server.backends.opencl.compiler.size_function import Number
from clinfer_server.backends.opencl.compiler.template import UNIT, Dispatch, PlanLayout, PlanStep
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.device_context import DeviceContext, Program
from clinfer_server.backends.opencl.device.programs import BinaryEdit
from clinfer_server.backends.opencl.launch.launcher import (
    PREAMBLE,
    LauncherFactory,
    SliceUpload,
    enqueue_all,
    enqueue_with_event,
    launch_arguments,
)
from clinfer_server.backends.opencl.launch.table import Table
from clinfer_server.backends.protocol import Progress

_PACK = 16


def source_of(kernel: KernelText) -> str:
    """The kernel as a program. Offsets and sizes are packed in vectors, so a new shape sets few arguments."""
    count = kernel.tensor_count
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
        f"{PREAMBLE}{kernel.preamble}__attribute__((reqd_work_group_size({kernel.group_size}, 1, 1)))\n"
        f"kernel void {kernel.name}(\n    {parameters})\n{{\n{opening}{kernel.body}\n}}\n"
    )


def build_separately(
    context: DeviceContext,
    kernels: Sequence[KernelText],
    steps: Sequence[PlanStep],
    progress: Progress | None,
    edit: BinaryEdit | None = None,
) -> LauncherFactory:
    return partial(
        SeparateLauncher, context.build([source_of(kernel) for kernel in kernels], progress, edit), steps
    )


class SeparateLauncher:
    """Its calls to the driver are prepared once. They point into tables, which a new shape fills in."""

    def __init__(
        self,
        programs: Sequence[Program],
        steps: Sequence[PlanStep],
        queue: cl.CommandQueue,
        dispatches: Sequence[Dispatch],
    ) -> None:
        self._kernels = [
            driver.KernelHandle(program, step.kernel) for program, step in zip(programs, steps, strict=True)
        ]
        self._arguments_by_buffer: dict[int, list[tuple[driver.KernelHandle, int]]] = {}
        numbers: list[Number] = []
        packs: list[tuple[driver.KernelHandle, int]] = []
        for kernel, (locations, sizes, _) in zip(self._kernels, dispatches, strict=True):
            for position, (index, _) in enumerate(locations):
                self._arguments_by_buffer.setdefault(index, []).append((kernel, position))
            numbers += [*(offset for _, offset in locations), *sizes]
            numbers += [0] * (-len(numbers) % _PACK)
            packs += [(kernel, len(locations) + i) for i in range(len(numbers) // _PACK - len(packs))]
        self._numbers = Table(numbers)
        calls = [
            kernel.argument(position, (ctypes.c_uint * _PACK).from_buffer(pack.data))
            for (kernel, position), pack in zip(packs, self._numbers.values.reshape(-1, _PACK), strict=True)
        ]
        driver.set_arguments(calls)
        self._open_packs = [calls[pack] for pack in np.unique(self._numbers.open_places // _PACK)]

        self._groups = Table([dispatch.groups for dispatch in dispatches])
        self._group_sizes = np.array([step.group_size for step in steps], ctypes.c_size_t)
        self._items = np.zeros_like(self._group_sizes)
        items = (ctypes.c_size_t.from_buffer(each) for each in self._items.reshape(-1, 1))
        self._launches = [
            (*launch_arguments(queue, kernel, count, step.group_size), None)
            for kernel, count, step in zip(self._kernels, items, steps, strict=True)
        ]

    @property
    def launch_count(self) -> int:
        return len(self._launches)

    def set_shape(self, layout: PlanLayout) -> None:
        np.multiply(self._groups.fill(layout.numbers), self._group_sizes, out=self._items)
        self._numbers.fill(layout.numbers)
        driver.set_arguments(self._open_packs)

    def set_buffer(self, index: int, buffer: cl.Buffer) -> None:
        for kernel, position in self._arguments_by_buffer.get(index, ()):
            kernel.set_buffer(position, buffer)

    def enqueue(self, uploads: Sequence[SliceUpload]) -> None:
        enqueue_all(self._launches)

    def enqueue_timed(self, queue: cl.CommandQueue, uploads: Sequence[SliceUpload]) -> list[cl.Event]:
        return [enqueue_with_event(arguments) for arguments in self.arguments(queue)]

    def arguments(self, queue: cl.CommandQueue) -> list[tuple[Any, ...]]:
        return [(driver.handle(queue), *launch[1:-1]) for launch in self._launches]
