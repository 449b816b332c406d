"""Sharing a nest of independent loops among work-groups."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.codegen.writer import check_count
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.target import Target

_TASKS_PER_CORE = 32
_LEAST_WORK = 2000
"""Operations on vectors that make a task worth handing to another core."""


def decode(writer: KernelWriter, position: str, loops: Sequence[Variable]) -> None:
    """Define the loops' counters from one flat position."""
    for loop in reversed(loops[1:]):
        writer.define(loop, f"{position} % {writer.size(loop.extent)}")
        position = writer.let("const uint", f"{position} / {writer.size(loop.extent)}", "i")
    if loops:
        writer.define(loops[0], position)


def overlapping(writer: KernelWriter, tile: Size, length: int, limit: Size) -> Size:
    """Where a tile starts. If the limit is known, the last tile moves back to end on it."""
    if not isinstance(limit, int) or limit < length or limit % length == 0:
        return tile * length
    return writer.variable(limit - length + 1, f"min({writer.size(tile * length)}, {limit - length}u)")


def task_count(work: int, target: Target) -> int:
    """Enough tasks to keep the cores evenly busy, but none too small."""
    return max(1, min(target.compute_units * _TASKS_PER_CORE, work // _LEAST_WORK))


@contextmanager
def over_tasks(writer: KernelWriter, loops: Sequence[Variable], work: int) -> Iterator[Grid]:
    """For a CPU: each work-item takes a block of the outer loops, and runs the inner ones."""
    loops = [loop for loop in loops if loop.extent != 1]
    if not loops or writer.is_banded:
        with ExitStack() as stack:
            for loop in loops:
                stack.enter_context(writer.loop(loop, unroll=1))
            yield Grid(1, 1)
        return
    wanted = task_count(work * ix.evaluate(ix.count(loops)), writer.job.target)
    cut = next(
        (i for i in range(len(loops)) if ix.evaluate(ix.count(loops[: i + 1])) >= wanted), len(loops) - 1
    )
    outer, blocked, inner = loops[:cut], loops[cut], loops[cut + 1 :]
    length = max(1, ix.evaluate(ix.count(loops[: cut + 1])) // wanted)
    block = Variable(ix.extent(ix.ceil_div(blocked.extent, length)))
    decode(writer, "group", [*outer, block])
    start = block.index * length
    stop = writer.let("const uint", f"min({writer.size(start + length)}, {writer.size(blocked.extent)})", "i")
    with ExitStack() as stack:
        stack.enter_context(writer.loop(blocked, writer.size(start), stop))
        for loop in inner:
            stack.enter_context(writer.loop(loop))
        yield Grid(ix.count([*outer, block]), 1)


def group_size(items: int, target: Target, most: int = 256) -> int:
    """A power of two, small enough that every compute unit gets a group."""
    size = min(most, 1 << target.max_group_size.bit_length() - 1)
    while size > 64 and items < size * target.compute_units * 2:
        size //= 2
    return size


@contextmanager
def over_items(writer: KernelWriter, loops: Sequence[Variable]) -> Iterator[Grid]:
    """For a GPU: one work-item for each pass through the loops."""
    check_count(total := ix.count(loops))
    size = group_size(ix.evaluate(total), writer.job.target)
    position = writer.let("const uint", f"group * {size} + item", "i")
    with writer.block(f"if ({position} < {writer.size(total)})"):
        decode(writer, position, [loop for loop in loops if loop.extent != 1])
        yield Grid(ix.ceil_div(total, size), size)


@contextmanager
def over_device(writer: KernelWriter, loops: Sequence[Variable], work: int) -> Iterator[Grid]:
    """`work` estimates the operations in one pass through the loops."""
    with over_tasks(writer, loops, work) if writer.job.target.is_cpu else over_items(writer, loops) as grid:
        yield grid
