"""The generator for Update, for scatters and scans: each work-item runs every step in order."""

from collections.abc import Sequence

from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.codegen.nest import merged, positions_in, vector_width
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Update
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import Store
from clinfer_server.backends.opencl.compiler.target import Target

_WORK_OF_A_STEP = 10


def write_update(writer: KernelWriter, variant: int) -> Grid:
    update, target = writer.spec.sketch.anchor, writer.target
    assert isinstance(update, Update)
    step, time = update.step, Variable(ix.count(update.steps))
    address = update.address(step.index)
    loops, renaming = merged(
        update.parallel, positions_in(ex.walk(step.value, step.condition, ex.number(address)))
    )
    renaming |= ix.unflatten_loops(time.index, update.steps)
    # Parallel positions that write contiguous elements are vectorised.
    is_contiguous = loops and ix.stride_of(ix.substitute(address, renaming), loops[-1]) == 1
    across = (
        loops.pop() if is_contiguous and step.condition is ex.TRUE and not step.is_atomic_max else Variable(1)
    )
    width = vector_width(across.extent, target)
    vectors = ix.extent(ix.ceil_div(across.extent, width))
    block = target.heuristics.update_block
    vector = Variable(_vectors_per_block(across, vectors, loops, block, target) if block else 1)
    run = Variable(ix.extent(ix.ceil_div(vectors, vector.extent)))
    start = (run.index * vector.extent + vector.index) * width

    def write(lane: Size) -> None:
        moves = {across: start + lane}
        at = ex.Substituter(moves | {old: ix.substitute(new, moves) for old, new in renaming.items()})
        with writer.when(at(step.condition)):
            if step.is_atomic_max:
                pointer = writer.destination(update, at.size(address))
                writer.line(f"atomic_max({pointer}, {writer.value(at(step.value))});")
            else:
                writer.store(Store(update, step.index, step.value), at)

    with (
        writer.over_grid([*loops, run], _WORK_OF_A_STEP * ix.evaluate(time.extent * vector.extent)) as grid,
        writer.loop(time),
        writer.loop(vector),
        writer.when(ex.within(start, across.extent) if block else ex.TRUE),
    ):
        writer.each_lane(start, across.extent, width, write)
    return grid._replace(method="serial", slowdown=4)


def _vectors_per_block(
    across: Variable, vectors: Size, outer: Sequence[Variable], block: int, target: Target
) -> Size:
    """Blocks have about `block` elements, or fewer if it takes that to occupy every compute unit."""
    blocks = max(
        ix.evaluate(across.extent) // block,
        ix.ceil_div(target.hardware.compute_units, ix.evaluate(ix.count(outer))),
    )
    return ix.ceil_div(ix.evaluate(vectors), blocks)
