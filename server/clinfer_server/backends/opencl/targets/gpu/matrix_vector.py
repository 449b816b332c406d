"""The matrix-vector kernel: a few rows by large weights, which takes as long as reading the weights does.

It is the register-tiled GEMM with K split across a work-group. The splits take turns along K, so that
neighbouring work-items load neighbouring 16 bytes. Without local memory, each work-item sums all of K.
"""

import math

from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.matmul import MatmulKernel
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.tensor import Matmul
from clinfer_server.backends.opencl.compiler.lowering.block_weights import block_weights_in
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.opencl.targets.gpu.operand import Operand, operands_of
from clinfer_server.backends.opencl.targets.gpu.register_matmul import RegisterMatmul
from clinfer_server.backends.opencl.targets.gpu.register_tilings import RegisterTiling, power_of_two
from clinfer_server.backends.opencl.targets.gpu.staging import CHUNK_BYTES
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter

_FEW_ROWS = 4
_COLUMNS = 4
"""For each work-item. They share its loads of the left operand."""
_SPLITS = (64, 32, 16, 8, 4, 1)
_GROUP_SIZE, _MAX_GROUP_SIZE = 64, 128
_UNROLLED_PASSES = 4
"""So that a work-item has several loads in flight."""


def is_matrix_vector(matmul: Matmul, target: Target) -> bool:
    """By the example's rows. The kernel is right for any number, but rereads the weights for every few."""
    is_few = ix.evaluate(ix.count(matmul.rows)) <= _FEW_ROWS
    is_float = matmul.dtype == ex.FLOAT32 and not (matmul.dot or matmul.batch)
    return target.options.matrix_vector and is_few and is_float and matmul.has_large_weights


def write_matrix_vector(writer: GpuWriter, variant: int) -> Grid:
    kernel = MatmulKernel(writer)
    left, right = operands_of(kernel.matmul, is_half=False)
    tilings = _tilings(ix.evaluate(kernel.rows), right, writer.target)
    tiling = tilings[variant % len(tilings)]
    grid = _MatrixVector(writer, tiling, left, right).write()
    return grid._replace(method=f"{kernel.matmul.method}, matrix-vector, {tiling}", variants=len(tilings))


def _tilings(rows: int, right: Operand, target: Target) -> list[RegisterTiling]:
    """Those that fit the device. The first is the one whose splits come nearest to filling it."""
    hardware, length = target.hardware, int(right.inner_k.extent)
    weights = max((load.tensor for load in ex.loads_in(right.expr)), key=lambda each: ix.evaluate(each.size))
    if blocks := block_weights_in(right.expr):
        depth = blocks.form.codes_per_word
    else:
        depth = 4 if right.layout.is_read_by_step(_COLUMNS) else min(8, CHUNK_BYTES // weights.dtype.itemsize)
    rows = min(power_of_two(rows), 2 if target.heuristics.registers_per_item else _FEW_ROWS)
    # A group takes the tiles of one panel, which lie side by side at each step.
    across = math.gcd(int(weights.shape[-1]) // _COLUMNS, 8) if right.layout.is_read_by_step(_COLUMNS) else 1

    def tiling(splits: int) -> RegisterTiling:
        size = across * splits if splits > 1 else min(_GROUP_SIZE, hardware.max_group_size)
        return RegisterTiling(rows, _COLUMNS, depth, splits, size, 1, is_half=False, has_cursors=True)

    def fits(each: RegisterTiling) -> bool:
        is_small = each.group_size <= min(hardware.max_group_size, _MAX_GROUP_SIZE)
        return each.splits == 1 or (
            is_small and each.local_bytes <= hardware.local_memory and each.splits * depth <= length
        )

    wanted = max(
        target.items_to_saturate * _COLUMNS / ix.evaluate(right.lines), hardware.subgroup_size / across
    )
    return sorted(filter(fits, map(tiling, _SPLITS)), key=lambda each: abs(math.log(each.splits / wanted)))


class _MatrixVector(RegisterMatmul):
    @property
    def _unroll(self) -> int:
        return 1 if self.target.heuristics.registers_per_item else _UNROLLED_PASSES

    def _write_main_loop(self) -> None:
        writer, depth, splits = self.writer, self.tiling.depth, self.tiling.splits
        passes = writer.as_argument(self.k // depth) if self._unroll == 1 else self.k // depth
        stop = writer.let(
            "const uint", f"({passes} + {splits - 1} - {writer.size(self._split)}) / {splits}", "i"
        )
        with self._cursors(0, depth) as (turn, cursors), writer.loop(turn, stop=stop, unroll=self._unroll):
            self._multiply((turn.index * splits + self._split) * depth, depth)
            cursors.advance()
        self._write_tail()
