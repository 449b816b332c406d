"""The multistage matmul on tensor cores. float32 is split into TF32 parts, and three products are summed."""

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.targets.gpu.inner_tile import InnerTile
from clinfer_server.backends.opencl.targets.gpu.multistage import MultistageMatmul
from clinfer_server.backends.opencl.targets.gpu.staging import BARRIER
from clinfer_server.backends.opencl.targets.gpu.tilings import Tiling
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter
from clinfer_server.backends.opencl.targets.nvidia.inner_tiles import WarpgroupTile, WarpTile


class MmaMatmul(MultistageMatmul):
    def __init__(self, writer: GpuWriter, tiling: Tiling, staged_type: DType) -> None:
        super().__init__(writer, tiling, staged_type)
        self.is_half = staged_type == ex.FLOAT16

    def _inner_tile(self) -> InnerTile:
        return WarpTile(self.writer, self.tiling, is_half=self.is_half)

    def _publish_results(self, inner: InnerTile, top: Size) -> None:
        """For float32, the barrier is also a vote on whether any sum has to be done again."""
        if self.is_half:
            super()._publish_results(inner, top)
            return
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
                total = self.plain_sum(self._row(top + line), self._column(column))
                writer.line(" ".join([f"{first} = {total};", *(f"{other} = 0;" for other in others)]))


class WgmmaMatmul(MmaMatmul):
    def _inner_tile(self) -> InnerTile:
        return WarpgroupTile(self.writer, self.tiling, self.staging, is_half=self.is_half)

    def _lows(self, step: str) -> str:
        """Where the low parts of a step's right tile lie."""
        tiling = self.tiling
        return f"shared + {tiling.stages * tiling.stage_size} + ({step}) % 2 * {tiling.right.size}"

    def _prepare(self, inner: InnerTile, step: str) -> None:
        assert isinstance(inner, WarpgroupTile)
        inner.prepare(f"{self._stage(step)} + {self.tiling.left.size}", self._lows(step))

    def _point_at_operands(self) -> None:
        super()._point_at_operands()
        if not self.is_half:
            self.writer.line(f"local const uint4* lows = {self._lows('step')};")
