"""The multistage matmul on tensor cores. float32 is split into TF32 parts, and three products are summed."""

from clinfer_server.backends.opencl.compiler.codegen.matmul import MatmulKernel
from clinfer_server.backends.opencl.compiler.codegen.writer import Writer
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.targets.gpu.inner_tile import InnerTile
from clinfer_server.backends.opencl.targets.gpu.multistage import MultistageMatmul
from clinfer_server.backends.opencl.targets.gpu.staging import BARRIER, Staging, Tile


def write_low_parts(writer: Writer, staging: Staging, tile: Tile, right: str, lows: str) -> None:
    """What TF32 leaves of the chunks that this work-item fetched."""
    for _, _, place, exists in staging.shares(tile):
        with writer.when(exists):
            bits = writer.let("const uint4", f"({right})[{place}]")
            rounded_rest = f"as_uint4(as_float4({bits}) - as_float4({bits} & 0xffffe000)) + 0x1000"
            writer.line(f"({lows})[{place}] = {rounded_rest};")


class Tf32Matmul(MultistageMatmul):
    """The multistage GEMM, which recomputes the results that came out as NaN."""

    def _publish_results(self, inner: InnerTile, top: Size) -> None:
        """For float32, the barrier is also a vote on whether any sum has to be done again."""
        writer = self.writer
        total = writer.let("const float", " + ".join(name for sums in inner.sums() for name in sums.names))
        inputs = f'"f"({total}), "r"(barrier_id), "r"({self.tiling.group_size})'
        vote = "{ .reg .pred p; setp.nan.f32 p, %1, %1; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
        writer.line(f'uint has_nan; __asm__ volatile("{vote}" : "=r"(has_nan) : {inputs} : "memory");')
        with writer.block("if (has_nan)"):
            self._repair(top)
            writer.line(BARRIER)

    def _repair(self, top: Size) -> None:
        writer, tiling = self.writer, self.tiling
        position = Variable(self.pass_rows * tiling.columns)
        line, column = ix.unflatten(position.index, (self.pass_rows, tiling.columns))
        with writer.loop(position, "item", step=tiling.group_size, unroll=1):
            first, *others = self._splits(line, column, 1)
            with writer.block(f"if (isnan({' + '.join([first, *others])}))"):
                total = plain_sum(self, self._row(top + line), self._column(column))
                writer.line(" ".join([f"{first} = {total};", *(f"{other} = 0;" for other in others)]))


def plain_sum(kernel: MatmulKernel, row: Size, column: Size) -> str:
    """One result in scalar float32, without tensor cores."""
    writer, matmul, k = kernel.writer, kernel.matmul, Variable(kernel.depth)
    at = ex.Substituter(kernel.place(row, column) | ix.spread_over(k.index, matmul.depth))
    total = writer.let("float", "0", "sum")
    with writer.loop(k, unroll=1):
        writer.line(f"{total} += {writer.value(at(matmul.a))} * {writer.value(at(matmul.b))};")
    return total
