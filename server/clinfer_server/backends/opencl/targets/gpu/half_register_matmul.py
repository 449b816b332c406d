"""The register-tiled GEMM in half precision: each multiply-add takes two neighbouring columns."""

import itertools
from collections.abc import Sequence

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.targets.gpu import half_sums
from clinfer_server.backends.opencl.targets.gpu.register_matmul import RegisterMatmul


class HalfRegisterMatmul(RegisterMatmul):
    def _write_main_loop(self) -> None:
        writer, tiling = self.writer, self.tiling
        writer.preamble += half_sums.PREAMBLE
        passes, per_run = self._inner_k.extent // tiling.depth, half_sums.RUN_LENGTH // tiling.depth
        with self._outer_loops():
            with self._inner_loop(ix.ceil_div(passes, per_run), self._split, tiling.splits) as run:
                pairs = [[writer.let("half2", "0", "pair") for _ in row[::2]] for row in self._sums]
                stop = writer.size((run + 1) * per_run)
                stop = stop if ix.is_multiple(passes, per_run) else f"min({stop}, {writer.size(passes)})"
                with self._inner_loop(passes, writer.size(run * per_run), stop=stop) as step:
                    self._multiply_pairs(pairs, step * tiling.depth)
                for sums, row in zip(self._sums, pairs, strict=True):
                    for j, total in enumerate(sums):
                        writer.line(f"{total} += (float){row[j // 2]}.s{j % 2};")
            self._write_tail()

    def _multiply_pairs(self, pairs: Sequence[Sequence[str]], first_step: Size) -> None:
        left, right = self._operands(first_step, self.tiling.depth, self._read_halves)
        for step, (i, row) in itertools.product(range(self.tiling.depth), enumerate(pairs)):
            for j, pair in enumerate(row):
                columns = f"(half2)({right(2 * j, step)}, {right(2 * j + 1, step)})"
                self.writer.line(f"{pair} += (half2)({left(i, step)}) * {columns};")

    def _read_halves(self, value: Expr) -> Sequence[str]:
        width = max(2, self.writer.width)
        bits = f"(ushort{width})({self.writer.raw(value, ex.FLOAT16)})"
        pairs = half_sums.as_pairs(self.writer, f"ushort{width}", bits, width // 2)
        return [f"{pair}.s{lane}" for pair in pairs for lane in range(2)]

    def _write_epilogue(self) -> None:
        with (
            half_sums.when_out_of_range(self.writer, self._sums, self.k),
            self._outer_loops(),
            self._inner_loop(self._inner_k.extent) as step,
        ):
            self._multiply(step, 1)
        super()._write_epilogue()
