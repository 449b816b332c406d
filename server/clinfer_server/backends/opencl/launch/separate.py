"""The plain launcher: one launch for each kernel, which every device can do."""

import ctypes
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pyopencl as cl

from clinfer_server.backends.opencl.compiler.codegen.kernel import KernelText
from clinfer_server.backends.opencl.compiler.size_function import Number
from clinfer_server.backends.opencl.compiler.template import Dispatch, PlanLayout, PlanStep
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.device_context import DeviceContext, Program
from clinfer_server.backends.opencl.device.programs import BinaryEdit
from clinfer_server.backends.opencl.launch.launcher import (
    LauncherFactory,
    SliceUpload,
    StepEvents,
    enqueue_all,
    enqueue_with_event,
    launch_arguments,
)
from clinfer_server.backends.opencl.launch.program import PACK, source_of
from clinfer_server.backends.opencl.launch.ranges import GroupRange, Pacer
from clinfer_server.backends.opencl.launch.table import Table
from clinfer_server.backends.opencl.launch.trial import build_and_try
from clinfer_server.backends.protocol import Progress


def build_separately(
    context: DeviceContext,
    kernels: Sequence[KernelText],
    steps: Sequence[PlanStep],
    progress: Progress | None,
    edit: BinaryEdit | None = None,
) -> LauncherFactory:
    if any(kernel.launching.has_trial for kernel in kernels):
        programs, sizes = zip(*build_and_try(context, kernels, progress), strict=True)
    else:
        programs = tuple(context.build([source_of(kernel) for kernel in kernels], progress, edit))
        sizes = tuple(kernel.group_size for kernel in kernels)
    if any(kernel.launching.pace for kernel in kernels):
        return partial(_PacedLauncher, Pacer(kernels, sizes), programs, steps, local_sizes=sizes)
    return partial(SeparateLauncher, programs, steps, local_sizes=sizes)


class SeparateLauncher:
    """Its calls to the driver are prepared once. They point into tables, which a new shape fills in."""

    def __init__(
        self,
        programs: Sequence[Program],
        steps: Sequence[PlanStep],
        queue: cl.CommandQueue,
        dispatches: Sequence[Dispatch],
        local_sizes: Sequence[int] = (),
    ) -> None:
        """`local_sizes` are the sizes of the work-groups to launch, if not the steps' own."""
        self._local_sizes = local_sizes or [step.group_size for step in steps]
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
            numbers += [0] * (-len(numbers) % PACK)
            packs += [(kernel, len(locations) + i) for i in range(len(numbers) // PACK - len(packs))]
        self._numbers = Table(numbers)
        calls = [
            kernel.argument(position, (ctypes.c_uint * PACK).from_buffer(pack.data))
            for (kernel, position), pack in zip(packs, self._numbers.values.reshape(-1, PACK), strict=True)
        ]
        driver.set_arguments(calls)
        self._open_packs = [calls[pack] for pack in np.unique(self._numbers.open_places // PACK)]

        self._groups = Table([dispatch.groups for dispatch in dispatches])
        self._group_sizes = np.array([step.group_size for step in steps], ctypes.c_size_t)
        self._items = np.zeros_like(self._group_sizes)
        items = (ctypes.c_size_t.from_buffer(each) for each in self._items.reshape(-1, 1))
        self._launches = self._every_launch = [
            (*launch_arguments(queue, kernel, count, size), None)
            for kernel, count, size in zip(self._kernels, items, self._local_sizes, strict=True)
        ]

    @property
    def launch_count(self) -> int:
        return len(self._launches)

    @property
    def has_work(self) -> list[bool]:
        """For each step, whether the current shape gives it any groups."""
        return list(map(bool, self._items.tolist()))

    def set_shape(self, layout: PlanLayout) -> None:
        np.multiply(self._groups.fill(layout.numbers), self._group_sizes, out=self._items)
        self._numbers.fill(layout.numbers)
        driver.set_arguments(self._open_packs)
        if layout.may_skip:
            self._launches = list(compress(self._every_launch, self.has_work))

    def set_buffer(self, index: int, buffer: cl.Buffer) -> None:
        for kernel, position in self._arguments_by_buffer.get(index, ()):
            kernel.set_buffer(position, buffer)

    def enqueue(self, uploads: Sequence[SliceUpload]) -> None:
        enqueue_all(self._launches)

    def enqueue_timed(self, queue: cl.CommandQueue, uploads: Sequence[SliceUpload]) -> Sequence[StepEvents]:
        steps = zip(self.arguments(queue), self._items, strict=True)
        return [enqueue_with_event(each) if items else cl.enqueue_marker(queue) for each, items in steps]

    def arguments(self, queue: cl.CommandQueue) -> list[tuple[Any, ...]]:
        return [(driver.handle(queue), *launch[1:-1]) for launch in self._every_launch]


class _PacedLauncher(SeparateLauncher):
    """For a device with a job timeout. A shape with little work is launched as on any other."""

    def __init__(
        self,
        pacer: Pacer,
        programs: Sequence[Program],
        steps: Sequence[PlanStep],
        queue: cl.CommandQueue,
        dispatches: Sequence[Dispatch],
        local_sizes: Sequence[int],
    ) -> None:
        super().__init__(programs, steps, queue, dispatches, local_sizes)
        self._pacer, self._queue = pacer, queue
        self._positions = [step.position for step in steps]
        self._follows_others = self._positions[0] > 0
        """Those of an earlier batch slice, whose time its pacer does not know."""
        self._ranges: list[GroupRange] | None = None

    @property
    def launch_count(self) -> int:
        return len(self._ranges or self._launches)

    def set_shape(self, layout: PlanLayout) -> None:
        super().set_shape(layout)
        work = layout.workloads.flops_and_bytes()[self._positions].sum(axis=1)
        self._ranges = self._pacer.ranges(self._groups.values, work)

    def enqueue(self, uploads: Sequence[SliceUpload]) -> None:
        _flush_if(self._follows_others, self._queue)
        if self._ranges is None:
            super().enqueue(uploads)
        for each in self._ranges or ():
            enqueue_all([(*self._begin(self._queue, each), None)])

    def enqueue_timed(self, queue: cl.CommandQueue, uploads: Sequence[SliceUpload]) -> Sequence[StepEvents]:
        _flush_if(self._follows_others, queue)
        if self._ranges is None:
            return super().enqueue_timed(queue, uploads)
        events: list[list[cl.Event]] = [[] for _ in self._kernels]
        for each in self._ranges:
            events[each.step].append(enqueue_with_event(self._begin(queue, each)))
        return [each or cl.enqueue_marker(queue) for each in events]

    def _begin(self, queue: cl.CommandQueue, groups: GroupRange) -> tuple[Any, ...]:
        """Flush if the range starts a submission, and give the arguments of its launch."""
        _flush_if(groups.flushes_first, queue)
        step = groups.step
        size = int(self._group_sizes[step])
        items = ctypes.c_size_t(groups.groups * size)
        return launch_arguments(
            queue, self._kernels[step], items, self._local_sizes[step], groups.first * size
        )


def _flush_if(is_due: bool, queue: cl.CommandQueue) -> None:
    if is_due and (status := driver.flush(driver.handle(queue))):
        raise driver.failure(status, "submit kernels")
