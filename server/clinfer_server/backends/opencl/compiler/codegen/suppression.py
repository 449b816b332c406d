"""What the generators for Suppression share: a row's entries, and keeping a box."""

from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.compiler.ir.suppression import Box, Suppression


def entries_of(writer: KernelWriter, anchor: Suppression) -> str:
    pointer = writer.destination(anchor, anchor.in_row(anchor.entries))
    return writer.let("global long*", f"(global long*){pointer}", "entries")


def entry(key: str, position: str) -> str:
    """Of two with equal keys, the one at the lower position is greater."""
    return f"upsample({key}, ~(uint)({position}))"


def position_in(writer: KernelWriter, anchor: Suppression, entry: str) -> Size:
    return writer.variable(anchor.position.extent, f"~(uint){entry}")


def keep(writer: KernelWriter, anchor: Suppression, slot: str, position: Size, box: Box) -> None:
    place = writer.variable(anchor.capacity, slot)
    for field, value in enumerate((ex.number(position), *(ex.bits(each, ex.INT32) for each in box))):
        writer.write(anchor, anchor.in_row(anchor.place(field, place)), writer.value(value))
