"""Hopper's persistent kernel, which runs consecutive small kernels in one launch, and its launcher.

A launch costs the host 6 to 10 microseconds, which at batch 1 is longer than most kernels take.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from clinfer_server.backends.opencl.compiler.codegen.kernel import KernelText
from clinfer_server.backends.opencl.compiler.costs import Rates
from clinfer_server.backends.opencl.compiler.size_function import Number
from clinfer_server.backends.opencl.compiler.template import UNIT, Dispatch, PlanLayout, PlanStep
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.buffers import Memory, Transfer, transfer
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
from clinfer_server.backends.opencl.launch.table import Table
from clinfer_server.backends.opencl.targets.nvidia import hopper
from clinfer_server.backends.opencl.targets.nvidia.mma import WARP
from clinfer_server.backends.protocol import Progress

_BARRIERS = 15
_BUFFER_COUNTS = (16, 160)
"""The parameters that a program may have for buffers. A decoder has two for each of its caches."""
_MOST_STEPS, _MOST_ARGUMENTS = 256, 1536
"""Of one launch, which copies its part of the table to 16 KB of local memory."""
_NO_BUFFER = 2**32 - 1
"""In the table, an argument with this buffer is a size."""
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
    """Judged by the example's sizes. Larger ones only take more rounds, until they get a template."""
    concurrent = _concurrent_groups(kernel)
    fits = concurrent and kernel.registers <= hopper.PERSISTENT_REGISTERS and kernel.group_size % WARP == 0
    rounds = 1 if kernel.local_bytes > 8192 else _MOST_ROUNDS
    return bool(fits) and kernel.example_groups <= units * concurrent * rounds


def _argument_count(kernel: KernelText) -> int:
    """The first argument is what the step prefetches."""
    return 1 + kernel.tensor_count + kernel.size_count


def _segments(kernels: Sequence[KernelText], units: int) -> Iterator[list[int]]:
    """Consecutive small steps, as many as have room for their part of the table."""
    segment: list[int] = []
    room = _MOST_ARGUMENTS
    for step, kernel in enumerate(kernels):
        needed = _argument_count(kernel)
        is_member = _is_small(kernel, units) and needed <= _MOST_ARGUMENTS and not kernel.preamble
        if not is_member or needed > room or len(segment) == _MOST_STEPS:
            yield segment
            segment, room = [], _MOST_ARGUMENTS
        if is_member:
            segment.append(step)
            room -= needed
    yield segment


def is_launch_bound(work: Sequence[tuple[int, int]], rates: Rates) -> bool:
    """Whether the mean kernel is over before the next can be launched. Only then do fewer launches pay."""
    return sum(itertools.starmap(rates.seconds, work)) < rates.launch_seconds * len(work)


def build_hopper_persistent(
    context: DeviceContext,
    kernels: Sequence[KernelText],
    steps: Sequence[PlanStep],
    buffer_count: int,
    progress: Progress | None,
) -> LauncherFactory | None:
    """None if the kernels gain nothing from it."""
    units = context.device.handle.max_compute_units
    segments = [segment for segment in _segments(kernels, units) if len(segment) >= _SHORTEST_SEGMENT]
    buffers = next((count for count in _BUFFER_COUNTS if buffer_count <= count), None)
    if not (segments and buffers):
        return None
    members = [kernels[step] for segment in segments for step in segment]
    distinct = {kernel.name: kernel for kernel in members}
    entries = {
        step: PersistentStep(
            list(distinct).index(kernels[step].name), *_largest_weights(kernels[step + 1 : step + 2])
        )
        for segment in segments
        for step in segment
    }
    others = [step for step in range(len(kernels)) if step not in entries]
    arguments = max(sum(_argument_count(kernels[step]) for step in segment) for segment in segments)
    source = _source(list(distinct.values()), max(map(len, segments)), arguments, buffers)
    persistent, *programs = context.build(
        [source, *(source_of(kernels[step]) for step in others)], progress, hopper.edit_ptx
    )
    separate = partial(SeparateLauncher, programs, [steps[step] for step in others])
    return partial(HopperPersistentLauncher, context, persistent, buffers, segments, entries, separate)


