"""What a GPU's GEMM kernels share: a work-group's tile of the result, and the copies of its operands."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.matmul import MatmulKernel
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.targets.gpu.staging import Fetch
from clinfer_server.backends.opencl.targets.gpu.tilings import Tiling
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter


class TiledMatmul(MatmulKernel, ABC):
    def __init__(self, writer: GpuWriter, tiling: Tiling, staged_type: DType, fetchers: int) -> None:
        super().__init__(writer)
        self.tiling = tiling
        self.staging = writer.staging(fetchers, staged_type)
        self.row_tile = Variable(ix.extent(ix.ceil_div(self.rows, tiling.rows)))
        self.column_tile = Variable(ix.extent(ix.ceil_div(self.columns, tiling.columns)))
        # The groups of a convolution lie side by side in each pixel, and share its cache lines.
        is_interleaved = self.matmul.rows[:1] == self.matmul.axes[:1]
        outer = [self.row_tile, self.batch] if is_interleaved else [self.batch, self.row_tile]
        self.loops = [*outer, self.column_tile]
        self.k_tiles = ix.extent(ix.ceil_div(self.k, tiling.chunks * self.staging.chunk_length))

    @abstractmethod
    def write(self) -> Grid: ...

    def fetching(self, k_tile: Size, stage: str) -> AbstractContextManager[None]:
        """Copy a K tile into a stage, with zeros past an edge: clamped loads would contend for one row."""
        tiling, length = self.tiling, self.staging.chunk_length
        origin = k_tile * tiling.chunks * length

        def at_k(operand: Expr, place: dict[Variable, Size], first: Size, lane: Size, exists: Expr) -> Expr:
            if ix.is_multiple(self.k, tiling.chunks * length):
                inside = ex.within(origin, self.k)
            else:
                inside = ex.within(origin + first + (0 if ix.is_multiple(self.k, length) else lane), self.k)
            return ex.masked(
                inside & exists,
                ex.substitute(operand, place | ix.unflatten_loops(origin + first + lane, self.matmul.k)),
            )

        def left(line: Size, first: Size, lane: Size) -> Expr:
            row = self.row_tile.index * tiling.rows + line
            return at_k(self.matmul.a, self.place(row=row), first, lane, self.is_row(row))

        def right(line: Size, first: Size, lane: Size) -> Expr:
            column = self.column_tile.index * self.tiling.columns + self.staged_column(line)
            return at_k(self.matmul.b, self.place(column=column), first, lane, self.is_column(column))

        pointer = self.writer.let("local uint4*", stage, "next")
        return self.staging.fetching(
            Fetch(pointer, tiling.left, left), Fetch(f"{pointer} + {tiling.left.size}", tiling.right, right)
        )

    def staged_column(self, line: Size) -> Size:
        """Which of the tile's columns a line of the right tile holds."""
        return line

    def is_row(self, row: Size) -> Expr:
        return in_range(row, self.rows, self.tiling.rows)

    def is_column(self, column: Size) -> Expr:
        return in_range(column, self.columns, self.tiling.columns)


def in_range(position: Size, limit: Size, tile: int) -> Expr:
    """Whether a row or column of a tile exists. All do if the tiles divide the limit."""
    return ex.TRUE if ix.is_multiple(limit, tile) else ex.within(position, limit)
