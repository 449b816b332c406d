"""Grid indexing: loop counters from a flat id, and an edge tile that overlaps the one before it."""

from collections.abc import Sequence

from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable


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


def overlapping_if_room(writer: KernelWriter, tile: Size, length: int, limit: Size) -> Size:
    """As `overlapping`, also for an open limit. If that is less than a tile, the only tile hangs over it."""
    if isinstance(limit, int) or ix.is_multiple(limit, length):
        return overlapping(writer, tile, length, limit)
    last = f"max({writer.size(limit)}, {length}u) - {length}u"
    return writer.variable(limit, f"min({writer.size(tile * length)}, {last})")