def _source(kernels: Sequence[KernelText], steps: int, arguments: int, buffers: int) -> str:
    """Work-groups that run concurrently each have a barrier and a part of local memory of their own.

    `steps` and `arguments` are the most that one launch has.
    """
    text = [PREAMBLE, _PRELUDE]
    cases = []
    for number, kernel in enumerate(kernels):
        size, concurrent = kernel.group_size, _concurrent_groups(kernel)
        fixed = ["const uint group", "const uint item", "const uint barrier_id", "local uint4* shared"]
        parameters = ",\n    ".join([*fixed, *kernel.declarations])
        text.append(f"__attribute__((always_inline)) static void {kernel.name}(\n    {parameters})")
        text.append(f"{{\n    const uint items = {size};\n{kernel.body}\n    barrier(0);\n}}\n")
        types = ["global void*"] * kernel.tensor_count + ["uint"] * kernel.size_count
        given = ", ".join(f"({each})at[{i}]" for i, each in enumerate(types))
        own = f"group, item % {size}, 1 + part, shared + part * {_footprint(kernel) // 16}"
        cases += [
            f"    case {number}:",
            '        _Pragma("unroll 1")',
            f"        for (uint part = item / {size}, group = chunk + part * chunks;"
            f" part < {concurrent} && group < row.y; group += {concurrent} * chunks) {{",
            "            OPAQUE(item);",
            f"            {kernel.name}({own}, {given});",
            "        }",
            "        break;",
        ]
    shared = max(hopper.ALIGNMENT, *(_footprint(kernel) * _concurrent_groups(kernel) for kernel in kernels))
    definitions = {
        "ITEMS": hopper.PERSISTENT_ITEMS,
        "UNIT": UNIT,
        "STEPS": steps,
        "ARGUMENTS": arguments,
        "NO_BUFFER": f"{_NO_BUFFER}u",
        "BUFFER_COUNT": buffers,
        "BUFFER_PARAMETERS": buffer_parameters(buffers),
        "STORE_BUFFERS": " ".join(f"buffers[{i}] = (ulong)buffer{i};" for i in range(buffers)),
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


def _table(entries: dict[int, PersistentStep], dispatches: Sequence[Dispatch]) -> Table:
    """persistent.cl has the layout. A last row says where the arguments end."""
    rows: list[Number] = []
    arguments: list[Number] = []
    first_argument = 2 * (len(entries) + 1)
    for step, entry in entries.items():
        locations, sizes, groups = dispatches[step]
        prefetched = dispatches[step + 1].locations[entry.next_weights] if entry.next_bytes else locations[0]
        rows += [entry.number, groups, first_argument + len(arguments) // 2, entry.next_bytes]
        arguments += itertools.chain(prefetched, *locations, *((_NO_BUFFER, size) for size in sizes))
    return Table([*rows, 0, 0, first_argument + len(arguments) // 2, 0, *arguments])


class HopperPersistentLauncher:
    """`segments` are the consecutive steps that share a launch; `separate` launches the other steps."""

    def __init__(
        self,
        context: DeviceContext,
        program: Program,
        buffers: int,
        segments: Sequence[Sequence[int]],
        entries: dict[int, PersistentStep],
        separate: Callable[[cl.CommandQueue, Sequence[Dispatch]], SeparateLauncher],
        queue: cl.CommandQueue,
        dispatches: Sequence[Dispatch],
    ) -> None:
        self._separate = separate(
            queue, [each for step, each in enumerate(dispatches) if step not in entries]
        )
        self._queue, self._units = queue, context.device.handle.max_compute_units
        self._rows = {step: row for row, step in enumerate(entries)}
        new_kernel = partial(
            PersistentKernel, program, buffer_of(context, np.zeros(_COUNTER_WORDS, np.uint32))
        )
        self._kernels = {segment[0]: new_kernel(buffers) for segment in segments}
        for segment in segments:
            self._kernels[segment[0]].set_steps(self._rows[segment[0]], self._rows[segment[-1]] + 1)
        self._timed = new_kernel(buffers)
        self._table = _table(entries, dispatches)
        self._table_memory = Memory(buffer_of(context, self._table.values))
        self._table_writes: Sequence[Transfer] = ()
        """What the next run must do first, if the device's table is that of another shape."""
        self._write_table = [self._table_memory.write(self._table.values)]
        for kernel in (*self._kernels.values(), self._timed):
            kernel.set_table(self._table_memory.buffer)
        self._steps = range(len(dispatches))
        others = iter(self._separate.arguments(queue))
        launched = [step for step in self._steps if step in self._kernels or step not in entries]
        self._launches = self._every_launch = [
            (*(self._arguments(queue, self._kernels[step]) if step in entries else next(others)), None)
            for step in launched
        ]
        self._is_separate = [step not in entries for step in launched]

    @property
    def launch_count(self) -> int:
        return len(self._launches)

    def set_shape(self, layout: PlanLayout) -> None:
        self._separate.set_shape(layout)
        if self._table.open_places.size:
            self._table.fill(layout.numbers)
            self._table_writes = self._write_table
        if layout.may_skip:
            has_work = iter(self._separate.has_work)
            wanted = [not is_separate or next(has_work) for is_separate in self._is_separate]
            self._launches = list(itertools.compress(self._every_launch, wanted))

    def set_buffer(self, index: int, buffer: cl.Buffer) -> None:
        self._separate.set_buffer(index, buffer)
        for kernel in (*self._kernels.values(), self._timed):
            kernel.set_buffer(index, buffer)

    def enqueue(self, uploads: Sequence[SliceUpload]) -> None:
        if self._table_writes:
            self._upload_table(self._queue)
        enqueue_all(self._launches)

    def enqueue_timed(self, queue: cl.CommandQueue, uploads: Sequence[SliceUpload]) -> list[cl.Event]:
        self._upload_table(queue)
        others, events = zip(self._separate.arguments(queue), self._separate.has_work, strict=True), []
        for step in self._steps:
            if step in self._rows:
                self._timed.set_steps(self._rows[step], self._rows[step] + 1)
                events.append(enqueue_with_event(self._arguments(queue, self._timed)))
            else:
                arguments, has_work = next(others)
                events.append(enqueue_with_event(arguments) if has_work else cl.enqueue_marker(queue))
        return events

    def _upload_table(self, queue: cl.CommandQueue) -> None:
        """The driver may read the table until the run ends. No shape is set before then."""
        transfer(driver.handle(queue), self._table_writes)
        self._table_writes = ()

    def _arguments(self, queue: cl.CommandQueue, kernel: PersistentKernel) -> tuple[Any, ...]:
        return kernel.arguments(queue, self._units, hopper.PERSISTENT_ITEMS)
