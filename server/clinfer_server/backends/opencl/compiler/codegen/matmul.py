"""The base of every target's matmul generator: the flattened axes, and the fused epilogue."""

from collections.abc import Callable

from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Matmul


class MatmulKernel:
    """A matmul as `batches` matrices of `rows` by `columns`, each element a sum of `k` terms."""

    def __init__(self, writer: KernelWriter) -> None:
        matmul = writer.spec.sketch.anchor
        assert isinstance(matmul, Matmul)
        self.writer, self.matmul, self.target = writer, matmul, writer.target
        self.batches, self.rows = ix.count(matmul.batch), ix.count(matmul.rows)
        self.columns, self.k = ix.count(matmul.columns), ix.count(matmul.k)
        self.batch = Variable(self.batches)

    def place(self, row: Size = 0, column: Size = 0) -> dict[Variable, Size]:
        matmul = self.matmul
        return (
            ix.unflatten_loops(self.batch.index, matmul.batch)
            | ix.unflatten_loops(row, matmul.rows)
            | ix.unflatten_loops(column, matmul.columns)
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

        tail_widths = (8, 4, 2, 1) if self.target.heuristics.allows_vector_tails else (1,)
        tail_width = next(n for n in tail_widths if ix.is_multiple(self.columns, n))
        writer.each_lane(column, self.columns, width, write, tail_width)
