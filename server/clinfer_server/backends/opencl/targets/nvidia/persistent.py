"""Hopper's persistent kernel, which runs consecutive small kernels in one launch, and its launcher.

A launch costs the host 6 to 10 microseconds, which at batch 1 is longer than most kernels take.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from clinfer.descriptions import Workload
from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.codegen.kernel import KernelText
from clinfer_server.backends.opencl.compiler.costs import Rates
from clinfer_server.backends.opencl.compiler.size_function import Number
from clinfer_server.backends.opencl.compiler.template import UNIT, Dispatch, PlanLayout, PlanStep
from clinfer_server.backends.opencl.device.device_context import DeviceContext, Program
from clinfer_server.backends.opencl.launch.launcher import (
    PREAMBLE,
    LauncherFactory,
    SliceUpload,
    enqueue_all,
    enqueue_with_event,
)
from clinfer_server.backends.opencl.launch.persistent import PersistentKernel, buffer_of, buffer_parameters
from clinfer_server.backends.opencl.launch.program import source_of
from clinfer_server.backends.opencl.launch.separate import SeparateLauncher
from clinfer_server.backends.opencl.targets.nvidia import hopper
from clinfer_server.backends.protocol import Progress

_BARRIERS = 15
_MOST_BUFFERS = 16
_TABLE_BYTES = 16 << 10
_SHORTEST_SEGMENT = 3
_MOST_ROUNDS = 3
_MOST_PREFETCHED = 12 << 20
"""Larger weights are an embedding that is read in part, or would push the current step out of the cache."""
_COUNTER_WORDS = 96
_PRELUDE = """\
#define barrier(_) __asm__ volatile("bar.sync %0, %1;" :: "r"(barrier_id), "r"(items) : "memory")
// Keeps the compiler from working out every kernel's indices at the start, and running out of registers.
#define OPAQUE(x) __asm__ volatile("" : "+r"(x))
"""


class PersistentStep(NamedTuple):
    """A step in the persistent kernel: its kernel's number, and the next step's argument to prefetch."""

    number: int
    next_weights: int
    next_bytes: int


def _largest_weights(kernels: Sequence[KernelText]) -> tuple[int, int]:
    sizes = (each for kernel in kernels for each in enumerate(kernel.weight_bytes))
    return max(
        (each for each in sizes if each[1] <= _MOST_PREFETCHED), key=lambda each: each[1], default=(0, 0)
    )


def _concurrent_groups(kernel: KernelText) -> int:
    """How many of the kernel's work-groups fit in one of the persistent kernel's."""
    return min(
        hopper.PERSISTENT_ITEMS // kernel.group_size,
        _BARRIERS,
        hopper.LOCAL_MEMORY // max(_footprint(kernel), 1),
    )


def _footprint(kernel: KernelText) -> int:
    return -(-kernel.local_bytes // hopper.ALIGNMENT) * hopper.ALIGNMENT


def _is_small(kernel: KernelText, units: int) -> bool:
    if (
        kernel.size_count
        or (groups := kernel.groups) is None
        or kernel.registers > hopper.PERSISTENT_REGISTERS
    ):
        return False
    return groups <= units * _concurrent_groups(kernel) * (1 if kernel.local_bytes > 8192 else _MOST_ROUNDS)


def is_launch_bound(workloads: Sequence[Workload], rates: Rates) -> bool:
    """Whether the mean kernel is over before the next can be launched. Only then do fewer launches pay."""
    return sum(rates.seconds(each.bytes, each.flops) for each in workloads) < rates.launch_seconds * len(
        workloads
    )


def build_hopper_persistent(
    context: DeviceContext,
    kernels: Sequence[KernelText],
    steps: Sequence[PlanStep],
    buffer_count: int,
    progress: Progress | None,
) -> LauncherFactory | None:
    """None if the kernels gain nothing from it."""
    units = context.device.handle.max_compute_units
    by_size = itertools.groupby(range(len(kernels)), lambda step: _is_small(kernels[step], units))
    segments = [
        segment for is_small, each in by_size if is_small and len(segment := list(each)) >= _SHORTEST_SEGMENT
    ]
    members = [kernels[step] for segment in segments for step in segment]
    if (
        not segments
        or buffer_count > _MOST_BUFFERS
        or sum(24 + 8 * kernel.tensor_count for kernel in members) > _TABLE_BYTES
    ):
        return None
    distinct = {kernel.name: kernel for kernel in members}
    entries = {
        step: PersistentStep(
            list(distinct).index(kernels[step].name), *_largest_weights(kernels[step + 1 : step + 2])
        )
        for segment in segments
        for step in segment
    }
    others = [step for step in range(len(kernels)) if step not in entries]
    source = _source(
        list(distinct.values()), len(members), sum(1 + kernel.tensor_count for kernel in members)
    )
    persistent, *programs = context.build(
        [source, *(source_of(kernels[step]) for step in others)], progress, hopper.edit_ptx
    )
    separate = partial(SeparateLauncher, programs, [steps[step] for step in others])
    return partial(HopperPersistentLauncher, context, persistent, segments, entries, separate)


def _source(kernels: Sequence[KernelText], steps: int, arguments: int) -> str:
    """Work-groups that run concurrently each have a barrier and a part of local memory of their own."""
    text = [PREAMBLE, _PRELUDE]
    cases = []
    for number, kernel in enumerate(kernels):
        size, concurrent = kernel.group_size, _concurrent_groups(kernel)
        fixed = ["const uint group", "const uint item", "const uint barrier_id", "local uint4* shared"]
        parameters = ",\n    ".join([*fixed, *kernel.declarations])
        text.append(f"__attribute__((always_inline)) static void {kernel.name}(\n    {parameters})")
        text.append(f"{{\n    const uint items = {size};\n{kernel.body}\n    barrier(0);\n}}\n")
        tensors = ", ".join(f"(global void*)at[{i}]" for i in range(kernel.tensor_count))
        own = f"group, item % {size}, 1 + part, shared + part * {_footprint(kernel) // 16}"
        cases += [
            f"    case {number}:",
            '        _Pragma("unroll 1")',
            f"        for (uint part = item / {size}, group = chunk + part * chunks;"
            f" part < {concurrent} && group < row.y; group += {concurrent} * chunks) {{",
            "            OPAQUE(item);",
            f"            {kernel.name}({own}, {tensors});",
            "        }",
            "        break;",
        ]
    shared = max(hopper.ALIGNMENT, *(_footprint(kernel) * _concurrent_groups(kernel) for kernel in kernels))
    definitions = {
        "ITEMS": hopper.PERSISTENT_ITEMS,
        "UNIT": UNIT,
        "STEPS": steps,
        "ARGUMENTS": arguments,
        "BUFFER_COUNT": _MOST_BUFFERS,
        "BUFFER_PARAMETERS": buffer_parameters(_MOST_BUFFERS),
        "STORE_BUFFERS": " ".join(f"buffers[{i}] = (ulong)buffer{i};" for i in range(_MOST_BUFFERS)),
        "DECLARE_SHARED": hopper.large_local_memory("shared", shared),
    }
    text += [
        "#undef barrier",
        "__attribute__((always_inline))",
        "static void run_chunk(",
        "    uint4 row, uint chunk, uint chunks, uint item, local const ulong* at, local uint4* shared)",
        "{\n    switch (row.x) {",
        *cases,
        "    }\n}",
        *(f"#define {name} {value}" for name, value in definitions.items()),
        files(__package__).joinpath("persistent.cl").read_text(),
    ]
    return "\n".join(text)


def _table(entries: dict[int, PersistentStep], dispatches: Sequence[Dispatch], units: int) -> Array:
    rows: list[int] = []
    arguments: list[Number] = []
    for step, entry in entries.items():
        locations, _, groups = dispatches[step]
        assert isinstance(groups, int)
        share = entry.next_bytes // min(groups, units) // UNIT * UNIT
        prefetched = dispatches[step + 1].locations[entry.next_weights] if share else locations[0]
        rows += [entry.number, groups, len(arguments) // 2, share]
        arguments += itertools.chain(prefetched, *locations)
    return np.array([*rows, *arguments], np.uint32)


class HopperPersistentLauncher:
    """`segments` are the consecutive steps that share a launch; `separate` launches the other steps.

    Its template has fixed sizes, so the table is made once.
    """

    def __init__(
        self,
        context: DeviceContext,
        program: Program,
        segments: Sequence[Sequence[int]],
        entries: dict[int, PersistentStep],
        separate: Callable[[cl.CommandQueue, Sequence[Dispatch]], SeparateLauncher],
        queue: cl.CommandQueue,
        dispatches: Sequence[Dispatch],
    ) -> None:
        self._separate = separate(
            queue, [each for step, each in enumerate(dispatches) if step not in entries]
        )
        self._units = context.device.handle.max_compute_units
        self._rows = {step: row for row, step in enumerate(entries)}
        new_kernel = partial(
            PersistentKernel, program, buffer_of(context, np.zeros(_COUNTER_WORDS, np.uint32))
        )
        self._kernels = {segment[0]: new_kernel(_MOST_BUFFERS) for segment in segments}
        for segment in segments:
            self._kernels[segment[0]].set_steps(self._rows[segment[0]], self._rows[segment[-1]] + 1)
        self._timed = new_kernel(_MOST_BUFFERS)
        table = buffer_of(context, _table(entries, dispatches, self._units))
        for kernel in (*self._kernels.values(), self._timed):
            kernel.set_table(table)
        self._steps = range(len(dispatches))
        self._launches: list[tuple[Any, ...]] = []
        others = iter(self._separate.arguments(queue))
        for step in self._steps:
            if step in self._kernels:
                self._launches.append((*self._arguments(queue, self._kernels[step]), None))
            elif step not in entries:
                self._launches.append((*next(others), None))

    @property
    def launch_count(self) -> int:
        return len(self._launches)

    def set_shape(self, layout: PlanLayout) -> None:
        self._separate.set_shape(layout)

    def set_buffer(self, index: int, buffer: cl.Buffer) -> None:
        self._separate.set_buffer(index, buffer)
        for kernel in (*self._kernels.values(), self._timed):
            kernel.set_buffer(index, buffer)

    def enqueue(self, uploads: Sequence[SliceUpload]) -> None:
        enqueue_all(self._launches)

    def enqueue_timed(self, queue: cl.CommandQueue, uploads: Sequence[SliceUpload]) -> list[cl.Event]:
        others, events = iter(self._separate.arguments(queue)), []
        for step in self._steps:
            if step in self._rows:
                self._timed.set_steps(self._rows[step], self._rows[step] + 1)
                events.append(enqueue_with_event(self._arguments(queue, self._timed)))
            else:
                events.append(enqueue_with_event(next(others)))
        return events

    def _arguments(self, queue: cl.CommandQueue, kernel: PersistentKernel) -> tuple[Any, ...]:
        return kernel.arguments(queue, self._units, hopper.PERSISTENT_ITEMS)
