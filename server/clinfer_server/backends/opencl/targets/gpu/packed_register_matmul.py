"""The register-tiled GEMM on packs of four 8-bit numbers: each multiply-add is a packed dot product."""

import itertools

from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.targets.gpu.packed_dots import spellings
from clinfer_server.backends.opencl.targets.gpu.register_matmul import RegisterMatmul


class PackedRegisterMatmul(RegisterMatmul):
    def _write_main_loop(self) -> None:
        """The weights' zero point is summed like one more column of them, and taken from all the others."""
        writer, dot = self.writer, self.matmul.dot
        assert dot
        self._spelling = spellings(self.target.hardware.features)[dot]
        writer.preamble += self._spelling.preamble
        self._zero_sums = [writer.let("int", "0", "sum") for _ in self._sums if self.matmul.b_zero]
        super()._write_main_loop()
        for row, zero_sum in zip(self._sums, self._zero_sums, strict=False):
            writer.line(" ".join(f"{total} -= {zero_sum};" for total in row))

    def _multiply(self, first_step: Size, depth: int) -> None:
        left, right = self._operands(first_step, depth, self._read)
        zeros = f"as_int({self.matmul.b_zero % 256 * 0x01010101:#x}u)"
        for step, (i, row) in itertools.product(range(depth), enumerate(self._sums)):
            for j, total in enumerate(row):
                self._add_dot(total, left(i, step), right(j, step))
            if self._zero_sums:
                self._add_dot(self._zero_sums[i], left(i, step), zeros)

    def _add_dot(self, total: str, a: str, b: str) -> None:
        self.writer.line(f"{total} = {self._spelling.added_to(total, a, b)};")
