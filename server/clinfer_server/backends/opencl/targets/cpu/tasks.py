"""A CPU's parallel for: a nest of independent loops, cut into tasks for the cores."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from clinfer_server.backends.opencl.compiler.codegen.grid import decode
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.compiler.target import Target

_TASKS_PER_CORE = 32
_MIN_WORK = 2000
"""Operations on vectors that make a task worth handing to another core."""


def task_count(work: int, target: Target) -> int:
    """Enough tasks to keep the cores evenly busy, but none too small."""
    return max(1, min(target.hardware.compute_units * _TASKS_PER_CORE, work // _MIN_WORK))


@contextmanager
def over_tasks(writer: KernelWriter, loops: Sequence[Variable], work: int) -> Iterator[Grid]:
    """Each task takes a block of the outer loops, and runs all of the inner ones."""
    loops = [loop for loop in loops if loop.extent != 1]
    if not loops or writer.spec.is_tile_fused:
        with ExitStack() as stack:
            for loop in loops:
                stack.enter_context(writer.loop(loop, unroll=1))
            yield Grid(1, 1)
        return
    wanted = task_count(work * ix.evaluate(ix.count(loops)), writer.target)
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
