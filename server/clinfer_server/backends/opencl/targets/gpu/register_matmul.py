"""The register-tiled GEMM: each work-item sums a small tile of the result, straight from global memory.

Unless K is split, it has no local memory and no barrier, and is right for any group size. It reads operands
in any layout, in vectors along whichever axis is contiguous.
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
        self.row_tile = Variable(ix.extent(ix.ceil_div(self.rows, tiling.rows)))
        self.column_tile = Variable(ix.extent(ix.ceil_div(self.columns, tiling.columns)))
        self.first_row = self.row_tile.index * tiling.rows
        self.first_column = self.column_tile.index * tiling.columns
        self.split = "0"
        """Which part of K the work-item sums."""
        self.sums = [[writer.fresh("sum") for _ in range(tiling.columns)] for _ in range(tiling.rows)]

    def write(self) -> Grid:
        writer, tiling = self.writer, self.tiling
        writer.preamble += self._product.preamble
        tiles_per_group = tiling.group_size // tiling.splits
        tiles, has_tile = self._find_tile(tiles_per_group)
        for row in self.sums:
            writer.line(f"{c_type(self.matmul.dtype)} {', '.join(f'{name} = 0' for name in row)};")
        with writer.block(f"if ({has_tile})"):
            self._write_main_loop()
            if tiling.splits == 1:
                self._write_epilogue()
        if tiling.splits > 1:
            self._finish_splits(tiles_per_group, has_tile)
        return Grid(ix.ceil_div(tiles, tiles_per_group), tiling.group_size)

    def _find_tile(self, tiles_per_group: int) -> tuple[Size, str]:
        """Define the work-item's tile. Returns the count of tiles, padding included, and if it has one."""
        writer, column_tiles = self.writer, self.column_tile.extent
        across = math.gcd(_TILES_ACROSS, column_tiles) if isinstance(column_tiles, int) else _TILES_ACROSS
        down = min(max(1, tiles_per_group // across), power_of_two(ix.evaluate(self.row_tile.extent)))
        blocks = [
            Variable(ix.extent(ix.ceil_div(tile.extent, size)))
            for tile, size in ((self.row_tile, down), (self.column_tile, across))
        ]
        in_block = [Variable(down), Variable(across)]
        loops = [self.batch, *blocks, *in_block]
        check_count(tiles := ix.count(loops))
        if self.tiling.splits > 1:
            self.split = writer.let("const uint", f"item / {tiles_per_group}", "split")
        position = writer.let("const uint", f"group * {tiles_per_group} + item % {tiles_per_group}", "i")
        decode(writer, position, [loop for loop in loops if loop.extent != 1])
        conditions = [f"{position} < {writer.size(tiles)}"]
        for tile, *parts in zip((self.row_tile, self.column_tile), blocks, in_block, strict=True):
            writer.define(tile, place := writer.size(ix.position(parts)))
            conditions += [f"{place} < {writer.size(tile.extent)}"] * (ix.count(parts) != tile.extent)
        return tiles, writer.let("const bool", " && ".join(conditions), "has_tile")

    def _write_main_loop(self) -> None:
        depth = self.tiling.depth
        with self.outer_loops():
            with self.inner_loop(self._inner_k.extent // depth, self.split, self.tiling.splits) as step:
                self.multiply(step * depth, depth)
            self.write_tail()

    @contextmanager
    def outer_loops(self) -> Iterator[None]:
        """Over all of K's axes but the innermost, such as a convolution's taps."""
        with ExitStack() as loops:
            for axis in self._outer_k:
                loops.enter_context(self.writer.loop(axis, unroll=1))
            yield

    @contextmanager
    def inner_loop(self, count: Size, start: str = "0", step: int = 1, stop: str = "") -> Iterator[Size]:
        """`count` may be zero for some shapes, which an extent may not."""
        counter = Variable(count if isinstance(count, int) else self._inner_k.extent)
        with self.writer.loop(counter, start, stop or self.writer.size(count), step, unroll=1):
            yield counter.index

    def write_tail(self) -> None:
        """The steps that do not fill a pass of the main loop."""
        extent, depth = self._inner_k.extent, self.tiling.depth
        if not ix.is_multiple(extent, depth):
            start = f"{self.writer.size(extent // depth * depth)} + {self.split}"
            with self.inner_loop(extent, start, self.tiling.splits) as step:
                self.multiply(step, 1)

    def multiply(self, first_step: Size, depth: int) -> None:
        left, right = self.left(first_step, depth, self.read), self.right(first_step, depth, self.read)
        for step, (i, row) in itertools.product(range(depth), enumerate(self.sums)):
            for j, total in enumerate(row):
                self.writer.line(
                    f"{total} = {self._product.multiply_add(total, left(i, step), right(j, step))};"
                )

    def read(self, value: Expr) -> Sequence[str]:
        name, width = self.writer.value(value), self.writer.width
        return [f"{name}.s{lane:x}" for lane in range(width)] if self.writer.varies(value) else [name] * width

    def left_at(self, row: Size, step: Size) -> Expr:
        return ex.substitute(self.matmul.a, self.place(row=row) | {self._inner_k: step})

    def right_at(self, column: Size, step: Size) -> Expr:
        return ex.substitute(self.matmul.b, self.place(column=column) | {self._inner_k: step})

    def left(self, first_step: Size, depth: int, read: Read) -> Elements:
        rows = self.first_row, self.tiling.rows, self.rows
        return self._elements(self.left_at, *rows, first_step, depth, read)

    def right(self, first_step: Size, depth: int, read: Read) -> Elements:
        columns = self.first_column, self.tiling.columns, self.columns
        return self._elements(self.right_at, *columns, first_step, depth, read)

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
        sums = list(itertools.chain.from_iterable(self.sums))
        shared = writer.local_array(self.matmul.dtype, 1, len(sums) * tiling.group_size)
        for place, total in enumerate(sums):
            writer.line(f"{shared}[{place * tiling.group_size} + item] = {total};")
        writer.line(BARRIER)
        with writer.block(f"if ({has_tile} && {self.split} == 0)"):
            with writer.loop(other := Variable(tiling.splits), start="1", unroll=1):
                item = f"{writer.size(other.index * tiles_per_group)} + item"
                for place, total in enumerate(sums):
                    writer.line(f"{total} += {shared}[{place * tiling.group_size} + {item}];")
            self._write_epilogue()

    def _write_epilogue(self) -> None:
        writer, tiling = self.writer, self.tiling
        width = min(tiling.columns, self.target.hardware.vector_width)
        for (i, sums), j in itertools.product(enumerate(self.sums), range(0, tiling.columns, width)):
            row, column = self.first_row + i, self.first_column + j
            is_row = ex.TRUE if ix.is_multiple(self.rows, tiling.rows) else ex.within(row, self.rows)
            is_whole = ix.is_multiple(self.columns, tiling.columns)
            with writer.when(is_row & (ex.TRUE if is_whole else ex.within(column, self.columns))):
                self.finish(row, column, width, partial(self._results, sums[j : j + width]))

    def _results(self, sums: Sequence[str], offset: Size) -> str:
        """All the sums as a vector; or, in a tail, the one at that offset."""
        writer = self.writer
        type_name = c_type(self.matmul.dtype, writer.width)
        if writer.width == len(sums):
            return writer.let(type_name, f"({type_name})({', '.join(sums)})", "sum")
        choices = "".join(f"{writer.size(offset)} == {j} ? {total} : " for j, total in enumerate(sums[:-1]))
        return writer.let(type_name, choices + sums[-1], "sum")
