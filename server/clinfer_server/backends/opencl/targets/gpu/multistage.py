"""The multistage GEMM: a software-pipelined main loop, with one work-group for each tile of the result.

Every work-item both copies and multiplies. Local memory holds `stages` K tiles, so the copies run that many
less one ahead of the arithmetic. The epilogue passes the accumulators through local memory, which adds up the
parts of a split K and makes the stores coalesced.
"""

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.codegen.grid import decode
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.targets.gpu.inner_tile import InnerTile
from clinfer_server.backends.opencl.targets.gpu.staging import BARRIER, CHUNK_BYTES, K_BLOCK_CHUNKS
from clinfer_server.backends.opencl.targets.gpu.tiled_matmul import TiledMatmul
from clinfer_server.backends.opencl.targets.gpu.tilings import Tiling
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter

_ROW_PADDING = 8
"""Pads the rows of results in local memory, to avoid bank conflicts."""


class MultistageMatmul(TiledMatmul):
    def __init__(
        self,
        writer: GpuWriter,
        tiling: Tiling,
        staged_type: DType,
        inner_tile: type[InnerTile],
        local_memory: int = 0,
    ) -> None:
        """The epilogue keeps to `local_memory`, or else to all that the hardware has."""
        super().__init__(writer, tiling, staged_type, tiling.group_size)
        self._inner_tile = inner_tile
        self.type_name = c_type(self.matmul.dtype)
        # The epilogue reuses the stages' memory, in several passes if the results do not fit.
        self.pitch = tiling.columns + _ROW_PADDING
        self.staged = tiling.staged_chunks(staged_type.itemsize)
        row_chunks = tiling.splits * self.pitch * 4 // CHUNK_BYTES
        available = max(self.staged, (local_memory or self.target.hardware.local_memory) // CHUNK_BYTES)
        self.pass_rows = min(tiling.rows, 1 << (available // row_chunks).bit_length() - 1)
        self.result_chunks = self.pass_rows * row_chunks

    def write(self) -> Grid:
        writer, tiling = self.writer, self.tiling
        writer.local_bytes = max(self.staged, self.result_chunks) * CHUNK_BYTES
        decode(writer, "group", self.loops)
        down, across = tiling.rows // tiling.subgroup_rows, tiling.columns // tiling.subgroup_columns
        writer.line(
            f"const uint lane = item % {tiling.SUBGROUP_SIZE}, subgroup = item / {tiling.SUBGROUP_SIZE};"
        )
        writer.line(f"const uint subgroup_row = subgroup % {down} * {tiling.subgroup_rows};")
        writer.line(f"const uint subgroup_column = subgroup / {down} % {across} * {tiling.subgroup_columns};")
        writer.line(f"const uint split = subgroup / {down * across} % {tiling.splits};")
        writer.line(f"const uint subgroup_chunk = split * {tiling.k_blocks * K_BLOCK_CHUNKS};")
        inner = self._inner_tile(writer, tiling, self.staging)
        self._write_main_loop(inner)
        with writer.loop(part := Variable(tiling.rows // self.pass_rows), unroll=1):
            self._share_accumulators(inner, part.index * self.pass_rows)
            self._write_epilogue(part.index * self.pass_rows)
            if part.extent != 1:
                writer.line(BARRIER)
        return Grid(ix.count(self.loops), tiling.group_size)

    def _write_main_loop(self, inner: InnerTile) -> None:
        """K tiles past the end are copied as zeros, which keeps branches out of the loop."""
        writer, tiling, k_tiles = self.writer, self.tiling, self.k_tiles
        is_resident = isinstance(k_tiles, int) and k_tiles <= tiling.stages
        distance = int(k_tiles) if is_resident else tiling.stages - 1

        def await_copies(k_tile: str) -> None:
            self.staging.wait(distance - 1)
            inner.prepare(k_tile)

        with (
            writer.loop(prologue := Variable(distance), unroll=1),
            self.fetching(prologue.index, tiling.stage(writer.size(prologue.index))),
        ):
            pass
        await_copies("0")
        writer.line(BARRIER)
        with writer.loop(k_tile := Variable(k_tiles), unroll=1):
            writer.line(f"const uint k_tile = {writer.size(k_tile.index)};")
            inner.point_at("k_tile")
            with (
                self.staging.fetching()
                if is_resident
                else self.fetching(k_tile.index + distance, tiling.stage(f"k_tile + {distance}"))
            ):
                inner.multiply()
            if k_tiles != 1:
                await_copies("k_tile + 1")
            inner.wait()
            writer.line(BARRIER)
        if not is_resident:
            self.staging.drain()

    def _row(self, line: Size) -> Size:
        return self.clamped(self.row_tile.index * self.tiling.rows + line, self.rows)

    def _column(self, line: Size) -> Size:
        return self.clamped(self.column_tile.index * self.tiling.columns + line, self.columns)

    def _share_accumulators(self, inner: InnerTile, top: Size) -> None:
        """Store the accumulators of the pass that starts at row `top` in local memory."""
        writer = self.writer
        writer.line(f"local {self.type_name}* results = (local {self.type_name}*)shared;")
        for row, column, names in inner.accumulators():
            line = f"subgroup_row + {row} - {writer.size(top)}"
            place = (
                f"results + (split * {self.pass_rows} + {line}) * {self.pitch} + subgroup_column + {column}"
            )
            in_pass = f"if ({line} < {self.pass_rows}) " * (self.pass_rows < self.tiling.rows)
            vector = c_type(self.matmul.dtype, len(names))
            writer.line(f"{in_pass}*(local {vector}*)({place}) = ({vector})({', '.join(names)});")
        self._sync_results(inner, top)

    def _sync_results(self, inner: InnerTile, top: Size) -> None:
        self.writer.line(BARRIER)

    def _partial_sums(self, line: Size, column: Size, width: int) -> list[str]:
        """A vector of results in local memory, from each split of K."""
        start = self.writer.size(line * self.pitch + column)
        vector, distance = c_type(self.matmul.dtype, width), self.pass_rows * self.pitch
        return [
            f"*(local {vector}*)(results + {start} + {split * distance})"
            for split in range(self.tiling.splits)
        ]

    def _write_epilogue(self, top: Size) -> None:
        """Past the last row, a work-item stores that row again: with no branch, loads can be hoisted."""
        writer, tiling, width = self.writer, self.tiling, self.target.hardware.vector_width
        vectors = self.pass_rows * tiling.columns // width
        iteration = Variable(-(-vectors // tiling.group_size))
        position = iteration.index * tiling.group_size + writer.variable(tiling.group_size, "item")
        line, across = ix.unflatten(position * width, (self.pass_rows, tiling.columns))
        column = self.column_tile.index * tiling.columns + across

        def results(offset: Size) -> str:
            parts = self._partial_sums(row - first, across + offset, writer.width)
            return writer.let(c_type(self.matmul.dtype, writer.width), " + ".join(parts), "sum")

        first = self.row_tile.index * tiling.rows + top
        with (
            writer.when(self.is_row(first)),
            writer.loop(iteration, unroll=4),
            writer.when(ex.within(position, vectors) & self.is_column(column)),
        ):
            row = first + line if self.is_row(first + line) is ex.TRUE else self._row(top + line)
            self.finish(row, column, width, results)
