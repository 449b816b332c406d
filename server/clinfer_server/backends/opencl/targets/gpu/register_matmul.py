"""The register-tiled GEMM: each work-item sums a small tile of the result, straight from global memory.

Unless K is split, it has no local memory and no barrier, and is right for any group size. It reads operands
in any layout, in vectors along whichever axis is contiguous.

With broadcasts, a subgroup's tiles lie side by side. Each lane loads one vector of their common rows, and
the others read it from that lane's registers.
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
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant
from clinfer_server.backends.opencl.targets.gpu.inner_product import InnerProduct
from clinfer_server.backends.opencl.targets.gpu.register_tilings import RegisterTiling, power_of_two
from clinfer_server.backends.opencl.targets.gpu.staging import BARRIER
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter

_TILES_ACROSS = 8
"""A work-group's tiles form a block this wide, so that they share both operands' cache lines."""

Elements: TypeAlias = Callable[[int, int], str]
"""The C name of an operand's element, by its row or column in the tile and its step. It loads on demand."""
Read: TypeAlias = Callable[[Expr], Sequence[str]]
"""Loads an expression at the writer's width, and names the components."""


class RegisterMatmul(MatmulKernel):
    def __init__(self, writer: GpuWriter, tiling: RegisterTiling, product: InnerProduct) -> None:
        super().__init__(writer)
        self.tiling, self._product = tiling, product
        *self._outer_k, self._inner_k = self.matmul.k or [Variable(1)]
        self._row_tile = Variable(ix.extent(ix.ceil_div(self.rows, tiling.rows)))
        self._column_tile = Variable(ix.extent(ix.ceil_div(self.columns, tiling.columns)))
        self._first_row = self._row_tile.index * tiling.rows
        self._first_column = self._column_tile.index * tiling.columns
        self._split = "0"
        """Which part of K the work-item sums."""
        self._has_columns = ex.TRUE
        """False in a work-item past the last column, which only loads for the rest of its subgroup."""
        self._sums = [[writer.fresh("sum") for _ in range(tiling.columns)] for _ in range(tiling.rows)]

    def write(self) -> Grid:
        writer, tiling = self.writer, self.tiling
        writer.preamble += self._product.preamble
        tiles_per_group = tiling.group_size // tiling.splits
        tiles, has_tile = self._find_tile(tiles_per_group)
        for row in self._sums:
            writer.line(f"{c_type(self.matmul.dtype)} {', '.join(f'{name} = 0' for name in row)};")
        with writer.block(f"if ({has_tile})"):
            self._write_main_loop()
            if tiling.splits == 1:
                self._write_epilogue()
        if tiling.splits > 1:
            self._finish_splits(tiles_per_group, has_tile)
        if tiling.subgroup_size > 1:
            writer.preamble += f"__attribute__((intel_reqd_sub_group_size({tiling.subgroup_size})))\n"
        return Grid(ix.ceil_div(tiles, tiles_per_group), tiling.group_size)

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
            self._split = writer.let("const uint", f"item / {tiles_per_group}", "split")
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

    def _write_main_loop(self) -> None:
        depth = self.tiling.depth
        with self._outer_loops():
            with self._inner_loop(self._inner_k.extent // depth, self._split, self.tiling.splits) as step:
                self._multiply(step * depth, depth)
            self._write_tail()

    @contextmanager
    def _outer_loops(self) -> Iterator[None]:
        """Over all of K's axes but the innermost, such as a convolution's taps."""
        with ExitStack() as loops:
            for axis in self._outer_k:
                loops.enter_context(self.writer.loop(axis, unroll=1))
            yield

    @contextmanager
    def _inner_loop(self, count: Size, start: str = "0", step: int = 1, stop: str = "") -> Iterator[Size]:
        """`count` may be zero for some shapes, which an extent may not."""
        counter = Variable(count if isinstance(count, int) else self._inner_k.extent)
        with self.writer.loop(counter, start, stop or self.writer.size(count), step, unroll=1):
            yield counter.index

    def _write_tail(self) -> None:
        """The steps that do not fill a pass of the main loop."""
        extent, depth = self._inner_k.extent, self.tiling.depth
        if not ix.is_multiple(extent, depth):
            start = f"{self.writer.size(extent // depth * depth)} + {self._split}"
            with self._inner_loop(extent, start, self.tiling.splits) as step:
                self._multiply(step, 1)

    def _multiply(self, first_step: Size, depth: int) -> None:
        left, right = self._operands(first_step, depth, self._read)
        for step, (i, row) in itertools.product(range(depth), enumerate(self._sums)):
            for j, total in enumerate(row):
                self.writer.line(
                    f"{total} = {self._product.multiply_add(total, left(i, step), right(j, step))};"
                )

    def _read(self, value: Expr) -> Sequence[str]:
        name, width = self.writer.value(value), self.writer.width
        return [f"{name}.s{lane:x}" for lane in range(width)] if self.writer.varies(value) else [name] * width

    def _left_at(self, row: Size, step: Size) -> Expr:
        return ex.substitute(self.matmul.a, self.place(row=row) | {self._inner_k: step})

    def _right_at(self, column: Size, step: Size) -> Expr:
        return ex.substitute(self.matmul.b, self.place(column=column) | {self._inner_k: step})

    def _operands(self, first_step: Size, depth: int, read: Read) -> tuple[Elements, Elements]:
        tiling, steps = self.tiling, (first_step, depth, read)
        if tiling.subgroup_size > 1 and depth == tiling.depth:
            left = self._broadcast_left(first_step, read)
        else:
            left = self._elements(self._left_at, self._first_row, tiling.rows, self.rows, *steps)
        return left, self._elements(self._right_at, self._first_column, tiling.columns, self.columns, *steps)

    def _broadcast_left(self, first_step: Size, read: Read) -> Elements:
        writer, width = self.writer, self.tiling.left_elements
        lanes_per_row = self.tiling.depth // width
        row = writer.variable(self.tiling.rows, f"get_sub_group_local_id() / {lanes_per_row}")
        vector = writer.variable(lanes_per_row, f"get_sub_group_local_id() % {lanes_per_row}")
        row = self.clamped(self._first_row + row, self.rows)
        with writer.lanes(width) as lane:
            own = read(self._left_at(row, first_step + vector * width + lane))
        return lambda i, step: (
            f"sub_group_broadcast({own[step % width]}, {i * lanes_per_row + step // width})"
        )

    def _elements(
        self,
        operand: Callable[[Size, Size], Expr],
        first: Size,
        lines: int,
        limit: Size,
        first_step: Size,
        depth: int,
        read: Read,
    ) -> Elements:
        """A line is a row of the left operand, or a column of the right. `limit` counts them all."""
        writer = self.writer
        is_whole = ix.is_multiple(limit, lines)

        @cache
        def along_lines(step: int) -> Sequence[str]:
            with writer.lanes(lines) as lane:
                return read(operand(first + lane, first_step + step))

        @cache
        def along_k(line: int) -> Sequence[str]:
            place = first + line if is_whole or line == 0 else self.clamped(first + line, limit)
            with writer.lanes(depth) as lane:
                return read(operand(place, first_step + lane))

        with writer.lanes(lines) as lane:
            loads = [load for load in ex.loads_in(operand(first + lane, first_step)) if writer.varies(load)]
            is_contiguous = all(
                writer.lane_stride(x.address) == 1 and not writer.varies(x.mask) for x in loads
            )
            if loads and is_contiguous and (is_whole or all(map(self._stays_in_panel, loads))):
                return lambda line, step: along_lines(step)[line]
        return lambda line, step: along_k(line)[step]

    def _stays_in_panel(self, load: Expr) -> bool:
        """Whether a vector of weights that hangs over the last column reads only its panel's padding."""
        writer, tensor = self.writer, load.tensor
        return (
            isinstance(tensor, Constant)
            and ix.is_multiple(tensor.size, writer.width)
            and writer.is_aligned_vector(load.address)
        )

    def _finish_splits(self, tiles_per_group: int, has_tile: str) -> None:
        """The first split adds the others' sums to its own, and writes the results."""
        writer, tiling = self.writer, self.tiling
        sums = list(itertools.chain.from_iterable(self._sums))
        shared = writer.local_array(self.matmul.dtype, 1, len(sums) * tiling.group_size)
        for place, total in enumerate(sums):
            writer.line(f"{shared}[{place * tiling.group_size} + item] = {total};")
        writer.line(BARRIER)
        with writer.block(f"if ({has_tile} && {self._split} == 0)"):
            with writer.loop(other := Variable(tiling.splits), start="1", unroll=1):
                item = f"{writer.size(other.index * tiles_per_group)} + item"
                for place, total in enumerate(sums):
                    writer.line(f"{total} += {shared}[{place * tiling.group_size} + {item}];")
            self._write_epilogue()

    def _write_epilogue(self) -> None:
        writer, tiling = self.writer, self.tiling
        width = min(tiling.columns, self.target.hardware.vector_width)
        for (i, sums), j in itertools.product(enumerate(self._sums), range(0, tiling.columns, width)):
            row, column = self._first_row + i, self._first_column + j
            is_row = ex.TRUE if ix.is_multiple(self.rows, tiling.rows) else ex.within(row, self.rows)
            is_whole = ix.is_multiple(self.columns, tiling.columns)
            with writer.when(
                is_row & self._has_columns & (ex.TRUE if is_whole else ex.within(column, self.columns))
            ):
                self.finish(row, column, width, partial(self._results, sums[j : j + width]))

    def _results(self, sums: Sequence[str], offset: Size) -> str:
        """All the sums as a vector; or, in a tail, the one at that offset."""
        writer = self.writer
        type_name = c_type(self.matmul.dtype, writer.width)
        if writer.width == len(sums):
            return writer.let(type_name, f"({type_name})({', '.join(sums)})", "sum")
        choices = "".join(f"{writer.size(offset)} == {j} ? {total} : " for j, total in enumerate(sums[:-1]))
        return writer.let(type_name, choices + sums[-1], "sum")
