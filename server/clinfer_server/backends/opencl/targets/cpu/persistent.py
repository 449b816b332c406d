"""The CPU's persistent kernel, which runs many steps in one launch, and its launcher.

Between two launches a driver's threads go to sleep, and waking them takes longer than a small layer.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache, partial
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.codegen.kernel import KernelText
from clinfer_server.backends.opencl.compiler.descriptions import SizedWorkloads
from clinfer_server.backends.opencl.compiler.size_function import Number
from clinfer_server.backends.opencl.compiler.template import UNIT, Dispatch, PlanLayout
from clinfer_server.backends.opencl.device.device_context import DeviceContext, Program
from clinfer_server.backends.opencl.launch.launcher import (
    PREAMBLE,
    LauncherFactory,
    SliceUpload,
    enqueue_all,
    enqueue_with_event,
)
from clinfer_server.backends.opencl.launch.persistent import PersistentKernel, buffer_of, buffer_parameters
from clinfer_server.backends.opencl.launch.table import Table
from clinfer_server.backends.protocol import Progress

MAX_BUFFERS = 120
"""What fits in the 1,024 bytes of arguments that OpenCL promises."""

_KERNELS_PER_PROGRAM = 24
_MOST_KERNELS_PER_PROGRAM = 4 * _KERNELS_PER_PROGRAM
_MOST_BUILT_AGAIN = _KERNELS_PER_PROGRAM // 3
"""A program goes on while more of its kernels are still to run again, so that a layer is built once."""
_MOST_STEPS = 1 << 15
_CHUNKS_PER_THREAD = 16
# Costs are in operations; a core does about 100 of them in a nanosecond.
_COST_OF_A_BYTE = 2
_COST_OF_WAKING = 4_000_000
_MOST_COST_INLINE = 12_000_000
"""Up to here, one core is done before the driver's threads have woken, shared the work and answered."""
_MOST_COST_OF_A_LAUNCH = 400_000_000
"""For each thread. A launch ends after about this much, so that other networks get the cores too."""


class ProgramSegment(NamedTuple):
    """Consecutive steps whose kernels are in one program, and each kernel's number there."""

    first: int
    last: int
    kernels: dict[str, int]


class _Binding(NamedTuple):
    """Consecutive steps of a segment, and the kernel's parameter for each buffer index that they use."""

    first: int
    last: int
    parameters: dict[int, int]


def _costs(slowdowns: Array, workloads: SizedWorkloads) -> Array:
    amounts = workloads.flops_and_bytes()
    costs: Array = amounts[:, 0] + _COST_OF_A_BYTE * slowdowns * amounts[:, 1]
    return costs


def is_quicker_inline(kernels: Sequence[KernelText], workloads: SizedWorkloads) -> bool:
    """Whether the run is quicker in the calling thread than on the driver's threads."""
    slowdowns = np.array([kernel.slowdown for kernel in kernels])
    return bool(_costs(slowdowns, workloads).sum() <= _MOST_COST_INLINE)


def has_few_buffers(kernels: Sequence[KernelText], buffer_count: int) -> bool:
    """Whether one launch can take all the buffers of any step."""
    return min(buffer_count, max((kernel.tensor_count for kernel in kernels), default=0)) <= MAX_BUFFERS


def build_cpu_persistent(
    context: DeviceContext, kernels: Sequence[KernelText], buffer_count: int, progress: Progress | None
) -> LauncherFactory:
    buffers = next((count for count in (12, 40) if buffer_count <= count), MAX_BUFFERS)
    segments = list(_segments(kernels))
    sources = [
        _source({k.name: k for k in kernels[segment.first : segment.last]}, buffers) for segment in segments
    ]
    numbers = [
        segment.kernels[kernel.name]
        for segment in segments
        for kernel in kernels[segment.first : segment.last]
    ]
    programs = list(zip(segments, context.build(sources, progress), strict=True))
    return partial(
        CpuPersistentLauncher,
        context,
        programs,
        numbers,
        [kernel.slowdown for kernel in kernels],
        buffers,
    )


def _segments(kernels: Sequence[KernelText]) -> Iterator[ProgramSegment]:
    last_uses = {kernel.name: step for step, kernel in enumerate(kernels)}
    segment = ProgramSegment(0, 0, {})
    for step, kernel in enumerate(kernels):
        if kernel.name not in segment.kernels and (count := len(segment.kernels)) >= _KERNELS_PER_PROGRAM:
            recurring = sum(last_uses[name] > step for name in segment.kernels)
            if recurring <= _MOST_BUILT_AGAIN or count == _MOST_KERNELS_PER_PROGRAM:
                yield segment._replace(last=step)
                segment = ProgramSegment(step, step, {})
        segment.kernels.setdefault(kernel.name, len(segment.kernels))
    yield segment._replace(last=len(kernels))


