"""3xTF32: float32 matmuls on tensor cores, at nearly float32's precision.

Each operand is split into a high part that TF32 can hold and a low part, the remainder. Three of the four
partial products are summed; low by low is too small to matter. The split turns an infinite or very large
operand into NaN, so every kernel checks its results for NaN, and recomputes those in scalar float32.
"""

from clinfer_server.backends.opencl.compiler.codegen.matmul import MatmulKernel
from clinfer_server.backends.opencl.compiler.codegen.writer import Writer
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.targets.gpu.inner_tile import InnerTile
from clinfer_server.backends.opencl.targets.gpu.multistage import MultistageMatmul
from clinfer_server.backends.opencl.targets.gpu.staging import BARRIER, LocalTile, Staging


def write_low_parts(writer: Writer, staging: Staging, tile: LocalTile, right: str, low: str) -> None:
    """Store at `low` what TF32 drops from the chunks of `right` that this work-item copied."""
    for _, _, place, exists in staging.own_chunks(tile):
        with writer.when(exists):
            bits = writer.let("const uint4", f"({right})[{place}]")
            rounded_rest = f"as_uint4(as_float4({bits}) - as_float4({bits} & 0xffffe000)) + 0x1000"
            writer.line(f"({low})[{place}] = {rounded_rest};")


class Tf32Matmul(MultistageMatmul):
    """The multistage GEMM, which recomputes the results that came out as NaN."""

    def _sync_results(self, inner: InnerTile, top: Size) -> None:
        """The barrier is also a vote on whether any accumulator is NaN."""
        writer = self.writer
        total = writer.let(
            "const float",
            " + ".join(name for accumulators in inner.accumulators() for name in accumulators.names),
        )
        inputs = f'"f"({total}), "r"(barrier_id), "r"({self.tiling.group_size})'
        vote = "{ .reg .pred p; setp.nan.f32 p, %1, %1; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
        writer.line(f'uint has_nan; __asm__ volatile("{vote}" : "=r"(has_nan) : {inputs} : "memory");')
        with writer.block("if (has_nan)"):
            self._recompute_nans(top)
            writer.line(BARRIER)

    def _recompute_nans(self, top: Size) -> None:
        writer, tiling = self.writer, self.tiling
        position = Variable(self.pass_rows * tiling.columns)
        line, column = ix.unflatten(position.index, (self.pass_rows, tiling.columns))
        with writer.loop(position, "item", step=tiling.group_size, unroll=1):
            first, *others = self._partial_sums(line, column, 1)
            with writer.block(f"if (isnan({' + '.join([first, *others])}))"):
                total = scalar_dot(self, self._row(top + line), self._column(column))
                writer.line(" ".join([f"{first} = {total};", *(f"{other} = 0;" for other in others)]))


def scalar_dot(kernel: MatmulKernel, row: Size, column: Size) -> str:
    """One result in scalar float32, without tensor cores."""
    writer, matmul, k = kernel.writer, kernel.matmul, Variable(kernel.k)
    at = ex.Substituter(kernel.place(row, column) | ix.unflatten_loops(k.index, matmul.k))
    total = writer.let("float", "0", "sum")
    with writer.loop(k, unroll=1):
        writer.line(f"{total} += {writer.value(at(matmul.a))} * {writer.value(at(matmul.b))};")
    return total
