"""Row reductions on a GPU: several work-items share a row, and end with a tree reduction in local memory."""

from collections.abc import Sequence
from contextlib import ExitStack

from clinfer_server.backends.opencl.compiler.codegen.grid import decode
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.row_reduction import RowReduction
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.compiler.passes.fusion import Accumulation
from clinfer_server.backends.opencl.targets.gpu.subgroup_reduction import SubgroupReduction
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter, group_size

_ITEMS_PER_UNIT = 1024
_MAX_VARIANTS = 4


def write_gpu_row_reduction(writer: GpuWriter, variant: int) -> Grid:
    """By subgroups where they suit, with the trees as further variants."""
    by_subgroups, tree = SubgroupReduction(writer), _TreeReduction(writer)
    if not by_subgroups.is_suitable():
        return tree.write(variant)
    variants = 1 + tree.variants
    grid = tree.write(variant % variants - 1) if variant % variants else by_subgroups.write(0)
    return grid._replace(variants=variants)


class _TreeReduction(RowReduction):
    def __init__(self, writer: GpuWriter) -> None:
        super().__init__(writer)
        self.items_per_row, self.index_in_row, self.item_stride = 1, "0", 1
        self.shared: list[str] = []
        self.size, self.choices = self._rank()
        self.variants = min(len(self.choices), _MAX_VARIANTS)

    def write(self, variant: int) -> Grid:
        grid = self._assign_rows(variant)
        self._write_rows()
        return grid._replace(method="rows")

    def _rank(self) -> tuple[int, list[int]]:
        """The size of a work-group, and how many of its work-items may share a row; the likeliest first."""
        target, hardware = self.writer.target, self.writer.target.hardware
        rows, steps = ix.evaluate(ix.count(self.rows)), ix.evaluate(ix.count(self.steps))
        size = group_size(rows * steps if rows >= hardware.compute_units else 1 << 30, target)
        choices = [1 << bit for bit in range(size.bit_length()) if 1 << bit < 2 * steps]
        if hardware.has_local_memory:
            # Enough to fill the device; and if vectors run along the row, enough for coalesced loads.
            coalesced = min(16, steps // 2) if self.along else 1
            wanted = max(hardware.compute_units * _ITEMS_PER_UNIT // rows, coalesced)
        else:  # the tree goes through the cache, so a row is shared only if the device would be idle
            wanted = target.items_to_saturate // rows
        if not self.along:
            wanted = min(wanted, size // min(4, rows))
        choices.sort(key=lambda items: abs(items.bit_length() - wanted.bit_length()))
        return size, choices if hardware.local_memory else [1]

    def _assign_rows(self, variant: int) -> Grid:
        """Choose how many work-items share a row, and declare which row this one has."""
        writer, size = self.writer, self.size
        self.items_per_row = self.choices[variant % len(self.choices)]
        rows_per_group = size // self.items_per_row
        self.index_in_row, place = (f"item % {self.items_per_row}", f"item / {self.items_per_row}")
        if not self.along:
            self.index_in_row, place, self.item_stride = (
                f"item / {rows_per_group}",
                f"item % {rows_per_group}",
                rows_per_group,
            )
        for accumulation in self.spec.sketch.accumulations if self.items_per_row > 1 else ():
            self.shared.append(
                writer.local_array(accumulation.term.dtype, 1 if self.along else self.width, size)
            )
        # Work-items past the last row repeat it, since all of them must reach the barriers.
        row = writer.let("const uint", f"group * {rows_per_group} + {place}", "i")
        total = writer.size(ix.count(self.rows))
        if not ix.is_multiple(ix.count(self.rows), rows_per_group):
            self.is_real = writer.named(writer.let("const int", f"{row} < {total}"), ex.BOOL)
            row = writer.let("const uint", f"min({row}, {total} - 1)", "i")
        decode(writer, row, self.rows)
        return Grid(ix.ceil_div(ix.count(self.rows), rows_per_group), size, variants=self.variants)

    def _enter_steps(self, stack: ExitStack) -> None:
        if self.items_per_row == 1:
            return super()._enter_steps(stack)
        step = Variable(ix.count(self.steps))
        stack.enter_context(self.writer.loop(step, self.index_in_row, step=self.items_per_row, unroll=4))
        return decode(self.writer, self.writer.size(step.index), self.steps)

    def _whole(self, position: int, share: Expr) -> Expr:
        accumulation = self.spec.sketch.accumulations[position]
        return (
            self._reduce_tree(accumulation, share, self.shared[position]) if self.items_per_row > 1 else share
        )

    def _stores_the_row(self) -> Expr:
        return (
            self.writer.named(f"({self.index_in_row} == 0)", ex.BOOL) if self.items_per_row > 1 else ex.TRUE
        )

    def _reduce_tree(self, accumulation: Accumulation, total: Expr, shared: str) -> Expr:
        """Combine the work-items' partial results, eight at a time. Each of them gets the row's result."""
        writer, distance = self.writer, self.item_stride
        first = writer.let("const uint", f"item - ({self.index_in_row}) * {distance}", "i")
        writer.line(f"{shared}[item] = {writer.vector(total)};")
        remaining = self.items_per_row
        while True:
            writer.line("barrier(CLK_LOCAL_MEM_FENCE);")
            if remaining <= 8:
                return self._combined(
                    accumulation, [f"{shared}[{first} + {i * distance}]" for i in range(remaining)]
                )
            remaining //= 8
            with writer.block(f"if ({self.index_in_row} < {remaining})"):
                parts = [f"{shared}[item + {i * remaining * distance}]" for i in range(8)]
                writer.line(f"{shared}[item] = {writer.value(self._combined(accumulation, parts))};")

    def _combined(self, accumulation: Accumulation, parts: Sequence[str]) -> Expr:
        if len(parts) == 1:
            dtype = accumulation.term.dtype
            return self.writer.named(
                self.writer.let(f"const {c_type(dtype, self.writer.width)}", parts[0]), dtype
            )
        halves = (self._combined(accumulation, half) for half in (parts[::2], parts[1::2]))
        return accumulation.combiner.combine(*halves)
