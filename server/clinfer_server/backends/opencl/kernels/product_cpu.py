"""The matrix product on a CPU: a tile of vector accumulators in registers, over panels of columns."""

from collections.abc import Sequence
from contextlib import ExitStack

from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir import index as ix
from clinfer_server.backends.opencl.ir.expr import Expr
from clinfer_server.backends.opencl.ir.index import Size, Variable
from clinfer_server.backends.opencl.ir.products import panel_width
from clinfer_server.backends.opencl.kernels.grid import count, decode, task_count
from clinfer_server.backends.opencl.kernels.kernel import Grid
from clinfer_server.backends.opencl.kernels.matrix import Matrix
from clinfer_server.backends.opencl.kernels.memory import KernelWriter, address_of
from clinfer_server.backends.opencl.kernels.writer import c_type

_CACHED_ELEMENTS = 1 << 16
"""How much of the left operand stays in a core's cache while the panels pass."""


def write_cpu_product(writer: KernelWriter, variant: int) -> Grid:
    return _CpuProduct(writer, variant).write()


class _CpuProduct(Matrix):
    def __init__(self, writer: KernelWriter, variant: int) -> None:
        super().__init__(writer)
        self.width = self.target.vector_width
        self.vectors = panel_width(self.columns, self.target) // self.width
        self.heights = self._heights()
        self.height = self.heights[variant % len(self.heights)]
        self.tile = Variable(ix.extent(ix.ceil_div(self.rows, self.height)))
        self.panel = Variable(ix.extent(ix.ceil_div(self.columns, self.vectors * self.width)))

    def _heights(self) -> list[int]:
        """Rows in a register tile, the best first. AVX2 has 16 vector registers, the others 32."""
        rows = ix.evaluate(self.rows)
        most = min(8, (12 if self.width == 8 else 24) // self.vectors)

        def cost(height: int) -> float:
            return -(-rows // height) * (max(height * self.vectors, 8) + 1.5)

        return sorted(range(1, most + 1), key=cost)[:3]

    def write(self) -> Grid:
        writer = self.writer
        tiles, panels = self._task_shape()
        blocks = [
            Variable(ix.extent(ix.ceil_div(v.extent, n)))
            for v, n in ((self.tile, tiles), (self.panel, panels))
        ]
        decode(writer, "group", [self.batch, *blocks])
        with ExitStack() as stack:
            for loop, block, length in ((self.panel, blocks[1], panels), (self.tile, blocks[0], tiles)):
                stop = f"min({writer.size(block.index * length + length)}, {writer.size(loop.extent)})"
                stack.enter_context(writer.loop(loop, writer.size(block.index * length), stop))
            self._write_epilogue(self._write_sums())
        return Grid(count([self.batch, *blocks]), 1, self.product.method, len(self.heights))

    def _task_shape(self) -> tuple[int, int]:
        """Tiles and panels in one task. Tasks divide the larger operand, so that it is read once."""
        batches, tiles, panels, depth = map(
            ix.evaluate, (self.batches, self.tile.extent, self.panel.extent, self.depth)
        )
        work = batches * tiles * panels * depth * self.height * self.vectors
        wanted = -(-task_count(work, self.target) // batches)
        fresh = ix.evaluate(self.product.depth[-1].extent) if self.product.depth else 1
        row_blocks = -(-tiles * self.height * fresh // _CACHED_ELEMENTS)
        if tiles * self.height >= panels * self.vectors * self.width:
            row_blocks = max(row_blocks, wanted)
        row_blocks = min(tiles, max(row_blocks, -(-wanted // panels)))
        return -(-tiles // row_blocks), -(-panels // min(panels, -(-wanted // row_blocks)))

    def _write_sums(self) -> list[str]:
        writer, dtype = self.writer, self.product.dtype
        sums = [writer.let(c_type(dtype, self.width), "0", "sum") for _ in range(self.height * self.vectors)]
        loops, renaming = _depth_loops(self.product.depth, (self.product.a, self.product.b))
        rows = [self.clamped(self.tile.index * self.height + i, self.rows) for i in range(self.height)]
        with ExitStack() as stack, writer.lanes(self.width) as lane:
            columns = [(self.panel.index * self.vectors + j) * self.width + lane for j in range(self.vectors)]
            lefts = [ex.substitute(self.product.a, self.place(row=row) | renaming) for row in rows]
            rights = [
                ex.substitute(self.product.b, self.place(column=column) | renaming) for column in columns
            ]
            for loop in loops[:-1]:
                stack.enter_context(writer.loop(loop, unroll=1))
            for load in ex.loads_in(*lefts, *rights):
                writer.stream(load, loops[-1])
            with writer.loop(loops[-1], unroll=2):
                vectors = [writer.vector(right) for right in rights]
                for i, left in enumerate(lefts):
                    scalar = writer.value(left)
                    for j, vector in enumerate(vectors):
                        writer.line(f"{sums[i * self.vectors + j]} += {scalar} * {vector};")
        return sums

    def _write_epilogue(self, sums: Sequence[str]) -> None:
        """The sums pass through an array, so that the fused operators are compiled once, in a loop."""
        writer, dtype = self.writer, self.product.dtype
        writer.line(f"const {c_type(dtype, self.width)} sums[] = {{{', '.join(sums)}}};")
        i, j = Variable(self.height), Variable(self.vectors)
        row = self.tile.index * self.height + i.index
        column = (self.panel.index * self.vectors + j.index) * self.width

        def results(offset: Size) -> str:
            vector = f"sums + {writer.size(i.index * self.vectors + j.index)}"
            whole = writer.width == self.width
            return (
                f"(*({vector}))" if whole else f"((const {c_type(dtype)}*)({vector}))[{writer.size(offset)}]"
            )

        in_rows, in_columns = ex.within(row, self.rows), ex.within(column, self.columns)
        with writer.loop(i), writer.when(in_rows), writer.loop(j), writer.when(in_columns):
            self.finish(row, column, self.width, results)


def _depth_loops(
    depth: Sequence[Variable], operands: Sequence[Expr]
) -> tuple[list[Variable], dict[Variable, Size]]:
    """The loops over the depth, with the innermost as long as the operands run straight."""
    if not depth:
        return [Variable(1)], {}
    parts = list(ex.walk(*operands))
    positions = [
        address_of(part) if part.op == "load" else part.args[0]
        for part in parts
        if part.op in ("load", "within")
    ]
    *outer, inner = depth
    for atom in sorted(
        atom for position in positions if isinstance(position, ix.Index) for atom in position.atoms
    ):
        if not (isinstance(atom, ix.Quotient) and atom.numerator == inner.index):
            continue
        if isinstance(atom.divisor, int) and ix.is_multiple(inner.extent, atom.divisor):
            coarse, fine = Variable(inner.extent // atom.divisor), Variable(atom.divisor)
            return [*outer, coarse, fine], {inner: coarse.index * atom.divisor + fine.index}
    run = [inner]
    while outer and all(ix.continues(position, outer[-1], run[0]) for position in positions):
        run.insert(0, outer.pop())
    merged = Variable(count(run))
    return [*outer, merged], ix.spread_over(merged.index, run)
