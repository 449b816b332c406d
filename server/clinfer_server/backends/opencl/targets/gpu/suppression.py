"""Non-maximum suppression on a GPU: a work-group for each row sorts its candidates, and takes them in chunks.

The work-items share the tests of a chunk's boxes against those kept so far and against each other. What is
left of the greedy choice is a pass over bit masks. Where there is no local memory, the group is one item.
"""

from clinfer_server.backends.opencl.compiler.codegen.grid import decode
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.suppression import entries_of, entry, keep, position_in
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.compiler.ir.suppression import Box, Suppression
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter, group_size

_CHUNK = 32
"""The bits in a mask."""


def write_gpu_suppression(writer: GpuWriter, variant: int) -> Grid:
    anchor = writer.spec.sketch.anchor
    assert isinstance(anchor, Suppression)
    decode(writer, "group", [row for row in anchor.rows if row.extent != 1])
    group = _WorkGroup(writer, anchor)
    count = group.collect()
    group.sort(count)
    kept = group.choose(count)
    with writer.block("if (item == 0)"):
        writer.write(anchor, anchor.in_row(0), kept)
    return Grid(ix.count(anchor.rows), group.size, "bit masks")


class _WorkGroup:
    """Every barrier is in loops whose conditions are the same for all the work-items."""

    def __init__(self, writer: GpuWriter, anchor: Suppression) -> None:
        self._writer, self._anchor = writer, anchor
        self.size = group_size(1 << 30, writer.target) if writer.spec.limits.local_memory else 1
        self._chunk = min(_CHUNK, self.size)
        self._entries = entries_of(writer, anchor)
        # A mask for each box of a chunk, of the earlier ones that suppress it, and then the count.
        if self.size > 1:
            self._words = writer.local_array(ex.INT32, 1, self._chunk + 1)
        else:
            self._words = writer.fresh("words")
            writer.line(f"int {self._words}[2];")

    def collect(self) -> str:
        """Entries come in any order, which the sort then fixes."""
        writer, anchor, counter = self._writer, self._anchor, f"{self._words}[{self._chunk}]"
        writer.line(f"if (item == 0) {counter} = 0;")
        self._barrier()
        with writer.loop(anchor.position, "item", step=self.size), writer.when(anchor.takes_part):
            place = f"atomic_inc(&{counter})" if self.size > 1 else f"{counter}++"
            made = entry(writer.value(anchor.key), writer.size(anchor.position.index))
            writer.line(f"{self._entries}[{place}] = {made};")
        self._barrier()
        return writer.let("const uint", counter, "count")

    def sort(self, count: str) -> None:
        """A bitonic sort in which every comparison puts the greater first, so that any count will do."""
        writer, entries = self._writer, self._entries
        with (
            writer.block(f"for (uint run = 1; run < {count}; run *= 2)"),
            writer.block("for (uint gap = run; gap; gap /= 2)"),
        ):
            with writer.block(f"for (uint pair = item; pair + (pair & -gap) < {count}; pair += {self.size})"):
                writer.line("const uint low = pair + (pair & -gap);")
                writer.line("const uint high = low ^ (gap == run ? 2 * gap - 1 : gap);")
                with writer.block(f"if (high < {count})"):
                    writer.line(f"const long a = {entries}[low], b = {entries}[high];")
                    writer.line(f"if (a < b) {entries}[low] = b, {entries}[high] = a;")
            self._barrier()

    def choose(self, count: str) -> str:
        """Returns how many are kept. `size / chunk` work-items share the tests of each box."""
        writer, anchor, chunk, masks = self._writer, self._anchor, self._chunk, self._words
        limit, kept = writer.value(anchor.limit), writer.let("uint", "0", "kept")
        writer.line(f"const uint own = item % {chunk}, share = item / {chunk};")
        with writer.block(
            f"for (uint first = 0; first < {count} && {kept} < (uint){limit}; first += {chunk})"
        ):
            writer.line(f"const uint length = min({count} - first, {chunk}u);")
            writer.line(f"if (share == 0) {masks}[own] = 0;")
            self._barrier()
            position = position_in(writer, anchor, f"{self._entries}[first + min(own, length - 1)]")
            box = anchor.box(position)
            mask = self._suppressors(box, kept)
            merge = f"atomic_or({masks} + own, {mask})" if self.size > 1 else f"{masks}[own] = {mask}"
            writer.line(f"if ({mask}) {merge};")
            self._barrier()
            writer.line("uint chosen = 0;")
            writer.line("for (uint i = 0; i < length; ++i)")
            writer.line(f"    chosen |= {masks}[i] & (chosen | 1u << i) ? 0 : 1u << i;")
            slot = writer.let("const uint", f"{kept} + popcount(chosen & ((1u << own) - 1))", "slot")
            with writer.block(f"if (share == 0 && (chosen >> own & 1) && {slot} < (uint){limit})"):
                keep(writer, anchor, slot, position, box)
            writer.line(f"{kept} = min({kept} + popcount(chosen), (uint){limit});")
            self._barrier()
        return kept

    def _suppressors(self, box: Box, kept: str) -> str:
        """A mask of the chunk's boxes that suppress this one. Its own bit stands for all that were kept."""
        writer, anchor, shares = self._writer, self._anchor, self.size // self._chunk

        def mark(other: Box, bit: str) -> None:
            meets, is_too_much = anchor.overlap(box, other)
            with writer.when(meets):
                writer.line(f"if ({writer.value(is_too_much)}) {mask} |= 1u << {bit};")

        for coordinate in box:
            writer.value(coordinate)
        mask, slot = writer.let("uint", "0", "mask"), Variable(anchor.capacity)
        with writer.loop(slot, "share", f"({mask} ? 0 : {kept})", shares):
            mark(anchor.kept_box(slot.index), "own")
        with writer.block(f"for (uint other = share; other < min(own, length); other += {shares})"):
            mark(anchor.box(position_in(writer, anchor, f"{self._entries}[first + other]")), "other")
        return mask

    def _barrier(self) -> None:
        if self.size > 1:
            self._writer.line("barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")
