"""The multistage GEMM in half precision: each multiply-add takes two neighbouring steps along K.

For each step, it reads half as much local memory as the float32 kernel, and issues half the instructions.
"""

from dataclasses import dataclass

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.targets.gpu import half_sums
from clinfer_server.backends.opencl.targets.gpu.costs import GpuCosts
from clinfer_server.backends.opencl.targets.gpu.inner_tile import InnerTile, PortableTile
from clinfer_server.backends.opencl.targets.gpu.multistage import MultistageMatmul
from clinfer_server.backends.opencl.targets.gpu.staging import K_BLOCK_CHUNKS, Staging
from clinfer_server.backends.opencl.targets.gpu.tilings import Tiling
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter

_PAIRS = 4
"""In a chunk."""
_MAX_RUN_LENGTH = 32
_WIDENING_COST = 3
"""The instructions that add a pair of half sums to a float32 sum."""


@dataclass(frozen=True)
class HalfTiling(Tiling):
    @property
    def run_length(self) -> int:
        """The products in each half of a pair's sum, which lasts for one K tile."""
        return self.k_blocks * K_BLOCK_CHUNKS * _PAIRS

    def label(self, element_bytes: int) -> str:
        return "half arithmetic"

    def registers(self, element_bytes: int) -> int:
        return super().registers(element_bytes) + self.accumulators * 3 // 4

    def _throughput(self, element_bytes: int, costs: GpuCosts) -> float:
        return super()._throughput(element_bytes, costs) * 2 / (1 + _WIDENING_COST / self.run_length)


class HalfTile(PortableTile):
    def multiply(self) -> None:
        self._pairs: dict[tuple[int, int], str] = {}
        super().multiply()
        for at, pair in self._pairs.items():
            self.writer.line(f"{self.sums[at]} += (float)({pair}.x + {pair}.y);")

    def _read(self, chunk: str) -> list[str]:
        return half_sums.as_pairs(self.writer, chunk, _PAIRS)

    def _multiply_add(self, at: tuple[int, int], left: str, right: str) -> None:
        if pair := self._pairs.get(at):
            self.writer.line(f"{pair} = HALF_MAD({left}, {right}, {pair});")
        else:
            self._pairs[at] = self.writer.let("half2", f"{left} * {right}", "pair")


class _RawStaging(Staging):
    """Moves what is stored as float16 in 32-bit words. Compilers split a vector of narrower elements."""

    def _start(self, value: Expr, destination: str) -> str:
        writer = self._writer
        is_stored = value.op == "load" and writer.spec.stored_as(value.tensor) == self.dtype
        if not (is_stored and writer.is_aligned_vector(value.address) and not writer.varies(value.mask)):
            return f"*({destination}) = as_uint4((ushort8)({writer.raw(value, self.dtype)}));"
        words = f"*(global const uint4*){writer.pointer(value.tensor, writer.first_lane(value.address))}"
        chunk = writer.let("const uint4", f"{writer.value(value.mask)} ? {words} : (uint4)(0)")
        return f"*({destination}) = {chunk};"


class HalfMultistageMatmul(MultistageMatmul):
    def __init__(self, writer: GpuWriter, tiling: HalfTiling, staged_type: DType, local_memory: int) -> None:
        assert tiling.run_length <= _MAX_RUN_LENGTH
        super().__init__(writer, tiling, staged_type, HalfTile, local_memory)
        self.staging = _RawStaging(writer, tiling.group_size, staged_type)
        writer.preamble += half_sums.PREAMBLE

    def _write_main_loop(self, inner: InnerTile) -> None:
        assert isinstance(inner, HalfTile)
        super()._write_main_loop(inner)
        sums = [[inner.sums[i, j] for j in inner.columns] for i in inner.rows]
        with half_sums.when_out_of_range(self.writer, sums, self.k):
            self._sum_in_float32(inner)

    def _sum_in_float32(self, inner: HalfTile) -> None:
        """From global memory, over the steps that this work-item's split of K has in each K tile."""
        writer, tiling = self.writer, self.tiling
        length = tiling.chunks * self.staging.chunk_length // tiling.splits
        split = writer.variable(tiling.splits, "split")
        top = writer.variable(tiling.rows, f"subgroup_row + {inner.FIRST_ROW}")
        left = writer.variable(tiling.columns, f"subgroup_column + {inner.FIRST_COLUMN}")
        k_tile, step = Variable(self.k_tiles), Variable(length)
        position = (k_tile.index * tiling.splits + split) * length + step.index
        with (
            writer.loop(k_tile, unroll=1),
            writer.loop(step, unroll=1),
            writer.when(ex.within(position, self.k)),
        ):
            at = ix.unflatten_loops(position, self.matmul.k)
            lefts = {
                i: ex.substitute(self.matmul.a, self.place(row=self._row(top + i)) | at) for i in inner.rows
            }
            for j in inner.columns:
                right = ex.substitute(self.matmul.b, self.place(column=self._column(left + j)) | at)
                for i, value in lefts.items():
                    writer.line(f"{inner.sums[i, j]} += {writer.value(value)} * {writer.value(right)};")
