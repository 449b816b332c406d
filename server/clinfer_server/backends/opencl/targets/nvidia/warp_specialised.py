"""The matrix product on Hopper, by groups that stay for many tiles and divide the work.

One warpgroup only fetches, into a ring of stages. The others multiply, and finish the results in their
registers. Two teams of them take turns, so that one has the tensor cores while the other finishes a tile.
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
from clinfer_server.backends.opencl.targets.nvidia.inner_tiles import WarpgroupTile
from clinfer_server.backends.opencl.targets.nvidia.mma import WARP
from clinfer_server.backends.opencl.targets.nvidia.ring_buffer import Ring
from clinfer_server.backends.opencl.targets.nvidia.tf32 import plain_sum, write_low_parts
from clinfer_server.backends.opencl.targets.nvidia.tilings import WarpSpecialisedTiling
from clinfer_server.backends.opencl.targets.nvidia.wgmma import ROWS, WARPGROUP, Warpgroup


def can_specialise(writer: GpuWriter, staged_type: DType) -> bool:
    """Whether the results are whole vectors, and every chunk of the operands can be copied as it lies."""
    matrix = MatmulKernel(writer)
    product, staging = matrix.matmul, AsyncStaging(writer, WARP, staged_type)
    length = staging.chunk_length
    if not (ix.is_multiple(matrix.columns, 4) and ix.is_multiple(matrix.depth, length)):
        return False
    chunk = Variable(ix.extent(matrix.depth // length))
    with matrix.writer.lanes(length) as lane:
        depth = ix.spread_over(chunk.index * length + lane, product.depth)
        return all(staging.can_copy(ex.substitute(operand, depth)) for operand in product.factors)


class WarpSpecialisedMatmul(TiledMatmul):
    tiling: WarpSpecialisedTiling

    def __init__(self, writer: GpuWriter, tiling: WarpSpecialisedTiling, staged_type: DType) -> None:
        super().__init__(writer, tiling, staged_type, WARPGROUP)
        self.is_half = staged_type == ex.FLOAT16
        self.warpgroup = Warpgroup(writer, is_half=self.is_half)
        self.ring = Ring(
            writer, tiling.stages, tiling.ring_stage_size(staged_type.itemsize), tiling.subgroups
        )
        is_narrow = all(writer.spec.stored_as(store.tensor).itemsize <= 2 for store in writer.spec.stores)
        self.width = 8 if is_narrow and tiling.columns % 32 == 0 and ix.is_multiple(self.columns, 8) else 4
        """How many neighbouring results a work-item has."""
        self.tiles, units = ix.count(self.loops), self.target.hardware.compute_units
        self.groups = min(self.tiles, units) if isinstance(self.tiles, int) else units

    def staged_column(self, line: Size) -> Size:
        """A work-item has two of every eight lines. In this order, they are whole vectors of the result."""
        span = 4 * self.width
        return line // span * span + line % 8 // 2 * self.width + line % span // 8 * 2 + line % 2

    def write(self) -> Grid:
        writer = self.writer
        # Passed through a shuffle, it is known to be the same across a warp.
        shuffle = "shfl.sync.idx.b32 %0, %1, 0, 31, -1;"
        writer.line(f'uint role; __asm__ volatile("{shuffle}" : "=r"(role) : "r"(item / {WARPGROUP}));')
        fetching, multiplying = self.tiling.register_split()
        with writer.block("if (role == 0)"):
            self.warpgroup.instruction(f"setmaxnreg.dec.sync.aligned.u32 {fetching};")
            self._write_fetching()
        with writer.block("else"):
            self.warpgroup.instruction(f"setmaxnreg.inc.sync.aligned.u32 {multiplying};")
            self._write_multiplying()
        return Grid(self.groups, self.tiling.group_size)

    def _write_fetching(self) -> None:
        """A stage of float32 is held back for a few steps, until it has landed and can be split."""
        writer, ring, lag = self.writer, self.ring, max(1, self.tiling.stages - 3)
        ring.start("0")
        held = writer.let("uint", "0", "held")
        with writer.loop(tile := Variable(self.tiles), "group", step=self.groups, unroll=1):
            decode(writer, writer.size(tile.index), self.loops)
            with writer.loop(step := Variable(self.steps), unroll=1):
                ring.wait_until_empty()
                with self.fetching(step.index, ring.stage()):
                    pass
                if self.is_half:
                    ring.fill_on_landing()
                    ring.advance()
                else:
                    ring.advance()
                    with writer.block(f"if (++{held} > {lag})"):
                        self.staging.wait(lag)
                        self._split_oldest(held)
        self.staging.wait(0)
        if not self.is_half:
            with writer.block(f"while ({held})"):
                self._split_oldest(held)

    def _split_oldest(self, held: str) -> None:
        writer, tiling = self.writer, self.tiling
        slot = writer.let("const uint", self.ring.behind(held), "oldest")
        right = writer.let("local uint4*", f"{self.ring.stage(slot)} + {tiling.left.size}", "right")
        write_low_parts(writer, self.staging, tiling.right, right, f"{right} + {tiling.right.size}")
        self.warpgroup.see_local_memory()
        self.ring.fill(slot)
        writer.line(f"--{held};")

    def _write_multiplying(self) -> None:
        writer, tiling = self.writer, self.tiling
        members = tiling.rows // ROWS
        writer.line(f"const uint team = (role - 1) / {members}, top = (role - 1) % {members} * {ROWS};")
        writer.line(f"const uint lane = item % {WARP}, subgroup_row = top + item / {WARP} % 4 * 16;")
        writer.line("const uint subgroup_column = 0, subgroup_chunk = 0;")
        first, stride = f"group + team * {self.groups}", tiling.consumers * self.groups
        with writer.loop(tile := Variable(self.tiles), first, step=stride, unroll=1):
            position = writer.size(tile.index)
            self.ring.start(f"{position} / {self.groups} * {writer.size(self.steps)}")
            inner = WarpgroupTile(writer, tiling, self.staging)
            self._take_turn("sync", "team", f"{position} >= {self.groups}")
            self._write_steps(inner)
            self._take_turn("arrive", "1 - team", f"{position} + {self.groups} < {writer.size(self.tiles)}")
            if self.is_half:
                inner.settle()
                self.ring.release_previous()
            decode(writer, position, self.loops)
            self._write_ending([name for names in inner.totals[0].values() for name in names])

    def _take_turn(self, action: str, team: str, condition: str) -> None:
        """A barrier tells only odd laps from even ones, so a team must not wait on it a lap early."""
        if self.tiling.consumers > 1:
            text = f"bar.{action} %0, {2 * self.tiling.subgroups * WARP};"
            self.writer.line(f'if ({condition}) __asm__ volatile("{text}" :: "r"(1 + {team}) : "memory");')

    def _write_steps(self, inner: WarpgroupTile) -> None:
        """With float16, one step's products are still running when the next step's are started."""
        writer, tiling, ring = self.writer, self.tiling, self.ring
        with writer.loop(step := Variable(self.steps), unroll=1):
            ring.wait_until_full()
            writer.line(f"local const uint4 *left = {ring.stage()}, *right = left + {tiling.left.size};")
            if self.is_half:
                self.warpgroup.see_local_memory()
                inner.multiply()
                self.warpgroup.wait(pending=1)
                ring.release_previous(writer.size(step.index))
                ring.advance()
            else:
                writer.line(f"local const uint4* lows = right + {tiling.right.size};")
                inner.multiply()
                inner.settle()
                ring.advance()
                ring.release_previous()

    def _write_ending(self, sums: Sequence[str]) -> None:
        writer, tiling = self.writer, self.tiling
        row = self.row_tile.index * tiling.rows + writer.variable(tiling.rows - 8, "subgroup_row + lane / 4")
        column = self.column_tile.index * tiling.columns + writer.variable(4, "lane % 4") * self.width
        if self.is_half:
            self._write_results(row, column, sums)
            return
        with writer.block(f"if (!isnan({' + '.join(sums)}))"):
            self._write_results(row, column, sums)
        with writer.block("else"):
            self._write_plainly(row, column)

    def _write_results(self, row: Size, column: Size, sums: Sequence[str]) -> None:
        writer, width = self.writer, self.width
        for half in (0, 1):
            with writer.when(self.is_row(row + 8 * half)):
                for start in range(0, self.tiling.columns, 4 * width):
                    pairs = range(start // 2 + 2 * half, start // 2 + 2 * width, 4)
                    names = [sums[i + j] for i in pairs for j in (0, 1)]
                    with writer.when(self.is_column(column + start)):
                        self._write_vector(row + 8 * half, column + start, names)

    def _write_vector(self, row: Size, column: Size, names: Sequence[str]) -> None:
        type_name = f"float{len(names)}"
        vector = self.writer.let(f"const {type_name}", f"({type_name})({', '.join(names)})", "sum")
        self.finish(row, column, len(names), lambda _: vector)

    def _write_plainly(self, row: Size, column: Size) -> None:
        writer, shape = self.writer, (2, self.tiling.columns // (4 * self.width), self.width)
        with writer.loop(result := Variable(ix.product(shape)), unroll=1):
            half, vector, lane = ix.unflatten(result.index, shape)
            row, column = row + 8 * half, column + 4 * self.width * vector + lane
            with writer.when(self.is_row(row) & self.is_column(column)):
                total = plain_sum(self, row, column)
                self.finish(row, column, 1, lambda _: total)
