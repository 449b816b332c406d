"""A CPU's GEMM, after Goto and BLIS: a micro-kernel of vector accumulators, over packed panels of B.

Rows are blocked for the cache; K is not, so that the fused epilogue sees complete sums.
"""

from clinfer_server.backends.opencl.compiler.codegen.grid import overlapping
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.matmul import MatmulKernel
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant
from clinfer_server.backends.opencl.targets.cpu.matmul_lowering import is_contiguous, panel_width
from clinfer_server.backends.opencl.targets.cpu.micro_kernel import MicroKernel
from clinfer_server.backends.opencl.targets.cpu.tasks import over_tasks
from clinfer_server.backends.opencl.targets.cpu.writer import CpuWriter

_CACHED_ELEMENTS = 1 << 16
"""How much of one operand stays in a core's cache while the other passes."""
_MIN_BLOCK_ROWS = 200
"""Rows that share a panel, so that fetching it from memory hides behind their arithmetic."""
_STREAMS = 4
"""A matrix-vector product reads a panel in so many places at once, which keeps more reads in flight."""


def write_cpu_matmul(writer: CpuWriter, variant: int) -> Grid:
    return _CpuMatmul(writer, variant).write()


class _CpuMatmul(MicroKernel):
    def __init__(self, writer: CpuWriter, variant: int) -> None:
        super().__init__(writer, panel_width(MatmulKernel(writer).columns, writer.target))
        choices = self.mr_choices()
        self.mr, self.variants = choices[variant % len(choices)], len(choices)
        self.tiles = ix.extent(ix.ceil_div(self.rows, self.mr))

    def write(self) -> Grid:
        writer, (block, tile_in_block) = self.writer, self._blocks()
        tile = block.index * tile_in_block.extent + tile_in_block.index
        work = ix.evaluate(self.k) * self.mr * self.vectors
        with (
            over_tasks(writer, [self.batch, block, self.panel, tile_in_block], work) as grid,
            writer.when(ex.within(tile, self.tiles)),
        ):
            tile = writer.variable(self.tiles, writer.size(tile))
            first, column = overlapping(writer, tile, self.mr, self.rows), self._first_column()

            def write_tile() -> None:
                matmul, prefetch = self.matmul, self._start_prefetching(tile_in_block)
                self.keep_sums(
                    0, self.write_tile(matmul.a, matmul.b, matmul.k, first, self.mr, column, prefetch)
                )

            few = max(1, self.mr // 3) * self.has_single_rows
            count = self.rows_from(first, self.mr) if few else ""
            self.declare_sums(self.mr)
            self.write_by_count(
                count,
                few,
                lambda: self.write_each_row(first, column, count, parts=_STREAMS, depth=2),
                write_tile,
            )
            self.write_epilogue(first, column, self.mr)
        return grid._replace(method=self.matmul.method, variants=self.variants)

    def _first_column(self) -> Size:
        """Packed panels are padded. In a plain matrix the last one moves back instead."""
        span = self.vectors * self.width
        if is_contiguous(self.matmul.b, self.matmul.columns):
            return overlapping(self.writer, self.panel.index, span, self.columns)
        return self.panel.index * span

    def _blocks(self) -> tuple[Variable, Variable]:
        """Blocks of rows, and the tiles in one. They share each panel, unless all of B fits the cache."""
        rows, columns, k = map(ix.evaluate, (self.rows, self.columns, self.k))
        if columns * k <= _CACHED_ELEMENTS and columns <= rows * 4:
            return Variable(self.tiles), Variable(1)
        blocks = ix.ceil_div(self.tiles, max(_CACHED_ELEMENTS // k, _MIN_BLOCK_ROWS) // self.mr + 1)
        cores = 1 if self.writer.spec.is_tile_fused else self.target.hardware.compute_units
        if 2 * rows * (k + columns) >= k * columns * cores:
            blocks = ix.ceil_div(blocks, cores) * cores  # so that a core keeps its rows from layer to layer
        block = Variable(ix.extent(blocks))
        return block, Variable(ix.extent(ix.ceil_div(self.tiles, block.extent)))

    def _start_prefetching(self, tile_in_block: Variable) -> str | None:
        """A statement for each k, by which the tiles of a block together prefetch the next panel."""
        loads = [load for load in ex.loads_in(self.matmul.b) if isinstance(load.tensor, Constant)]
        if not loads or tile_in_block.extent == 1:
            return None
        weights = max(loads, key=lambda load: int(load.tensor.size))
        writer, span = self.writer, self.vectors * self.width
        place = self.place(column=(self.panel.index + 1) * span) | dict.fromkeys(self.matmul.k, 0)
        panel = writer.pointer(weights.tensor, ix.substitute(weights.address, place))
        stride = ix.ceil_div(span * weights.tensor.dtype.itemsize, tile_in_block.extent)
        share = writer.size(tile_in_block.index * self.k * stride)
        ahead = writer.let("global const char*", f"(global const char*){panel} + {share}", "ahead")
        return f"PREFETCH({ahead} += {writer.size(stride)});"
