"""The matrix product on a GPU: tiles staged through local memory, a few steps ahead of their use."""

from collections.abc import Callable

from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir import index as ix
from clinfer_server.backends.opencl.ir.expr import Expr
from clinfer_server.backends.opencl.ir.index import Size, Variable
from clinfer_server.backends.opencl.kernels.grid import count, decode
from clinfer_server.backends.opencl.kernels.inner_tiles import PortableTile, TensorCoreTile
from clinfer_server.backends.opencl.kernels.kernel import Grid
from clinfer_server.backends.opencl.kernels.matrix import Matrix
from clinfer_server.backends.opencl.kernels.memory import KernelWriter, address_of
from clinfer_server.backends.opencl.kernels.tilings import CHUNK_BYTES, CREW, SLICE_CHUNKS, Problem, ranked
from clinfer_server.backends.opencl.kernels.writer import c_type

_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
_ROW_PADDING = 8
"""Spreads the rows of results over local memory's banks."""


def write_gpu_product(writer: KernelWriter, variant: int) -> Grid:
    return _GpuProduct(writer, variant).write()


class _GpuProduct(Matrix):
    def __init__(self, writer: KernelWriter, variant: int) -> None:
        super().__init__(writer)
        self.type_name = c_type(self.product.dtype)
        self.on_tensor_cores = self.target.has_tensor_cores and self.product.dtype == ex.FLOAT32
        self.is_half = self.on_tensor_cores and self.target.half_precision
        self.staged_type = ex.FLOAT16 if self.is_half else self.product.dtype
        self.chunk_length = CHUNK_BYTES // self.staged_type.itemsize
        sizes = [ix.evaluate(size) for size in (self.batches, self.rows, self.columns, self.depth)]
        self.problem = Problem(
            sizes[0], sizes[1], sizes[2], sizes[3], self.staged_type.itemsize, self.on_tensor_cores
        )
        self.tilings = ranked(self.problem, self.target)
        self.tiling = self.tilings[variant % len(self.tilings)]
        self.row_tile = Variable(ix.extent(ix.ceil_div(self.rows, self.tiling.rows)))
        self.column_tile = Variable(ix.extent(ix.ceil_div(self.columns, self.tiling.columns)))

    def write(self) -> Grid:
        writer, tiling = self.writer, self.tiling
        row_bytes = tiling.splits * (tiling.columns + _ROW_PADDING) * 4
        pass_rows = min(tiling.rows, 1 << (self.target.local_memory // row_bytes).bit_length() - 1)
        shared = max(tiling.stages * tiling.stage_chunks, pass_rows * row_bytes // CHUNK_BYTES)
        writer.line(f"local uint4 shared[{shared}];")
        # Chunks are swizzled, so that eight rows' worth of one chunk fall in different banks.
        swizzle = "(row) / 2 % 4" if tiling.chunks == SLICE_CHUNKS else "(row) % 8"
        writer.line(f"#define AT(row, chunk) ((row) * {tiling.chunks} + ((chunk) ^ {swizzle}))")
        loops = [self.batch, self.row_tile, self.column_tile]
        decode(writer, "group", loops)
        down, across = tiling.rows // tiling.crew_rows, tiling.columns // tiling.crew_columns
        writer.line(f"const uint lane = item % {CREW}, crew = item / {CREW};")
        writer.line(f"const uint crew_column = crew % {across} * {tiling.crew_columns};")
        writer.line(f"const uint crew_row = crew / {across} % {down} * {tiling.crew_rows};")
        writer.line(f"const uint split = crew / {down * across} % {tiling.splits};")
        tile = (
            TensorCoreTile(writer, tiling, is_half=self.is_half)
            if self.on_tensor_cores
            else PortableTile(writer, tiling, self.type_name)
        )
        self._write_steps(tile.multiply)
        with writer.loop(part := Variable(tiling.rows // pass_rows)):
            self._write_results(tile, part, pass_rows)
        writer.line("#undef AT")
        cores = (
            ("float16" if self.is_half else "split float32") + " tensor cores"
            if self.on_tensor_cores
            else "portable"
        )
        return Grid(
            count(loops), tiling.group_size, f"{self.product.method}, {cores}, {tiling}", len(self.tilings)
        )

    def _write_steps(self, multiply: Callable[[str], None]) -> None:
        """Turn `n` fetches step `n` and multiplies step `n - stages + 1`."""
        writer, tiling = self.writer, self.tiling
        steps = ix.extent(ix.ceil_div(self.depth, tiling.chunks * self.chunk_length))
        lead, rows_at_once = tiling.stages - 1, tiling.group_size // tiling.chunks
        chunk = writer.variable(tiling.chunks, f"item % {tiling.chunks}")
        first = writer.variable(rows_at_once, f"item / {tiling.chunks}")
        lines: list[tuple[Expr, dict[Variable, Size], Size, Expr]] = []
        for offset in range(0, tiling.rows, rows_at_once):
            row = self.clamped(self.row_tile.index * tiling.rows + first + offset, self.rows)
            lines.append(
                (self.product.a, self.place(row=row), first + offset, ex.within(first + offset, tiling.rows))
            )
        for offset in range(0, tiling.columns, rows_at_once):
            column = self.clamped(self.column_tile.index * tiling.columns + first + offset, self.columns)
            is_staged = ex.within(first + offset, tiling.columns)
            lines.append((self.product.b, self.place(column=column), tiling.rows + first + offset, is_staged))

        turns = writer.size(steps + lead)
        writer.line("#pragma unroll 1")
        with writer.block(f"for (uint turn = 0; turn < {turns}; ++turn)"):
            writer.line(f"local uint4* next = shared + turn % {tiling.stages} * {tiling.stage_chunks};")
            slots = [f"next + AT({writer.size(line)}, {writer.size(chunk)})" for _, _, line, _ in lines]
            writer.line(f"uint4 held[{len(lines)}];")
            held = []
            with writer.block(f"if (turn < {writer.size(steps)})"), writer.lanes(self.chunk_length) as lane:
                start = (writer.variable(steps, "turn") * tiling.chunks + chunk) * self.chunk_length
                inside = ex.within(
                    start if ix.is_multiple(self.depth, self.chunk_length) else start + lane, self.depth
                )
                depth = ix.spread_over(start + lane, self.product.depth)
                for position, (operand, place, _, is_staged) in enumerate(lines):
                    with writer.when(is_staged):
                        value = ex.guarded(inside, ex.substitute(operand, place | depth))
                        if not self._copy_async(value, slots[position]):
                            raw = writer.to_raw(writer.vector(value), self.staged_type, self.chunk_length)
                            writer.line(f"held[{position}] = as_uint4({raw});")
                            held.append(position)
            if is_async := len(held) < len(lines):
                writer.line('__asm__ volatile("cp.async.commit_group;" ::: "memory");')
            with writer.block(f"if (turn >= {lead})"):
                stage = f"shared + (turn - {lead}) % {tiling.stages} * {tiling.stage_chunks}"
                writer.line(f"local const uint4* left = {stage} + crew_row * {tiling.chunks};")
                writer.line(
                    f"local const uint4* right = {stage} + ({tiling.rows} + crew_column) * {tiling.chunks};"
                )
                for part in range(tiling.slices):
                    multiply(f"(split * {tiling.slices} + {part}) * {SLICE_CHUNKS}")
            with writer.block(f"if (turn < {writer.size(steps)})"):
                for position in held:
                    with writer.when(lines[position][3]):
                        writer.line(f"*({slots[position]}) = held[{position}];")
            if is_async:
                writer.line(f'__asm__ volatile("cp.async.wait_group {lead - 1};" ::: "memory");')
            writer.line(_BARRIER)

    def _copy_async(self, value: Expr, slot: str) -> bool:
        """Copy a chunk straight to local memory, if it needs no work on the way."""
        writer = self.writer
        if not self.on_tensor_cores or value.op != "load" or writer.varies(mask := value.args[1]):
            return False
        if writer.job.stored_as(value.args[0]) != self.staged_type or not writer.is_aligned_vector(
            address_of(value)
        ):
            return False
        source = writer.pointer(value.args[0], writer.first_lane(address_of(value)))
        writer.line(
            '__asm__ volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"'
            f' :: "r"((uint)(size_t)({slot})), "l"({source}), "r"({writer.value(mask)} ? 16 : 0) : "memory");'
        )
        return True

    def _write_results(self, tile: PortableTile | TensorCoreTile, part: Variable, pass_rows: int) -> None:
        """The sums meet in local memory, where the splits are added and rows become vectors."""
        writer, tiling = self.writer, self.tiling
        pitch, top = tiling.columns + _ROW_PADDING, writer.size(part.index * pass_rows)
        writer.line(f"local {self.type_name}* results = (local {self.type_name}*)shared;")
        for row_text, column_text, width, value in tile.sums():
            line = f"crew_row + {row_text} - {top}"
            place = f"results + (split * {pass_rows} + {line}) * {pitch} + crew_column + {column_text}"
            in_pass = f"if ({line} < {pass_rows}) " * (pass_rows < tiling.rows)
            writer.line(f"{in_pass}*(local {c_type(self.product.dtype, width)}*)({place}) = {value};")
        writer.line(_BARRIER)
        width = self.target.vector_width
        vectors = tiling.columns // width
        rows_at_once = tiling.group_size // vectors
        across = writer.variable(vectors, f"item % {vectors}") * width
        turn = Variable(-(-pass_rows // rows_at_once))
        down = writer.variable(rows_at_once, f"item / {vectors}") + turn.index * rows_at_once
        row = self.row_tile.index * tiling.rows + part.index * pass_rows + down
        column = self.column_tile.index * tiling.columns + across

        def results(offset: Size) -> str:
            type_name = c_type(self.product.dtype, writer.width)
            places = (
                writer.size((split * pass_rows + down) * pitch + across + offset)
                for split in range(tiling.splits)
            )
            total = writer.let(
                type_name, " + ".join(f"*(local {type_name}*)(results + {p})" for p in places), "sum"
            )
            if self.on_tensor_cores and not self.is_half:
                self._repair(total, row, column + (writer.lane.index if writer.lane else offset))
            return total

        is_inside = ex.within(down, pass_rows) & ex.within(row, self.rows) & ex.within(column, self.columns)
        with writer.loop(turn, unroll=2), writer.when(is_inside):
            self.finish(row, column, width, results)
        if part.extent != 1:
            writer.line(_BARRIER)

    def _repair(self, total: str, row: Size, column: Size) -> None:
        """Splitting turns an infinite or very large operand into NaN, so such sums are done again plainly."""
        writer, step = self.writer, Variable(self.depth)
        is_nan = f"{total} != {total}"
        with writer.block(f"if ({f'any({is_nan})' if writer.lane else is_nan})"):
            writer.line(f"{total} = 0;")
            with writer.loop(step, unroll=1):
                at = ex.Substituter(self.place(row, column) | ix.spread_over(step.index, self.product.depth))
                writer.line(
                    f"{total} += {writer.vector(at(self.product.a))} * {writer.vector(at(self.product.b))};"
                )
