"""A CPU's matmuls by block weights. A task takes one panel through a block of rows.

With float32 activations, it unpacks the panel once for the usual micro-kernel, or in registers for a few
rows. With 8-bit ones, a shift and a mask are all the unpacking, so that is always done in registers.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.lowering.block_weights import PACK
from clinfer_server.backends.opencl.compiler.lowering.packed_dot import SIGNED
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import PrivateTile
from clinfer_server.backends.opencl.targets.cpu.block_lowering import BlockMatmul, Int8BlockMatmul
from clinfer_server.backends.opencl.targets.cpu.features import EMULATED, dot_instructions
from clinfer_server.backends.opencl.targets.cpu.micro_kernel import MicroKernel
from clinfer_server.backends.opencl.targets.cpu.tasks import over_tasks
from clinfer_server.backends.opencl.targets.cpu.writer import CpuWriter

_BLOCK_ROWS = 192
_MOST_UNPACKED_STEPS = 2048
"""An unpacked panel is on the stack, so a longer one is unpacked in parts."""
_FEW_ROWS = 3
"""Up to here, unpacking for each row is quicker than a register tile."""
_INT8_MR = 4
_CACHE_LINE, _PREFETCH_DISTANCE = 64, 8192


def write_block_matmul(writer: CpuWriter, variant: int) -> Grid:
    return _FloatKernel(writer).write()


def write_int8_block_matmul(writer: CpuWriter, variant: int) -> Grid:
    return _Int8Kernel(writer).write()


class _BlockKernel(MicroKernel, ABC):
    matmul: BlockMatmul

    def __init__(self, writer: CpuWriter) -> None:
        super().__init__(writer, writer.target.block_panel_width)
        self.weights = self.matmul.weights
        self.block_rows = min(self.rows, _BLOCK_ROWS) if isinstance(self.rows, int) else _BLOCK_ROWS
        self.block = Variable(ix.extent(ix.ceil_div(self.rows, self.block_rows)))
        self.first, self.column = self.block.index * self.block_rows, self.panel.index * self.weights.panel

    def write(self) -> Grid:
        writer = self.writer
        work = ix.evaluate(self.k) * min(ix.evaluate(self.rows), self.block_rows) * self.vectors
        with over_tasks(writer, [self.block, self.panel], work) as grid:
            count = self.rows_from(self.first, self.block_rows)
            self.declare_sums(self.block_rows + self.most_rows(is_strided=True))
            self._write_sums(count)
            self.write_epilogue(self.first, self.column, self.block_rows, stop=count)
        return grid._replace(method=self.matmul.method)

    @abstractmethod
    def _write_sums(self, count: str) -> None:
        """Fill `sums` for so many rows."""


class _FloatKernel(_BlockKernel):
    def _write_sums(self, count: str) -> None:
        self.write_by_count(
            count,
            _FEW_ROWS * self.target.options.matrix_vector,
            lambda: self.write_each_row(
                self.first, self.column, count, parts=1, depth=self.weights.form.codes_per_word
            ),
            lambda: self._write_tiles(count),
        )

    def _write_tiles(self, count: str) -> None:
        writer, length, mr = self.writer, self.weights.form.length, self.mr_choices()[0]
        divisors = (size for size in range(1, min(length, _MOST_UNPACKED_STEPS) + 1) if length % size == 0)
        step = Variable(max(divisors, key=lambda size: size * math.gcd(size, 128)))
        part, tile = Variable(length // step.extent), Variable(ix.ceil_div(self.block_rows, mr))
        at_step = {self.matmul.k[0]: part.index * step.extent + step.index}
        a, b = (ex.substitute(operand, at_step) for operand in self.matmul.factors)
        with writer.loop(part, unroll=1):
            unpacked = self._unpacked(b, step)
            with writer.loop(tile, stop=f"({count} + {mr - 1}) / {mr}", unroll=1):
                sums = self.write_tile(a, unpacked, (step,), self.first + tile.index * mr, mr, 0)
                is_added = f"{writer.size(part.index)} > 0" if part.extent != 1 else ""
                self.keep_sums(tile.index * mr, sums, is_added)

    def _unpacked(self, b: Expr, step: Variable) -> Expr:
        """The panel's weights over those steps, from private memory, where it is the first panel."""
        writer, width = self.writer, self.weights.panel
        writer.declare(unpacked := PrivateTile([step.extent, width], ex.FLOAT32))
        depth = math.gcd(int(step.extent), self.weights.form.codes_per_word)
        word = Variable(step.extent // depth)
        with writer.loop(word, unroll=1), writer.lanes(self.width) as lane:
            for column in (j * self.width + lane for j in range(self.vectors)):
                for k in (word.index * depth + i for i in range(depth)):
                    value = ex.substitute(b, self.place(column=self.column + column) | {step: k})
                    writer.write(unpacked, k * width + column, writer.vector(value))
        return unpacked[step.index, ix.position(self.matmul.columns)]


class _Int8Kernel(_BlockKernel):
    matmul: Int8BlockMatmul

    def _write_sums(self, count: str) -> None:
        """Whole register tiles, and then the other rows one by one."""
        writer, has_single_rows = self.writer, self.target.options.matrix_vector
        tiled = f"({count} + {1 if has_single_rows else _INT8_MR - 1}) / {_INT8_MR}"
        if self.block_rows > 2 or not has_single_rows:
            with writer.loop(tile := Variable(ix.ceil_div(self.block_rows, _INT8_MR)), stop=tiled, unroll=1):
                self._write_tile(tile.index * _INT8_MR, _INT8_MR)
        if has_single_rows and not (isinstance(self.rows, int) and (self.rows + 1) % _INT8_MR < 2):
            with writer.loop(row := Variable(self.block_rows), f"{tiled} * {_INT8_MR}", count, unroll=1):
                self._write_tile(row.index, 1)

    def _write_tile(self, first: Size, mr: int) -> None:
        writer, left, (k,) = self.writer, self.matmul.left, self.matmul.k
        rows = [self.place(row=self.clamped(self.first + first + i, self.rows)) for i in range(mr)]
        totals = self.accumulators(mr)
        with writer.loop(run := Variable(k.extent // left.run), unroll=1), writer.lanes(self.width) as lane:
            start = run.index * left.run
            columns = [self.column + j * self.width + lane for j in range(self.vectors)]
            dots = iter(self._write_run([ex.substitute(left.code, row) for row in rows], columns, start))
            names = iter(totals)
            for row in rows:
                scale, offset = (ex.substitute(each, row | {k: start}) for each in (left.scale, left.offset))
                for column in columns:
                    zero = self.weights.zero(column, start)
                    products = ex.cast(writer.named(next(dots), ex.INT32), ex.FLOAT32) * scale
                    centred = writer.vector(
                        products + (offset * zero if self.weights.common_zero is None else offset)
                    )
                    writer.line(
                        f"{next(names)} += {centred} * {writer.vector(self.weights.scale(column, start))};"
                    )
        self.keep_sums(first, totals)

    def _write_run(self, codes: Sequence[Expr], columns: Sequence[Size], start: Size) -> list[str]:
        """The integer sums of a run, for each row's codes and each vector of columns."""
        writer, matmul, form, vector = (
            self.writer,
            self.matmul,
            self.weights.form,
            c_type(ex.INT32, self.width),
        )
        instruction = dot_instructions(self.target.hardware.features)[matmul.run_dot]
        is_short = instruction == EMULATED and form.bits < 8
        macro = f"DOT_{'SHORTS' if is_short else instruction}_{self.width}"
        sums = [writer.let(vector, "0", "dot") for _ in range(len(codes) * len(columns))]
        word = Variable(matmul.left.run // form.codes_per_word)
        with writer.loop(word, unroll=int(word.extent) if len(codes) == 1 else 1):
            if len(codes) == 1:
                self._prefetch(self.weights.word(columns[0], start + word.index * form.codes_per_word))
            for field in range(0, form.codes_per_word, PACK):
                k = start + word.index * form.codes_per_word + field
                packs = [writer.vector(self.weights.pack(column, k)) for column in columns]
                for i, code in enumerate(codes):
                    scalar = writer.load_int32(ex.substitute(code, {matmul.k[0]: k}))
                    for total, pack in zip(sums[i * len(columns) :], packs, strict=False):
                        # The unsigned operand comes first. Arm's instructions take a scalar there.
                        operands = (
                            f"{scalar}, {pack}" if matmul.run_dot == SIGNED else f"{pack}, ({vector}){scalar}"
                        )
                        writer.line(f"{macro}({total}, {operands});")
        return [f"ADD_SHORTS_{self.width}({total})" for total in sums] if is_short else sums

    def _prefetch(self, load: Expr) -> None:
        """The weights well ahead of the load: a processor's own prefetcher falls behind."""
        writer = self.writer
        start = f"(global const char*){writer.pointer(load.tensor, writer.first_lane(load.address))}"
        for line in range(0, self.weights.panel * 4, _CACHE_LINE):
            writer.line(f"PREFETCH({start} + {_PREFETCH_DISTANCE + line});")
