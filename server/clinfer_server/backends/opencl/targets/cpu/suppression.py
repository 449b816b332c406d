"""Non-maximum suppression on a CPU: a heap gives the candidates in order, and each meets those kept so far.

Both the scores and the kept boxes are passed over a vector at a time.
"""

from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.suppression import entries_of, entry, keep, position_in
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.suppression import Box, Suppression
from clinfer_server.backends.opencl.targets.cpu.writer import CpuWriter


def write_cpu_suppression(writer: CpuWriter, variant: int) -> Grid:
    anchor = writer.spec.sketch.anchor
    assert isinstance(anchor, Suppression)
    with writer.over_grid(anchor.rows, ix.evaluate(anchor.position.extent)) as grid:
        heap = entries_of(writer, anchor)
        left, kept = writer.let("uint", "0", "left"), writer.let("uint", "0", "kept")
        _collect(writer, anchor, heap, left)
        writer.line(f"make_heap({heap}, {left});")
        with writer.block(f"while ({left} && {kept} < (uint){writer.value(anchor.limit)})"):
            position = position_in(writer, anchor, f"pop_greatest({heap}, {left}--)")
            box = anchor.box(position)
            with writer.block(f"if (!{_is_suppressed(writer, anchor, box, kept)})"):
                keep(writer, anchor, f"{kept}++", position, box)
        writer.write(anchor, anchor.in_row(0), kept)
    return grid._replace(method="heap")


def _collect(writer: CpuWriter, anchor: Suppression, entries: str, count: str) -> None:
    width, boxes = writer.target.hardware.vector_width, anchor.position.extent
    chunk = Variable(ix.extent(ix.ceil_div(boxes, width)))

    def offer(lane: Size) -> None:
        position = chunk.index * width + lane
        at = ex.Substituter({anchor.position: position})
        with writer.block(f"if ({_any(writer, at(anchor.takes_part))})"):
            kind, first = c_type(ex.INT32, writer.width), writer.size(writer.first_lane(position))
            keys, flags = writer.vector(at(anchor.key)), writer.vector(at(anchor.takes_part))
            writer.line(f"const {kind} keys = {keys}, flags = {flags};")
            with writer.block(f"for (uint i = 0; i < {writer.width}; ++i)"):
                writer.line(f"{entries}[{count}] = {entry('((const int*)&keys)[i]', f'{first} + i')};")
                writer.line(f"{count} += ((const int*)&flags)[i] & 1;")

    with writer.loop(chunk):
        writer.each_lane(chunk.index * width, boxes, width, offer)


def _is_suppressed(writer: CpuWriter, anchor: Suppression, box: Box, kept: str) -> str:
    width = writer.target.hardware.vector_width
    chunk = Variable(ix.extent(ix.ceil_div(anchor.capacity, width)))
    for coordinate in box:
        writer.value(coordinate)
    found, count = writer.let("int", "0", "found"), writer.named(f"(int){kept}", ex.INT32)
    with writer.loop(chunk, stop=f"({kept} + {width - 1}) / {width}", unroll=1), writer.lanes(width) as lane:
        slot = chunk.index * width + lane
        meets, is_too_much = anchor.overlap(box, anchor.kept_box(slot))
        meets &= ex.number(slot) < count
        with writer.block(f"if ({_any(writer, meets)})"):
            writer.line(f"if (({found} = {_any(writer, meets & is_too_much)})) break;")
    return found


def _any(writer: CpuWriter, condition: Expr) -> str:
    return f"ANY({writer.value(condition)})" if writer.varies(condition) else writer.value(condition)
