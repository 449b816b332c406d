"""The register-tiled GEMM in half precision: each multiply-add takes two neighbouring columns."""

import itertools
from collections.abc import Sequence

from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.targets.gpu import half_sums
from clinfer_server.backends.opencl.targets.gpu.register_matmul import RegisterMatmul


class HalfRegisterMatmul(RegisterMatmul):
    def write(self) -> Grid:
        self.writer.preamble += half_sums.PREAMBLE
        return super().write()

    def _write_passes(self, start: Size, stop: str) -> None:
        writer, depth = self.writer, self.tiling.depth
        per_run = half_sums.RUN_LENGTH // depth
        with (
            self._cursors(start, depth) as (counter, cursors),
            writer.loop(run := Variable(counter.extent + 1), writer.size(start), stop, per_run, unroll=1),
        ):
            pairs = [[writer.let("half2", "0", "pair") for _ in row[::2]] for row in self._sums]
            end = writer.let("const uint", f"min({writer.size(run.index + per_run)}, {stop})", "end")
            with writer.loop(counter, writer.size(run.index), end, unroll=1):
                self._multiply_pairs(pairs, counter.index * depth)
                cursors.advance()
            for sums, row in zip(self._sums, pairs, strict=True):
                for j, total in enumerate(sums):
                    writer.line(f"{total} += (float){row[j // 2]}.s{j % 2};")

    def _multiply_pairs(self, pairs: Sequence[Sequence[str]], first_step: Size) -> None:
        left, right = self._operands(first_step, self.tiling.depth, self._read_halves)
        for step, (i, row) in itertools.product(range(self.tiling.depth), enumerate(pairs)):
            for j, pair in enumerate(row):
                columns = f"(half2)({right(2 * j, step)}, {right(2 * j + 1, step)})"
                self.writer.line(f"{pair} = HALF_MAD((half2)({left(i, step)}), {columns}, {pair});")

    def _read_halves(self, value: Expr) -> Sequence[str]:
        width = max(2, self.writer.width)
        bits = f"(ushort{width})({self.writer.raw(value, ex.FLOAT16)})"
        pairs = half_sums.as_pairs(self.writer, bits, width // 2)
        return [f"{pair}.s{lane}" for pair in pairs for lane in range(2)]

    def _write_epilogue(self) -> None:
        with (
            half_sums.when_out_of_range(self.writer, self._sums, self.k, self.tiling.subgroup_size),
            self._outer_loops(),
        ):
            self._write_steps(0, self.writer.as_argument(self._inner_k.extent), 1)
        super()._write_epilogue()
