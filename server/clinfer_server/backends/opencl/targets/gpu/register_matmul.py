"""The register-tiled GEMM: each work-item sums a small tile of the result, straight from global memory.

Unless K is split, it has no local memory and no barrier, and is right for any group size. It reads operands
in any layout, in vectors along whichever axis is contiguous.

With broadcasts, a subgroup's tiles lie side by side. Each lane loads one vector of their common rows, and
the others read it from that lane's registers.

The loops' stops are arguments even if they are fixed. Mesa would unroll a short loop in spite of the pragma,
move all its loads to the top, and spill them.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import TypeAlias

from clinfer_server.backends.opencl.compiler.codegen.grid import decode
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.matmul import MatmulKernel
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type, check_count
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.targets.gpu.cursors import Cursors
from clinfer_server.backends.opencl.targets.gpu.operand import Operand
from clinfer_server.backends.opencl.targets.gpu.register_tilings import RegisterTiling, power_of_two
from clinfer_server.backends.opencl.targets.gpu.staging import BARRIER
from clinfer_server.backends.opencl.targets.gpu.tiled_matmul import in_range
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter

_TILES_ACROSS = 8
"""A work-group's tiles form a block this wide, so that they share both operands' cache lines."""

Elements: TypeAlias = Callable[[int, int], str]
"""The C name of an operand's element, by its row or column in the tile and its step. It loads on demand."""
Read: TypeAlias = Callable[[Expr], Sequence[str]]
"""Loads an expression at the writer's width, and names the components."""


