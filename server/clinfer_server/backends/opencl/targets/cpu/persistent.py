"""Running a template on a CPU as a few launches of many kernels each.

Between two launches a driver's threads go to sleep, and waking them takes longer than a small layer.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import pyopencl as cl

from clinfer.descriptions import Workload
from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
from clinfer_server.backends.opencl.compiler.template import UNIT, Dispatch
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.device_context import DeviceContext, Program
from clinfer_server.backends.opencl.launch.launcher import (
    PREAMBLE,
    Launchers,
    enqueue_all,
    enqueue_with_event,
)
from clinfer_server.backends.opencl.launch.persistent import TableKernel, buffer_of, buffer_parameters
from clinfer_server.backends.protocol import Progress

MAX_BUFFERS = 120
"""What fits in the 1,024 bytes of arguments that OpenCL promises."""

_KERNELS_PER_PROGRAM = 24
_MOST_STEPS = 1 << 15
_CHUNKS_PER_WORKER = 16
# Costs are in operations; a core does about 100 of them in a nanosecond.
_COST_OF_A_BYTE = 2
_COST_OF_WAKING = 4_000_000
_MOST_COST_INLINE = 12_000_000
"""Up to here, one core is done before the driver's threads have woken, shared the work and answered."""
_COST_OF_A_TURN = 400_000_000
"""For each worker. A launch ends after about this much, so that other networks get the cores too."""


class Link(NamedTuple):
    """Consecutive steps whose kernels are in one program."""

    first: int
    last: int
    kernels: dict[str, int]


def _costs(slowdowns: Sequence[int], workloads: Sequence[Workload]) -> list[int]:
    pairs = zip(slowdowns, workloads, strict=True)
    return [each.flops + _COST_OF_A_BYTE * slowdown * each.bytes for slowdown, each in pairs]


def is_brief(kernels: Sequence[Kernel], workloads: Sequence[Workload]) -> bool:
    return sum(_costs([kernel.grid.slowdown for kernel in kernels], workloads)) <= _MOST_COST_INLINE


def build_chain(
    context: DeviceContext, kernels: Sequence[Kernel], slots: int, progress: Progress | None
) -> Launchers:
    buffers = next(count for count in (12, 40, MAX_BUFFERS) if slots <= count)
    links = list(_links(kernels))
    sources = [_source({k.name: k for k in kernels[link.first : link.last]}, buffers) for link in links]
    numbers = [link.kernels[kernel.name] for link in links for kernel in kernels[link.first : link.last]]
    programs = list(zip(links, context.build(sources, progress), strict=True))
    return partial(Chain, context, programs, numbers, [kernel.grid.slowdown for kernel in kernels], buffers)


def _links(kernels: Sequence[Kernel]) -> Iterator[Link]:
    link = Link(0, 0, {})
    for step, kernel in enumerate(kernels):
        if kernel.name not in link.kernels and len(link.kernels) == _KERNELS_PER_PROGRAM:
            yield link._replace(last=step)
            link = Link(step, step, {})
        link.kernels.setdefault(kernel.name, len(link.kernels))
    yield link._replace(last=len(kernels))


def _source(kernels: dict[str, Kernel], buffers: int) -> str:
    text = [PREAMBLE, *{kernel.preamble for kernel in kernels.values()}]
    cases = []
    for number, (name, kernel) in enumerate(kernels.items()):
        parameters = ",\n    ".join(["const uint group", *kernel.declarations])
        text.append(
            f"__attribute__((noinline, min_vector_width(512)))\nstatic void {name}(\n    {parameters})"
        )
        text.append(f"{{\n{kernel.body}\n}}\n")
        count = len(kernel.tensors)
        arguments = [f"TENSOR({2 * i})" for i in range(count)] + [
            f"at[{2 * count + i}]" for i in range(len(kernel.sizes))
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


class Chain:
    def __init__(
        self,
        context: DeviceContext,
        links: Sequence[tuple[Link, Program]],
        numbers: Sequence[int],
        slowdowns: Sequence[int],
        buffers: int,
        queue: cl.CommandQueue,
    ) -> None:
        self._context, self._numbers, self._queue = context, numbers, queue
        self._slowdowns = slowdowns
        self._workers = context.device.handle.max_compute_units
        counters = context.allocate((2 + self._workers) * UNIT)
        self._kernels = [(link, TableKernel(program, "chain", counters, buffers)) for link, program in links]
        self._costs: list[int] = []
        self._turns: list[tuple[TableKernel, int, int, tuple[Any, ...]]] = []

    @property
    def launch_count(self) -> int:
        return len(self._turns)

    def bind(self, dispatches: Sequence[Dispatch], workloads: Sequence[Workload]) -> None:
        rows: list[int] = []
        arguments: list[int] = []
        for number, dispatch in zip(self._numbers, dispatches, strict=True):
            chunks = min(dispatch.groups, self._workers * _CHUNKS_PER_WORKER)
            rows += [number, dispatch.groups, chunks, 4 * len(dispatches) + len(arguments)]
            arguments += [*(part for location in dispatch.locations for part in location), *dispatch.sizes]
        table = buffer_of(self._context, [*rows, *arguments, 0])
        self._costs = _costs(self._slowdowns, workloads)
        self._turns = []
        for link, kernel in self._kernels:
            kernel.follow(table)
            first, cost = link.first, 0
            for step in range(link.first, link.last):
                cost += self._costs[step]
                if step + 1 in (link.last, first + _MOST_STEPS) or cost > _COST_OF_A_TURN * self._workers:
                    launch = (*self._arguments(self._queue, kernel, sum(self._costs)), None)
                    self._turns.append((kernel, first, step + 1, launch))
                    first, cost = step + 1, 0

    def point(self, slot: int, buffer: cl.Buffer) -> None:
        for _, kernel in self._kernels:
            kernel.point(slot, buffer)

    def enqueue(self) -> None:
        for kernel, first, last, launch in self._turns:
            kernel.span(first, last)
            enqueue_all((launch,))

    def enqueue_timed(self, queue: cl.CommandQueue) -> list[cl.Event]:
        events = []
        for link, kernel in self._kernels:
            for step in range(link.first, link.last):
                kernel.span(step, step + 1)
                events.append(enqueue_with_event(self._arguments(queue, kernel, self._costs[step])))
        return events

    def _arguments(self, queue: cl.CommandQueue, kernel: TableKernel, cost: int) -> tuple[Any, ...]:
        workers = min(self._workers, 1 + cost // _COST_OF_WAKING)
        return driver.launch_arguments(queue, kernel.handle, workers, 1)
