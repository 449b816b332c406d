"""The warp-specialised persistent GEMM on Hopper, with producer and consumer warpgroups.

There is one work-group for each compute unit, and it loops over tiles of the result. The producer only
copies, into a ring of stages. A consumer, of one or more warpgroups, multiplies and then runs the epilogue
from its registers. With one consumer this is CUTLASS's cooperative schedule. With two it is ping-pong: one
has the tensor cores while the other is in its epilogue.
"""

from collections.abc import Sequence

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.codegen.grid import decode
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.matmul import MatmulKernel
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.targets.gpu.tiled_matmul import TiledMatmul
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter
from clinfer_server.backends.opencl.targets.nvidia.async_staging import AsyncStaging
from clinfer_server.backends.opencl.targets.nvidia.inner_tiles import WgmmaTile
from clinfer_server.backends.opencl.targets.nvidia.mma import WARP
from clinfer_server.backends.opencl.targets.nvidia.stage_ring import StageRing
from clinfer_server.backends.opencl.targets.nvidia.tf32 import scalar_dot, write_low_parts
from clinfer_server.backends.opencl.targets.nvidia.tilings import WarpSpecialisedTiling
from clinfer_server.backends.opencl.targets.nvidia.wgmma import ROWS, WARPGROUP, Wgmma