class RegisterMatmul(MatmulKernel):
    def __init__(self, writer: GpuWriter, tiling: RegisterTiling, left: Operand, right: Operand) -> None:
        super().__init__(writer)
        self.tiling = tiling
        self._left, self._right, self._inner_k = left, right, left.inner_k
        self._row_tile = Variable(ix.extent(ix.ceil_div(self.rows, tiling.rows)))
        self._column_tile = Variable(ix.extent(ix.ceil_div(self.columns, tiling.columns)))
        self._first_row = self._row_tile.index * tiling.rows
        self._first_column = self._column_tile.index * tiling.columns
        self._split: Size = 0
        """Which part of K the work-item sums."""
        self._has_columns = ex.TRUE
        """False in a work-item past the last column, which only loads for the rest of its subgroup."""
        self._sums = [[writer.fresh("sum") for _ in range(tiling.columns)] for _ in range(tiling.rows)]

    @property
    def _unroll(self) -> int:
        """For the loop that adds up the splits."""
        return 1

    def write(self) -> Grid:
        writer, tiling = self.writer, self.tiling
        tiles_per_group = tiling.group_size // tiling.splits
        tiles, has_tile = self._find_tile(tiles_per_group)
        for row in self._sums:
            writer.line(f"{c_type(self.matmul.dtype)} {', '.join(f'{name} = 0' for name in row)};")
        self._place_lines()
        with writer.block(f"if ({has_tile})"):
            self._write_main_loop()
            if tiling.splits == 1:
                self._write_epilogue()
        if tiling.splits > 1:
            self._finish_splits(tiles_per_group, has_tile)
        if tiling.subgroup_size > 1:
            writer.preamble += f"__attribute__((intel_reqd_sub_group_size({tiling.subgroup_size})))\n"
        busy_items = min(tiles_per_group, ix.evaluate(tiles)) * tiling.splits
        return Grid(ix.ceil_div(tiles, tiles_per_group), tiling.group_size, busy_items=busy_items)

    def _find_tile(self, tiles_per_group: int) -> tuple[Size, str]:
        """Define the work-item's tile. Returns the count of tiles, padding included, and if it has one."""
        writer, tiling = self.writer, self.tiling
        row_tiles, column_tiles = self._row_tile.extent, self._column_tile.extent
        across = math.gcd(_TILES_ACROSS, column_tiles) if isinstance(column_tiles, int) else _TILES_ACROSS
        item = "item"
        if tiling.subgroup_size > 1:
            across = tiling.subgroup_size
            item = f"(get_sub_group_id() * {across} + get_sub_group_local_id())"
        down = min(max(1, tiles_per_group // across), power_of_two(ix.evaluate(row_tiles)))
        rows = Variable(ix.extent(ix.ceil_div(row_tiles, down))), Variable(down)
        columns = Variable(ix.extent(ix.ceil_div(column_tiles, across))), Variable(across)
        loops = [self.batch, rows[0], columns[0], rows[1], columns[1]]
        check_count(tiles := ix.count(loops))
        if tiling.splits > 1:
            self._split = writer.variable(tiling.splits, f"item / {tiles_per_group}")
            item = f"item % {tiles_per_group}"
        position = writer.let("const uint", f"group * {tiles_per_group} + {item}", "i")
        decode(writer, position, [loop for loop in loops if loop.extent != 1])
        row, column = ix.position(rows), ix.position(columns)
        writer.define(self._row_tile, writer.size(row))
        writer.define(self._column_tile, writer.size(self.clamped(column, column_tiles)))
        is_inside = ex.within(row, row_tiles)
        if tiling.subgroup_size > 1:
            self._has_columns = ex.within(column, column_tiles)
        else:
            is_inside &= ex.within(column, column_tiles)
        has_tile = f"{position} < {writer.size(tiles)} && {writer.value(is_inside)}"
        return tiles, writer.let("const bool", has_tile.removesuffix(" && 1"), "has_tile")

    def _place_lines(self) -> None:
        """Define the rows and columns that the work-item loads. Past an edge, they repeat the last."""
        writer, tiling = self.writer, self.tiling

        def lines(first: Size, count: int, limit: Size) -> list[Size]:
            is_whole = ix.is_multiple(limit, count)
            return [first + i if is_whole or i == 0 else self.clamped(first + i, limit) for i in range(count)]

        self._columns = lines(self._first_column, tiling.columns, self.columns)
        if tiling.subgroup_size > 1:
            lanes_per_row = tiling.subgroup_size // tiling.rows
            row = writer.variable(tiling.rows, f"get_sub_group_local_id() / {lanes_per_row}")
            self._own_row = self.clamped(self._first_row + row, self.rows)
            self._own_vector = writer.variable(lanes_per_row, f"get_sub_group_local_id() % {lanes_per_row}")
        else:
            self._rows = lines(self._first_row, tiling.rows, self.rows)

    def _write_main_loop(self) -> None:
        with self._outer_loops():
            self._write_passes(*self._own_passes())
            self._write_tail()

    @contextmanager
    def _outer_loops(self) -> Iterator[None]:
        """Over all of K's axes but the inner one: a convolution's taps, for example."""
        with ExitStack() as loops:
            for axis in self.matmul.k:
                if axis is not self._inner_k:
                    stop = self.writer.as_argument(axis.extent)
                    loops.enter_context(self.writer.loop(axis, stop=stop, unroll=1))
            yield

    def _own_passes(self) -> tuple[Size, str]:
        """Where this work-item's whole passes along the inner axis start and stop."""
        writer, splits = self.writer, self.tiling.splits
        passes = self._inner_k.extent // self.tiling.depth
        start = self._split * (share := ix.ceil_div(passes, splits))
        stop = f"{writer.size(start)} + {writer.as_argument(share)}"
        return start, stop if share * splits == passes else f"min({stop}, {writer.size(passes)})"

    def _write_passes(self, start: Size, stop: str) -> None:
        self._write_steps(start, stop, self.tiling.depth)

    def _write_tail(self) -> None:
        """The first split takes the steps that do not fill a pass."""
        extent, depth = self._inner_k.extent, self.tiling.depth
        if not ix.is_multiple(extent, depth):
            with self.writer.when(ex.within(self._split, 1)):
                self._write_steps(extent // depth * depth, self.writer.as_argument(extent), 1)

    def _write_steps(self, start: Size, stop: str, depth: int) -> None:
        with (
            self._cursors(start, depth) as (counter, cursors),
            self.writer.loop(counter, self.writer.size(start), stop, unroll=1),
        ):
            self._multiply(counter.index * depth, depth)
            cursors.advance()

    @contextmanager
    def _cursors(self, start: Size, depth: int) -> Iterator[tuple[Variable, Cursors]]:
        """The counter of a loop along the inner axis, and the cursors through which its loads go."""
        writer, extent = self.writer, self._inner_k.extent
        counter = Variable(extent // depth if ix.is_multiple(extent, depth) else extent)
        with writer.hoisting() as before_loop:
            cursors = Cursors(writer, counter, start, before_loop)
            with writer.reading_by(cursors.read if self.tiling.has_cursors else None):
                yield counter, cursors

    def _multiply(self, first_step: Size, depth: int) -> None:
        left, right = self._operands(first_step, depth, self._read)
        for step, (i, row) in itertools.product(range(depth), enumerate(self._sums)):
            for j, total in enumerate(row):
                self.writer.line(f"{total} += {left(i, step)} * {right(j, step)};")

    def _read(self, value: Expr) -> Sequence[str]:
        name, width = self.writer.value(value), self.writer.width
        return [f"{name}.s{lane:x}" for lane in range(width)] if self.writer.varies(value) else [name] * width

    def _operands(self, first_step: Size, depth: int, read: Read) -> tuple[Elements, Elements]:
        tiling, steps = self.tiling, (first_step, depth, read)
        if tiling.subgroup_size > 1:
            left = self._broadcast_left(*steps)
        else:
            left = self._elements(self._left, self._rows, *steps)
        return left, self._elements(self._right, self._columns, *steps)

    def _broadcast_left(self, first_step: Size, depth: int, read: Read) -> Elements:
        """The lanes of a row divide a pass's steps. A single step is loaded by them all."""
        lanes_per_row = self.tiling.subgroup_size // self.tiling.rows
        width, vector = (depth // lanes_per_row, self._own_vector) if depth > 1 else (1, 0)
        with self.writer.lanes(width) as lane:
            own = read(self._at(self._left, self._own_row, first_step + vector * width + lane))
        return lambda i, step: (
            f"sub_group_broadcast({own[step % width]}, {i * lanes_per_row + step // width})"
        )

    def _elements(
        self, operand: Operand, lines: Sequence[Size], first_step: Size, depth: int, read: Read
    ) -> Elements:
        @cache
        def along_lines(step: int) -> Sequence[str]:
            with self.writer.lanes(len(lines)) as lane:
                return read(self._at(operand, lines[0] + lane, first_step + step))

        @cache
        def along_k(line: int) -> Sequence[str]:
            with self.writer.lanes(depth) as lane:
                return read(self._at(operand, lines[line], first_step + lane))

        if operand.layout.is_read_by_step(len(lines)):
            return lambda line, step: along_lines(step)[line]
        return lambda line, step: along_k(line)[step]

    def _at(self, operand: Operand, line: Size, step: Size) -> Expr:
        return ex.substitute(operand.at(line, step), ix.unflatten_loops(self.batch.index, self.matmul.batch))

    def _finish_splits(self, tiles_per_group: int, has_tile: str) -> None:
        """The first split adds the others' sums to its own, and writes the results."""
        writer, tiling = self.writer, self.tiling
        vector = c_type(self.matmul.dtype, tiling.columns)
        shared = writer.local_array(self.matmul.dtype, tiling.columns, tiling.rows * tiling.group_size)
        for i, row in enumerate(self._sums):
            writer.line(f"{shared}[{i * tiling.group_size} + item] = ({vector})({', '.join(row)});")
        writer.line(BARRIER)
        with writer.block(f"if ({has_tile} && {writer.size(self._split)} == 0)"):
            other = Variable(tiling.splits)
            with writer.loop(other, "1", writer.as_argument(tiling.splits), unroll=self._unroll):
                item = f"{writer.size(other.index * tiles_per_group)} + item"
                for i, row in enumerate(self._sums):
                    part = writer.let(f"const {vector}", f"{shared}[{i * tiling.group_size} + {item}]")
                    for j, total in enumerate(row):
                        writer.line(f"{total} += {part}{f'.s{j}' * (tiling.columns > 1)};")
            self._write_epilogue()

    def _write_epilogue(self) -> None:
        writer, tiling = self.writer, self.tiling
        width = min(tiling.columns, self.target.hardware.vector_width)
        for (i, sums), j in itertools.product(enumerate(self._sums), range(0, tiling.columns, width)):
            row, column = self._first_row + i, self._first_column + j
            is_inside = in_range(row, self.rows, tiling.rows) & in_range(column, self.columns, tiling.columns)
            with writer.when(is_inside & self._has_columns):
                self.finish(row, column, width, partial(self._results, sums[j : j + width]))

    def _results(self, sums: Sequence[str], offset: Size) -> str:
        """All the sums as a vector; or, in a tail, the one at that offset."""
        writer = self.writer
        type_name = c_type(self.matmul.dtype, writer.width)
        if writer.width == len(sums):
            return writer.let(type_name, f"({type_name})({', '.join(sums)})", "sum")
        choices = "".join(f"{writer.size(offset)} == {j} ? {total} : " for j, total in enumerate(sums[:-1]))
        return writer.let(type_name, choices + sums[-1], "sum")
