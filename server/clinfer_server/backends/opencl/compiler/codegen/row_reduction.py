"""The generator for Reduce: one pass over a row for each fused reduction, and a last for their consumers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from clinfer_server.backends.opencl.compiler.codegen.grid import overlapping_if_room
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.codegen.nest import LoopNest, vector_width
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.passes.fusion import Accumulation
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import Store


def write_rows(writer: KernelWriter, variant: int) -> Grid:
    return RowReduction(writer).write(variant)


class RowReduction:
    """One work-item for each row. Vectors run `along` it if it is contiguous, and else across the rows."""

    def __init__(self, writer: KernelWriter) -> None:
        self.writer, self.spec = writer, writer.spec
        self.nest = LoopNest(self.spec)
        sketch = self.spec.sketch
        loads = ex.loads_in(sketch.accumulations[0].term)
        is_contiguous = any(ix.stride_of(load.address, sketch.reduced[-1]) == 1 for load in loads)
        self.along = not self.nest.axes or (is_contiguous and not self._is_too_short())
        self.vector_axis = (self.nest.reduced if self.along else self.nest.axes)[-1]
        self.width = vector_width(self.vector_axis.extent, self.spec.target)
        self.chunk = Variable(ix.extent(ix.ceil_div(self.vector_axis.extent, self.width)))
        is_even = ix.is_multiple(self.vector_axis.extent, self.width)
        self.overlaps = self.spec.target.heuristics.allows_vector_tails and not is_even
        """Instead of a tail, the last vector moves back and repeats some elements."""
        self.has_tail = not is_even and not (self.overlaps and isinstance(self.vector_axis.extent, int))
        """An open length may be less than one vector."""
        self.rows, self.steps = (
            [self.chunk if loop is self.vector_axis else loop for loop in loops]
            for loops in (self.nest.axes, self.nest.reduced)
        )
        self.is_real = ex.TRUE
        """False for a work-item that repeats a row, and must not store it."""

    def _is_too_short(self) -> bool:
        """Whether vectors had better run across the rows, although a row is contiguous."""
        return False

    def write(self, variant: int) -> Grid:
        with self.writer.over_grid(self.rows, self.nest.work * ix.evaluate(ix.count(self.steps))) as grid:
            self._write_rows()
        return grid._replace(method="rows")

    def _write_rows(self) -> None:
        if self.along:
            self._write_passes({})
        else:
            self._each_lane(self._write_passes)

    def _each_lane(self, body: Callable[[dict[Variable, Size]], None]) -> None:
        writer, width, extent = self.writer, self.width, self.vector_axis.extent
        chunk = self.chunk.index
        start = overlapping_if_room(writer, chunk, width, extent) if self.overlaps else chunk * width
        limit = extent if self.has_tail else width
        writer.each_lane(start, limit, width, lambda lane: body({self.vector_axis: start + lane}))

    def _write_passes(self, moves: dict[Variable, Size]) -> None:
        writer, sketch = self.writer, self.spec.sketch
        of_rows = [
            store for store in self.spec.stores if ix.variables_of(*store.place).isdisjoint(sketch.reduced)
        ]
        waiting = [store for store in self.spec.stores if store not in of_rows]
        for position, accumulation in enumerate(sketch.accumulations):
            unknown = {later.result for later in sketch.accumulations[position:]}
            ready = [store for store in waiting if unknown.isdisjoint(ex.loads_in(store.value))]
            waiting = [store for store in waiting if store not in ready]
            total = self._whole(position, self._accumulate(accumulation, ready, moves))
            writer.assume(self.nest.at(moves)(accumulation.result), writer.value(total))
        if of_rows:
            with writer.when(self._stores_the_row()):
                self._store(of_rows, self.nest.at(moves))
        if waiting:
            self._each_step(moves, lambda at: self._store(waiting, at))

    def _store(self, stores: Sequence[Store], at: ex.Rewriter) -> None:
        with self.writer.when(self.is_real if stores else ex.TRUE):
            self.writer.store_all(stores, at)

    def _each_step(self, moves: dict[Variable, Size], body: Callable[[ex.Rewriter], None]) -> None:
        with ExitStack() as stack:
            self._enter_steps(stack)
            if self.along:
                self._each_lane(lambda lane_moves: body(self.nest.at(lane_moves)))
            else:
                body(self.nest.at(moves))

    def _enter_steps(self, stack: ExitStack) -> None:
        """Open the loops over this work-item's share of a row."""
        for loop in self.steps:
            stack.enter_context(self.writer.loop(loop))

    def _whole(self, position: int, share: Expr) -> Expr:
        """The row's total for that accumulation, given this work-item's share of it."""
        return share

    def _stores_the_row(self) -> Expr:
        """Whether this work-item stores the results that have one value for each row."""
        return ex.TRUE

    def _accumulate(
        self, accumulation: Accumulation, stores: Sequence[Store], moves: dict[Variable, Size]
    ) -> Expr:
        """One work-item's share of the reduction. A row's tail has a scalar total of its own."""
        writer, (combine, identity) = self.writer, accumulation.combiner
        widths = [self.width, *[1] * self.has_tail] if self.along else [writer.width]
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
        return combine(total, writer.named(totals[1], identity.dtype)) if self.has_tail else total
