"""Row reductions on a GPU: several work-items share a row, and combine their totals in local memory."""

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
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter, group_size

_ITEMS_PER_UNIT = 1024


def write_gpu_rows(writer: GpuWriter, variant: int) -> Grid:
    return _SharedRows(writer).write(variant)


class _SharedRows(RowReduction):
    def __init__(self, writer: GpuWriter) -> None:
        super().__init__(writer)
        self.team, self.member, self.member_distance = 1, "0", 1
        self.shared: list[str] = []

    def write(self, variant: int) -> Grid:
        grid = self._form_teams(variant)
        self._write_rows()
        return grid._replace(method="rows")

    def _form_teams(self, variant: int) -> Grid:
        writer, target = self.writer, self.writer.target
        rows, steps = ix.evaluate(ix.count(self.rows)), ix.evaluate(ix.count(self.steps))
        most = (
            group_size(rows * steps, target)
            if rows >= target.hardware.compute_units
            else group_size(1 << 30, target)
        )
        teams = [1 << bit for bit in range(most.bit_length()) if 1 << bit < 2 * steps]
        # Enough to fill the device, and along a row enough that neighbours read whole cache lines.
        wanted = max(
            target.hardware.compute_units * _ITEMS_PER_UNIT // rows, min(16, steps // 2) if self.along else 1
        )
        if not self.along:
            wanted = min(wanted, most // min(4, rows))
        teams.sort(key=lambda team: abs(team.bit_length() - wanted.bit_length()))
        self.team = teams[variant % len(teams)]
        together = most // self.team
        self.member, place = (f"item % {self.team}", f"item / {self.team}")
        if not self.along:
            self.member, place, self.member_distance = f"item / {together}", f"item % {together}", together
        for accumulation in self.spec.sketch.accumulations if self.team > 1 else ():
            self.shared.append(
                writer.local_array(accumulation.term.dtype, 1 if self.along else self.width, most)
            )
        # Work-items past the last row repeat it, since all of them must reach the barriers.
        row = writer.let("const uint", f"group * {together} + {place}", "i")
        total = writer.size(ix.count(self.rows))
        if not ix.is_multiple(ix.count(self.rows), together):
            self.is_real = writer.named(writer.let("const int", f"{row} < {total}"), ex.BOOL)
            row = writer.let("const uint", f"min({row}, {total} - 1)", "i")
        decode(writer, row, self.rows)
        return Grid(ix.ceil_div(ix.count(self.rows), together), most, variants=min(len(teams), 4))

    def _enter_steps(self, stack: ExitStack) -> None:
        if self.team == 1:
            return super()._enter_steps(stack)
        step = Variable(ix.count(self.steps))
        stack.enter_context(self.writer.loop(step, self.member, step=self.team, unroll=4))
        return decode(self.writer, self.writer.size(step.index), self.steps)

    def _whole(self, position: int, share: Expr) -> Expr:
        accumulation = self.spec.sketch.accumulations[position]
        return self._across_team(accumulation, share, self.shared[position]) if self.team > 1 else share

    def _stores_the_row(self) -> Expr:
        return self.writer.named(f"({self.member} == 0)", ex.BOOL) if self.team > 1 else ex.TRUE

    def _across_team(self, accumulation: Accumulation, total: Expr, shared: str) -> Expr:
        """Combine the members' totals through local memory, eight at a time; each member gets the result."""
        writer, distance = self.writer, self.member_distance
        first = writer.let("const uint", f"item - ({self.member}) * {distance}", "i")
        writer.line(f"{shared}[item] = {writer.vector(total)};")
        left = self.team
        while True:
            writer.line("barrier(CLK_LOCAL_MEM_FENCE);")
            if left <= 8:
                return self._combined(
                    accumulation, [f"{shared}[{first} + {i * distance}]" for i in range(left)]
                )
            left //= 8
            with writer.block(f"if ({self.member} < {left})"):
                parts = [f"{shared}[item + {i * left * distance}]" for i in range(8)]
                writer.line(f"{shared}[item] = {writer.value(self._combined(accumulation, parts))};")

    def _combined(self, accumulation: Accumulation, parts: Sequence[str]) -> Expr:
        if len(parts) == 1:
            dtype = accumulation.term.dtype
            return self.writer.named(
                self.writer.let(f"const {c_type(dtype, self.writer.width)}", parts[0]), dtype
            )
        halves = (self._combined(accumulation, half) for half in (parts[::2], parts[1::2]))
        return accumulation.combiner.combine(*halves)
