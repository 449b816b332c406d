"""What the matrix product's kernels share: the flat view of its axes, and its epilogue."""

from collections.abc import Callable

from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Matmul


class MatmulKernel:
    """A product as `batches` matrices of `rows` by `columns`, each element a sum of `depth` terms."""

    def __init__(self, writer: KernelWriter) -> None:
        product = writer.spec.sketch.anchor
        assert isinstance(product, Matmul)
        self.writer, self.matmul, self.target = writer, product, writer.target
        self.batches, self.rows = ix.count(product.batch), ix.count(product.rows)
        self.columns, self.depth = ix.count(product.columns), ix.count(product.depth)
        self.batch = Variable(self.batches)

    def place(self, row: Size = 0, column: Size = 0) -> dict[Variable, Size]:
        product = self.matmul
        return (
            ix.spread_over(self.batch.index, product.batch)
            | ix.spread_over(row, product.rows)
            | ix.spread_over(column, product.columns)
        )

    def clamped(self, position: Size, limit: Size) -> Size:
        """A tile that hangs over the edge repeats the last row or column, and does not store it."""
        if ix.is_within(position, limit):
            return position
        writer = self.writer
        return writer.variable(limit, f"min({writer.size(position)}, {writer.size(limit - 1)})")

    def finish(self, row: Size, column: Size, width: int, sums: Callable[[Size], str]) -> None:
        """Run the fused operators on `width` results from `column` on, and store what is needed.

        `sums(offset)` gives the results from that offset, at the writer's current width.
        """
        writer, spec = self.writer, self.writer.spec

        def write(lane: Size) -> None:
            at = ex.Substituter(self.place(row, column + lane))
            writer.assume(at(spec.sketch.values[self.matmul]), sums(writer.first_lane(lane)))
            writer.store_all(spec.stores, at)

        pieces = (8, 4, 2, 1) if self.target.heuristics.wide_tails else (1,)
        piece = next(piece for piece in pieces if ix.is_multiple(self.columns, piece))
        writer.each_lane(column, self.columns, width, write, piece)
