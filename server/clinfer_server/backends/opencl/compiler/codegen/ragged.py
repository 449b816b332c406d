"""The generators for RaggedReduce and RaggedUpdate: for each result, loops that stop at its own counts."""

from contextlib import ExitStack

from clinfer_server.backends.opencl.compiler.codegen.grid import overlapping
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.codegen.nest import vector_width, widest_vector
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.ragged import RaggedReduce, RaggedUpdate
from clinfer_server.backends.opencl.compiler.ir.tensor import index_of
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import Store

_USUAL_TERMS = 4


def write_ragged(writer: KernelWriter, variant: int) -> Grid:
    anchor, target = writer.spec.sketch.anchor, writer.target
    assert isinstance(anchor, RaggedReduce)
    (*outer, along), (combine, identity) = anchor.axes, anchor.combiner
    overlaps = target.heuristics.allows_vector_tails and isinstance(along.extent, int)
    width = widest_vector(along, target) if overlaps else vector_width(along.extent, target)
    starts = [vector * width for vector in range(_vectors_together(along.extent, width) if overlaps else 1)]
    span = len(starts) * width
    chunk = Variable(ix.extent(ix.ceil_div(along.extent, span)))

    def write(lane: Size) -> None:
        for part in ex.walk(anchor.term):  # a bad index fails the request even if there are no terms
            if part.op == "checked" and part.variables.isdisjoint((*anchor.counts, along)):
                writer.value(part)
        totals = {
            writer.let(c_type(anchor.dtype, writer.width), writer.vector(identity), "total"): ex.Substituter(
                {along: start + offset + lane}
            )
            for offset in starts
        }
        with ExitStack() as stack:
            for loop, stop in zip(
                anchor.counts, list(map(writer.value, anchor.counts.values())), strict=True
            ):
                stack.enter_context(writer.loop(loop, stop=stop, unroll=1))
            for total, at in totals.items():
                combined = combine(writer.named(total, anchor.dtype), at(anchor.term))
                writer.line(f"{total} = {writer.vector(combined)};")
        for total, at in totals.items():
            writer.store(Store(anchor, index_of(anchor.axes), writer.named(total, anchor.dtype)), at)

    work = _USUAL_TERMS * anchor.operations
    with writer.over_grid([outer[0], chunk, *outer[1:]], work) as grid:
        start = overlapping(writer, chunk.index, span, along.extent) if overlaps else chunk.index * width
        writer.each_lane(start, width if overlaps else along.extent, width, write)
    return grid._replace(method="ragged")


def _vectors_together(length: Size, width: int) -> int:
    """They share the scalar arithmetic of each term, which for RoiAlign costs more than its loads."""
    return next((count for count in (8, 4, 2) if length % (count * width) == 0), 1)


def write_ragged_update(writer: KernelWriter, variant: int) -> Grid:
    update = writer.spec.sketch.anchor
    assert isinstance(update, RaggedUpdate)
    with (
        writer.over_grid(update.parallel, _USUAL_TERMS) as grid,
        writer.loop(update.steps[0], stop=writer.value(update.count), unroll=1),
    ):
        writer.store(Store(update, update.step.index, update.step.value), ex.Substituter({}))
    return grid._replace(method="ragged")