def _bindings(segment: ProgramSegment, dispatches: Sequence[Dispatch], most: int) -> Iterator[_Binding]:
    """A decoder has a port for each layer's cache, which can be more than one launch takes."""
    binding = _Binding(segment.first, segment.last, {})
    for step in range(segment.first, segment.last):
        used = [index for index, _ in dispatches[step].locations]
        if len(binding.parameters.keys() | used) > most:
            yield binding._replace(last=step)
            binding = _Binding(step, segment.last, {})
        for index in used:
            binding.parameters.setdefault(index, len(binding.parameters))
    yield binding


def _source(kernels: dict[str, KernelText], buffers: int) -> str:
    text = [PREAMBLE, *{kernel.preamble for kernel in kernels.values()}]
    cases = []
    for number, (name, kernel) in enumerate(kernels.items()):
        parameters = ",\n    ".join(["const uint group", *kernel.declarations])
        text.append(
            f"__attribute__((noinline, min_vector_width(512)))\nstatic void {name}(\n    {parameters})"
        )
        text.append(f"{{\n{kernel.body}\n}}\n")
        count = kernel.tensor_count
        arguments = [f"TENSOR({2 * i})" for i in range(count)] + [
            f"at[{2 * count + i}]" for i in range(kernel.size_count)
        ]
        cases.append(f"    case {number}: {name}(task, {', '.join(arguments)}); break;")
    text += [
        f"#define TENSOR(i) (global void*)(buffers[at[i]] + (size_t)at[i + 1] * {UNIT})",
        "static void run_task(uint number, uint task, global const uint* at, global char** buffers)",
        "{\n    switch (number) {",
        *cases,
        "    }\n}",
        "#define BUFFERS " + ", ".join(f"buffer{i}" for i in range(buffers)),
        f"#define BUFFER_PARAMETERS {buffer_parameters(buffers)}",
        files(__package__).joinpath("persistent.cl").read_text(),
    ]
    return "\n".join(text)


class CpuPersistentLauncher:
    def __init__(
        self,
        context: DeviceContext,
        segments: Sequence[tuple[ProgramSegment, Program]],
        numbers: Sequence[int],
        slowdowns: Sequence[int],
        buffers: int,
        queue: cl.CommandQueue,
        dispatches: Sequence[Dispatch],
    ) -> None:
        self._context, self._slowdowns = context, np.array(slowdowns, np.float64)
        self._threads = context.device.handle.max_compute_units
        counters = context.allocate((2 + self._threads) * UNIT)
        self._kernels = [
            (binding, PersistentKernel(program, counters, buffers))
            for segment, program in segments
            for binding in _bindings(segment, dispatches, buffers)
        ]
        rows: list[Number] = []
        arguments: list[Number] = []
        for (first, last, parameters), _ in self._kernels:
            for number, (locations, sizes, groups) in zip(
                numbers[first:last], dispatches[first:last], strict=True
            ):
                rows += [number, groups, 0, 4 * len(dispatches) + len(arguments)]
                for index, offset in locations:
                    arguments += parameters[index], offset
                arguments += sizes
        self._table = Table([*rows, *arguments, 0])
        _, self._tasks, self._chunks, _ = self._table.values[: len(rows)].reshape(-1, 4).T
        self._launch = cache(lambda kernel, threads: (*kernel.arguments(queue, threads, 1), None))
        self._costs: Array
        self._launches: list[tuple[PersistentKernel, int, int, tuple[Any, ...]]] = []

    @property
    def launch_count(self) -> int:
        return len(self._launches)

    def set_shape(self, layout: PlanLayout) -> None:
        self._table.fill(layout.numbers)
        np.minimum(self._tasks, self._threads * _CHUNKS_PER_THREAD, out=self._chunks)
        table = buffer_of(self._context, self._table.values)
        self._costs = _costs(self._slowdowns, layout.workloads)
        spent = [0, *self._costs.cumsum().tolist()]
        threads = self._threads_for(spent[-1])
        self._launches = []
        for (first, end, _), kernel in self._kernels:
            kernel.set_table(table)
            while first < end:
                enough = spent[first] + _MOST_COST_OF_A_LAUNCH * self._threads
                last = bisect_right(spent, enough, first, min(end, first + _MOST_STEPS))
                self._launches.append((kernel, first, last, self._launch(kernel, threads)))
                first = last

    def set_buffer(self, index: int, buffer: cl.Buffer) -> None:
        for binding, kernel in self._kernels:
            if index in binding.parameters:
                kernel.set_buffer(binding.parameters[index], buffer)

    def enqueue(self, uploads: Sequence[SliceUpload]) -> None:
        for kernel, first, last, launch in self._launches:
            kernel.set_steps(first, last)
            enqueue_all((launch,))

    def enqueue_timed(self, queue: cl.CommandQueue, uploads: Sequence[SliceUpload]) -> list[cl.Event]:
        events = []
        for binding, kernel in self._kernels:
            for step in range(binding.first, binding.last):
                kernel.set_steps(step, step + 1)
                threads = self._threads_for(self._costs[step])
                events.append(enqueue_with_event(kernel.arguments(queue, threads, 1)))
        return events

    def _threads_for(self, cost: float) -> int:
        return min(self._threads, 1 + int(cost // _COST_OF_WAKING))
