"""The matrix product on a GPU, by groups that each take one tile.

Every work-item stages operands through local memory, a few steps ahead of their use, and multiplies too.
"""

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.codegen.grid import decode
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.targets.gpu.inner_tile import InnerTile
from clinfer_server.backends.opencl.targets.gpu.staging import BARRIER, CHUNK_BYTES, SLICE_CHUNKS
from clinfer_server.backends.opencl.targets.gpu.tiled_matmul import TiledMatmul
from clinfer_server.backends.opencl.targets.gpu.tilings import Tiling
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter

_ROW_PADDING = 8
"""Spreads the rows of results over local memory's banks."""


class MultistageMatmul(TiledMatmul):
    def __init__(
        self, writer: GpuWriter, tiling: Tiling, staged_type: DType, inner_tile: type[InnerTile]
    ) -> None:
        super().__init__(writer, tiling, staged_type, tiling.group_size)
        self._inner_tile = inner_tile
        self.type_name = c_type(self.matmul.dtype)
        # The results take the staged tiles' place, in several passes if they are larger.
        self.pitch = tiling.columns + _ROW_PADDING
        self.staged = tiling.staged_chunks(staged_type.itemsize)
        row_chunks = tiling.splits * self.pitch * 4 // CHUNK_BYTES
        room = max(self.staged, self.target.hardware.local_memory // CHUNK_BYTES)
        self.pass_rows = min(tiling.rows, 1 << (room // row_chunks).bit_length() - 1)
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
        writer.line(f"const uint subgroup_chunk = split * {tiling.slices * SLICE_CHUNKS};")
        inner = self._inner_tile(writer, tiling, self.staging)
        self._write_steps(inner)
        with writer.loop(part := Variable(tiling.rows // self.pass_rows), unroll=1):
            self._gather_results(inner, part.index * self.pass_rows)
            self._write_results(part.index * self.pass_rows)
            if part.extent != 1:
                writer.line(BARRIER)
        return Grid(ix.count(self.loops), tiling.group_size)

    def _write_steps(self, inner: InnerTile) -> None:
        """Steps past the depth fetch zeros, which keeps branches out of the loop."""
        writer, tiling, steps = self.writer, self.tiling, self.steps
        is_resident = isinstance(steps, int) and steps <= tiling.stages
        lead = int(steps) if is_resident else tiling.stages - 1

        def publish(step: str) -> None:
            self.staging.wait(lead - 1)
            inner.prepare(step)

        with (
            writer.loop(early := Variable(lead), unroll=1),
            self.fetching(early.index, tiling.stage(writer.size(early.index))),
        ):
            pass
        publish("0")
        writer.line(BARRIER)
        with writer.loop(step := Variable(steps), unroll=1):
            writer.line(f"const uint step = {writer.size(step.index)};")
            inner.point_at("step")
            with (
                self.staging.fetching()
                if is_resident
                else self.fetching(step.index + lead, tiling.stage(f"step + {lead}"))
            ):
                inner.multiply()
            if steps != 1:
                publish("step + 1")
            inner.settle()
            writer.line(BARRIER)
        if not is_resident:
            self.staging.drain()

    def _row(self, line: Size) -> Size:
        return self.clamped(self.row_tile.index * self.tiling.rows + line, self.rows)

    def _column(self, line: Size) -> Size:
        return self.clamped(self.column_tile.index * self.tiling.columns + line, self.columns)

    def _gather_results(self, inner: InnerTile, top: Size) -> None:
        """The sums meet in local memory, where the splits are added and rows become vectors."""
        writer = self.writer
        writer.line(f"local {self.type_name}* results = (local {self.type_name}*)shared;")
        for row, column, names in inner.sums():
            line = f"subgroup_row + {row} - {writer.size(top)}"
            place = (
                f"results + (split * {self.pass_rows} + {line}) * {self.pitch} + subgroup_column + {column}"
            )
            in_pass = f"if ({line} < {self.pass_rows}) " * (self.pass_rows < self.tiling.rows)
            vector = c_type(self.matmul.dtype, len(names))
            writer.line(f"{in_pass}*(local {vector}*)({place}) = ({vector})({', '.join(names)});")
        self._publish_results(inner, top)

    def _publish_results(self, inner: InnerTile, top: Size) -> None:
        self.writer.line(BARRIER)

    def _splits(self, line: Size, column: Size, width: int) -> list[str]:
        start = self.writer.size(line * self.pitch + column)
        vector, distance = c_type(self.matmul.dtype, width), self.pass_rows * self.pitch
        return [
            f"*(local {vector}*)(results + {start} + {split * distance})"
            for split in range(self.tiling.splits)
        ]

    def _write_results(self, top: Size) -> None:
        """Past the last row, a work-item writes that row again: without a branch, loads can run ahead."""
        writer, tiling, width = self.writer, self.tiling, self.target.hardware.vector_width
        vectors = self.pass_rows * tiling.columns // width
        turn = Variable(-(-vectors // tiling.group_size))
        position = turn.index * tiling.group_size + writer.variable(tiling.group_size, "item")
        line, across = ix.unflatten(position * width, (self.pass_rows, tiling.columns))
        column = self.column_tile.index * tiling.columns + across

        def results(offset: Size) -> str:
            parts = self._splits(row - first, across + offset, writer.width)
            return writer.let(c_type(self.matmul.dtype, writer.width), " + ".join(parts), "sum")

        first = self.row_tile.index * tiling.rows + top
        with (
            writer.when(self.is_row(first)),
            writer.loop(turn, unroll=4),
            writer.when(ex.within(position, vectors) & self.is_column(column)),
        ):
            row = first + line if self.is_row(first + line) is ex.TRUE else self._row(top + line)
            self.finish(row, column, width, results)