def can_specialise(writer: GpuWriter, staged_type: DType) -> bool:
    """Whether the results are whole vectors, and `cp.async` can copy every chunk of the operands."""
    kernel = MatmulKernel(writer)
    matmul, staging = kernel.matmul, AsyncStaging(writer, WARP, staged_type)
    length = staging.chunk_length
    if not (ix.is_multiple(kernel.columns, 4) and ix.is_multiple(kernel.k, length)):
        return False
    chunk = Variable(ix.extent(kernel.k // length))
    with writer.lanes(length) as lane:
        k = ix.unflatten_loops(chunk.index * length + lane, matmul.k)
        return all(staging.can_copy(ex.substitute(operand, k)) for operand in matmul.factors)


class WarpSpecialisedMatmul(TiledMatmul):
    tiling: WarpSpecialisedTiling

    def __init__(self, writer: GpuWriter, tiling: WarpSpecialisedTiling, staged_type: DType) -> None:
        super().__init__(writer, tiling, staged_type, WARPGROUP)
        self.is_half = staged_type == ex.FLOAT16
        self.wgmma = Wgmma(writer, is_half=self.is_half)
        self.ring = StageRing(
            writer, tiling.stages, tiling.ring_stage_size(staged_type.itemsize), tiling.subgroups
        )
        has_short_stores = all(
            writer.spec.stored_as(store.tensor).itemsize <= 2 for store in writer.spec.stores
        )
        self.width = (
            8 if has_short_stores and tiling.columns % 32 == 0 and ix.is_multiple(self.columns, 8) else 4
        )
        """How many adjacent results a work-item stores at once."""
        self.tiles, units = ix.count(self.loops), self.target.hardware.compute_units
        self.groups = min(self.tiles, units) if isinstance(self.tiles, int) else units

    def staged_column(self, line: Size) -> Size:
        """Permute the columns, so that a lane's two of every eight make whole vectors of the result."""
        span = 4 * self.width
        return line // span * span + line % 8 // 2 * self.width + line % span // 8 * 2 + line % 2

    def write(self) -> Grid:
        writer = self.writer
        # The shuffle tells the compiler that the index is uniform across a warp.
        shuffle = "shfl.sync.idx.b32 %0, %1, 0, 31, -1;"
        writer.line(
            f'uint warpgroup; __asm__ volatile("{shuffle}" : "=r"(warpgroup) : "r"(item / {WARPGROUP}));'
        )
        producer, consumer = self.tiling.register_split()
        with writer.block("if (warpgroup == 0)"):
            self.wgmma.instruction(f"setmaxnreg.dec.sync.aligned.u32 {producer};")
            self._write_producer()
        with writer.block("else"):
            self.wgmma.instruction(f"setmaxnreg.inc.sync.aligned.u32 {consumer};")
            self._write_consumer()
        return Grid(self.groups, self.tiling.group_size)

    def _write_producer(self) -> None:
        """With 3xTF32 a stage is committed `lag` K tiles late, once it has arrived and been split."""
        writer, ring, lag = self.writer, self.ring, max(1, self.tiling.stages - 3)
        ring.start("0")
        pending = writer.let("uint", "0", "pending")
        with writer.loop(tile := Variable(self.tiles), "group", step=self.groups, unroll=1):
            decode(writer, writer.size(tile.index), self.loops)
            with writer.loop(k_tile := Variable(self.k_tiles), unroll=1):
                ring.producer_acquire()
                with self.fetching(k_tile.index, ring.pointer()):
                    pass
                if self.is_half:
                    ring.producer_commit_async()
                    ring.advance()
                else:
                    ring.advance()
                    with writer.block(f"if (++{pending} > {lag})"):
                        self.staging.wait(lag)
                        self._split_oldest(pending)
        self.staging.wait(0)
        if not self.is_half:
            with writer.block(f"while ({pending})"):
                self._split_oldest(pending)

    def _split_oldest(self, pending: str) -> None:
        writer, tiling = self.writer, self.tiling
        stage = writer.let("const uint", self.ring.behind(pending), "oldest")
        right = writer.let("local uint4*", f"{self.ring.pointer(stage)} + {tiling.left.size}", "right")
        write_low_parts(writer, self.staging, tiling.right, right, f"{right} + {tiling.right.size}")
        self.wgmma.fence_proxy()
        self.ring.producer_commit(stage)
        writer.line(f"--{pending};")

    def _write_consumer(self) -> None:
        writer, tiling = self.writer, self.tiling
        warpgroups = tiling.rows // ROWS
        consumer, top = f"(warpgroup - 1) / {warpgroups}", f"(warpgroup - 1) % {warpgroups} * {ROWS}"
        writer.line(f"const uint consumer = {consumer}, top = {top};")
        writer.line(f"const uint lane = item % {WARP}, subgroup_row = top + item / {WARP} % 4 * 16;")
        writer.line("const uint subgroup_column = 0, subgroup_chunk = 0;")
        first, stride = f"group + consumer * {self.groups}", tiling.consumers * self.groups
        with writer.loop(tile := Variable(self.tiles), first, step=stride, unroll=1):
            position = writer.size(tile.index)
            self.ring.start(f"{position} / {self.groups} * {writer.size(self.k_tiles)}")
            inner = WgmmaTile(writer, tiling, self.staging)
            self._order_consumers("sync", "consumer", f"{position} >= {self.groups}")
            self._write_main_loop(inner)
            self._order_consumers(
                "arrive", "1 - consumer", f"{position} + {self.groups} < {writer.size(self.tiles)}"
            )
            if self.is_half:
                inner.wait()
                self.ring.consumer_release()
            decode(writer, position, self.loops)
            self._write_epilogue([name for names in inner.totals[0].values() for name in names])

    def _order_consumers(self, action: str, consumer: str, condition: str) -> None:
        """Ping-pong's order barrier. An mbarrier has only two phases, so a consumer must not run ahead."""
        if self.tiling.consumers > 1:
            text = f"bar.{action} %0, {2 * self.tiling.subgroups * WARP};"
            self.writer.line(
                f'if ({condition}) __asm__ volatile("{text}" :: "r"(1 + {consumer}) : "memory");'
            )

    def _write_main_loop(self, inner: WgmmaTile) -> None:
        """With float16, one K tile's `wgmma` is still in flight when the next is issued."""
        writer, tiling, ring = self.writer, self.tiling, self.ring
        with writer.loop(k_tile := Variable(self.k_tiles), unroll=1):
            ring.consumer_wait()
            writer.line(f"local const uint4 *left = {ring.pointer()}, *right = left + {tiling.left.size};")
            if self.is_half:
                self.wgmma.fence_proxy()
                inner.multiply()
                self.wgmma.wait(pending=1)
                ring.consumer_release(writer.size(k_tile.index))
                ring.advance()
            else:
                writer.line(f"local const uint4* right_low = right + {tiling.right.size};")
                inner.multiply()
                inner.wait()
                ring.advance()
                ring.consumer_release()

    def _write_epilogue(self, accumulators: Sequence[str]) -> None:
        writer, tiling = self.writer, self.tiling
        row = self.row_tile.index * tiling.rows + writer.variable(tiling.rows - 8, "subgroup_row + lane / 4")
        column = self.column_tile.index * tiling.columns + writer.variable(4, "lane % 4") * self.width
        if self.is_half:
            self._write_results(row, column, accumulators)
            return
        with writer.block(f"if (!isnan({' + '.join(accumulators)}))"):
            self._write_results(row, column, accumulators)
        with writer.block("else"):
            self._recompute_results(row, column)

    def _write_results(self, row: Size, column: Size, accumulators: Sequence[str]) -> None:
        writer, width = self.writer, self.width
        for half in (0, 1):
            with writer.when(self.is_row(row + 8 * half)):
                for start in range(0, self.tiling.columns, 4 * width):
                    pairs = range(start // 2 + 2 * half, start // 2 + 2 * width, 4)
                    names = [accumulators[i + j] for i in pairs for j in (0, 1)]
                    with writer.when(self.is_column(column + start)):
                        self._write_vector(row + 8 * half, column + start, names)

    def _write_vector(self, row: Size, column: Size, names: Sequence[str]) -> None:
        type_name = f"float{len(names)}"
        vector = self.writer.let(f"const {type_name}", f"({type_name})({', '.join(names)})", "sum")
        self.finish(row, column, len(names), lambda _: vector)

    def _recompute_results(self, row: Size, column: Size) -> None:
        """All this work-item's results in scalar float32, since 3xTF32 gave a NaN."""
        writer, shape = self.writer, (2, self.tiling.columns // (4 * self.width), self.width)
        with writer.loop(result := Variable(ix.product(shape)), unroll=1):
            half, vector, lane = ix.unflatten(result.index, shape)
            row, column = row + 8 * half, column + 4 * self.width * vector + lane
            with writer.when(self.is_row(row) & self.is_column(column)):
                total = scalar_dot(self, row, column)
                self.finish(row, column, 1, lambda _: total)
