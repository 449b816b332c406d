"""Kernels that reduce: one pass over the row for each reduction, and a last one for what they feed."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from clinfer_server.backends.opencl.compiler.codegen.grid import decode, group_size, over_tasks, overlapping
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid, Store
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import MOST_SHUFFLED_STRIDE, KernelWriter
from clinfer_server.backends.opencl.compiler.codegen.nest import Nest, vector_width
from clinfer_server.backends.opencl.compiler.codegen.table import generator
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Reduce
from clinfer_server.backends.opencl.compiler.passes.fusion import Accumulation

_ITEMS_PER_UNIT = 1024


@generator(Reduce)
def write_rows(writer: KernelWriter, variant: int) -> Grid:
    return _Rows(writer).write(variant)


class _Rows:
    """Vectors run `along` the row if that is contiguous, and otherwise across neighbouring rows.

    On a GPU a team of work-items shares each row.
    """

    def __init__(self, writer: KernelWriter) -> None:
        self.writer, self.job = writer, writer.job
        self.nest = Nest(self.job)
        sketch = self.job.sketch
        loads = ex.loads_in(sketch.accumulations[0].term)
        is_contiguous = any(ix.stride_of(load.address, sketch.reduced[-1]) == 1 for load in loads)
        self.along = not self.nest.axes or (is_contiguous and not self._is_too_short())
        self.vector_axis = (self.nest.reduced if self.along else self.nest.axes)[-1]
        self.width = vector_width(self.vector_axis.extent, self.job.target)
        self.chunk = Variable(ix.extent(ix.ceil_div(self.vector_axis.extent, self.width)))
        extent = self.vector_axis.extent
        self.overlaps = self.job.target.is_cpu and isinstance(extent, int) and extent % self.width > 0
        """Instead of a tail, the last vector moves back and repeats some elements."""
        self.rows, self.steps = (
            [self.chunk if loop is self.vector_axis else loop for loop in loops]
            for loops in (self.nest.axes, self.nest.reduced)
        )
        self.team, self.member, self.member_distance, self.group_size = 1, "0", 1, 1
        self.is_real = ex.TRUE
        self.shared: list[str] = []

    def _is_too_short(self) -> bool:
        """Whether a CPU's vectors would be nearly empty along a row, and full across the rows."""
        length, rows = self.nest.reduced[-1].extent, ix.evaluate(self.nest.axes[-1].extent)
        is_short = isinstance(length, int) and length <= MOST_SHUFFLED_STRIDE
        return self.job.target.is_cpu and is_short and rows >= self.job.target.vector_width

    def write(self, variant: int) -> Grid:
        if self.job.target.is_cpu:
            with over_tasks(
                self.writer, self.rows, self.nest.work * ix.evaluate(ix.count(self.steps))
            ) as grid:
                self._write_rows()
        else:
            grid = self._form_teams(variant)
            self._write_rows()
        return grid._replace(method="rows")

    def _form_teams(self, variant: int) -> Grid:
        writer, target = self.writer, self.job.target
        rows, steps = ix.evaluate(ix.count(self.rows)), ix.evaluate(ix.count(self.steps))
        most = (
            group_size(rows * steps, target) if rows >= target.compute_units else group_size(1 << 30, target)
        )
        teams = [1 << bit for bit in range(most.bit_length()) if 1 << bit < 2 * steps]
        # Enough to fill the device, and along a row enough that neighbours read whole cache lines.
        wanted = max(target.compute_units * _ITEMS_PER_UNIT // rows, min(16, steps // 2) if self.along else 1)
        if not self.along:
            wanted = min(wanted, most // min(4, rows))
        teams.sort(key=lambda team: abs(team.bit_length() - wanted.bit_length()))
        self.team, self.group_size = teams[variant % len(teams)], most
        together = most // self.team
        self.member, place = (f"item % {self.team}", f"item / {self.team}")
        if not self.along:
            self.member, place, self.member_distance = f"item / {together}", f"item % {together}", together
        for accumulation in self.job.sketch.accumulations if self.team > 1 else ():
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

    def _write_rows(self) -> None:
        if self.along:
            self._write_passes({})
        else:
            self._each_lane(self._write_passes)

    def _each_lane(self, body: Callable[[dict[Variable, Size]], None]) -> None:
        start = self.chunk.index * self.width
        if self.overlaps:
            start = overlapping(self.writer, self.chunk.index, self.width, self.vector_axis.extent)
            with self.writer.lanes(self.width) as lane:
                return body({self.vector_axis: start + lane})
        return self.writer.each_lane(
            start, self.vector_axis.extent, self.width, lambda lane: body({self.vector_axis: start + lane})
        )

    def _write_passes(self, moves: dict[Variable, Size]) -> None:
        writer, sketch = self.writer, self.job.sketch
        of_rows = [
            store for store in self.job.stores if ix.variables_of(*store.place).isdisjoint(sketch.reduced)
        ]
        waiting = [store for store in self.job.stores if store not in of_rows]
        for position, accumulation in enumerate(sketch.accumulations):
            unknown = {later.result for later in sketch.accumulations[position:]}
            ready = [store for store in waiting if unknown.isdisjoint(ex.loads_in(store.value))]
            waiting = [store for store in waiting if store not in ready]
            total = self._accumulate(accumulation, ready, moves)
            if self.team > 1:
                total = self._across_team(accumulation, total, self.shared[position])
            writer.assume(self.nest.at(moves)(accumulation.result), writer.value(total))
        if of_rows:
            is_first = writer.named(f"({self.member} == 0)", ex.BOOL) if self.team > 1 else ex.TRUE
            with writer.when(is_first):
                self._store(of_rows, self.nest.at(moves))
        if waiting:
            self._each_step(moves, lambda at: self._store(waiting, at))

    def _store(self, stores: Sequence[Store], at: ex.Rewriter) -> None:
        with self.writer.when(self.is_real if stores else ex.TRUE):
            self.writer.store_all(stores, at)

    def _each_step(self, moves: dict[Variable, Size], body: Callable[[ex.Rewriter], None]) -> None:
        writer = self.writer
        with ExitStack() as stack:
            if self.team > 1:
                step = Variable(ix.count(self.steps))
                stack.enter_context(writer.loop(step, self.member, step=self.team, unroll=4))
                decode(writer, writer.size(step.index), self.steps)
            for loop in self.steps if self.team == 1 else ():
                stack.enter_context(writer.loop(loop))
            if self.along:
                self._each_lane(lambda lane_moves: body(self.nest.at(lane_moves)))
            else:
                body(self.nest.at(moves))

    def _accumulate(
        self, accumulation: Accumulation, stores: Sequence[Store], moves: dict[Variable, Size]
    ) -> Expr:
        """One work-item's share of the reduction. A row's tail has a scalar total of its own."""
        writer, (combine, identity) = self.writer, accumulation.combiner
        has_tail = (
            self.along and not self.overlaps and not ix.is_multiple(self.vector_axis.extent, self.width)
        )
        widths = [self.width, *[1] * has_tail] if self.along else [writer.width]
        totals = {
            w: writer.let(c_type(identity.dtype, w), writer.vector(identity, w), "total") for w in widths
        }

        def add(at: ex.Rewriter) -> None:
            total = totals[writer.width]
            term = at(accumulation.term)
            if self.along and self.overlaps:
                is_new = ex.within(
                    at.size(self.vector_axis.index) - self.chunk.index * self.width, self.width
                )
                term = ex.where(is_new, term, identity)
            combined = combine(writer.named(total, identity.dtype), term)
            writer.line(f"{total} = {writer.vector(combined)};")
            self._store(stores, at)

        self._each_step(moves, add)
        if not self.along:
            return writer.named(totals[writer.width], identity.dtype)
        name, width = totals[self.width], self.width
        while width > 1:
            width //= 2
            with writer.lanes(width):
                low, high = (writer.named(f"{name}.{half}", identity.dtype) for half in ("lo", "hi"))
                name = writer.value(combine(low, high))
        if identity.dtype == ex.BOOL:
            name = f"({name} & 1)"
        total = writer.named(name, identity.dtype)
        return combine(total, writer.named(totals[1], identity.dtype)) if has_tail else total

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
