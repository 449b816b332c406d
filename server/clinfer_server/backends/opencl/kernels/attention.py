"""Attention on tensor cores, with a running softmax (Dao et al., 2022) so that scores stay in registers.

Each warp owns 16 queries. The group stages a block of keys and values while it works on the one before.
"""

import math
from collections.abc import Callable, Sequence

from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir import index as ix
from clinfer_server.backends.opencl.ir.attention import Attention
from clinfer_server.backends.opencl.ir.expr import Expr
from clinfer_server.backends.opencl.ir.index import Size, Variable
from clinfer_server.backends.opencl.kernels.grid import count, decode
from clinfer_server.backends.opencl.kernels.inner_tiles import WarpTile
from clinfer_server.backends.opencl.kernels.kernel import Grid
from clinfer_server.backends.opencl.kernels.matrix import Matrix
from clinfer_server.backends.opencl.kernels.memory import KernelWriter
from clinfer_server.backends.opencl.kernels.staging import (
    BARRIER,
    CHUNK_BYTES,
    SLICE_CHUNKS,
    Fetch,
    Staging,
    Tile,
)
from clinfer_server.backends.opencl.kernels.tensor_cores import Fragments
from clinfer_server.backends.opencl.kernels.tilings import CREW, Tiling

_QUERIES = 16


def write_attention(writer: KernelWriter, variant: int) -> Grid:
    return _Attention(writer, variant).write()


class _Attention(Matrix):
    def __init__(self, writer: KernelWriter, variant: int) -> None:
        super().__init__(writer)
        assert isinstance(self.product, Attention)
        self.attention, self.is_half = self.product, self.target.half_precision
        self.fragments = Fragments(writer, is_half=self.is_half)
        groups = ix.evaluate(self.batches * ix.ceil_div(self.rows, 4 * _QUERIES))
        choices = [
            (w, b)
            for b in (2, 4)
            for w in ((4, 2, 8) if 2 * groups > self.target.compute_units else (2, 4, 1))
        ]
        self.variants = len(choices) if self.target.has_warpgroups else 1
        self.warps, self.key_slices = choices[variant % self.variants]
        self.staging = Staging(writer, self.warps * CREW, ex.FLOAT16 if self.is_half else ex.FLOAT32)
        self.slice_length = SLICE_CHUNKS * self.staging.chunk_length
        self.keys = self.key_slices * self.slice_length
        slices = self._chunks(self.attention.head.extent) // SLICE_CHUNKS
        self.scores = Tiling(self.warps * _QUERIES, self.keys, _QUERIES, self.keys, 1, slices, 2)
        self.values = Tile(self.keys, self._chunks(self.columns))
        self.stage_size = self.scores.right.size + self.values.size
        self.row_tile = Variable(ix.extent(ix.ceil_div(self.rows, self.scores.rows)))

    def _chunks(self, length: Size) -> int:
        return max(SLICE_CHUNKS, 1 << (-(-int(length) // self.staging.chunk_length) - 1).bit_length())

    def write(self) -> Grid:
        writer = self.writer
        writer.local_bytes = (self.scores.left.size + 2 * self.stage_size) * CHUNK_BYTES
        decode(writer, "group", [self.batch, self.row_tile])
        writer.line(
            f"const uint lane = item % {CREW}, crew_row = item / {CREW} * {_QUERIES}, crew_column = 0, crew_chunk = 0;"
        )
        writer.line(f"local uint4 *left = shared, *stages = shared + {self.scores.left.size};")
        top = self.row_tile.index * self.scores.rows
        first_row = top + writer.variable(self.scores.rows - 8, "crew_row + lane / 4")
        rows = [self.clamped(first_row + 8 * half, self.rows) for half in (0, 1)]
        pair = writer.variable(4, "lane % 4") * 2

        def query(line: Size, first: Size, lane: Size) -> Expr:
            place = self.place(row=self.clamped(top + line, self.rows)) | {self.attention.head: first + lane}
            return ex.guarded(
                ex.within(first, self.attention.head.extent), ex.substitute(self.attention.a, place)
            )

        self._fetch(0, "stages", Fetch("left", self.scores.left, query))
        outputs = {j: self.fragments.zeros() for j in range(0, int(self.columns), 8)}
        peaks, totals = ([writer.let("float", start, "row") for _ in rows] for start in ("-INFINITY", "0"))
        has_rows = f"{writer.size(top)} + crew_row < {writer.size(self.rows)}"
        with writer.loop(block := Variable(ix.extent(ix.ceil_div(self.depth, self.keys))), unroll=1):
            self.staging.wait(0)
            writer.line(BARRIER)
            with writer.when(ex.within(block.index + 1, block.extent)):
                self._fetch(
                    block.index + 1, f"stages + {writer.size(block.index + 1)} % 2 * {self.stage_size}"
                )
            writer.line(
                f"local const uint4* right = stages + {writer.size(block.index)} % 2 * {self.stage_size};"
            )
            with writer.block(f"if ({has_rows})"):
                weights = self._write_scores(rows, block.index * self.keys + pair)
                for half, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
                    row_of = slice(2 * half, 2 * half + 2)
                    self._write_softmax(
                        [name for names in weights for name in names[row_of]],
                        peak,
                        total,
                        [name for names in outputs.values() for name in names[row_of]],
                    )
                self._write_outputs(weights, outputs)
        for half, total in enumerate(totals):
            self._write_row(
                first_row + 8 * half,
                pair,
                total,
                {j: names[2 * half : 2 * half + 2] for j, names in outputs.items()},
            )
        registers = 40 + (int(self.columns) + self.keys) * (3 if self.is_half else 5) // 4
        method = f"attention, {'float16' if self.is_half else 'split float32'} tensor cores, {self.scores.rows}x{self.keys}"
        return Grid(count([self.batch, self.row_tile]), self.warps * CREW, method, self.variants, registers)

    def _fetch(self, block: Size, stage: str, *others: Fetch) -> None:
        attention = self.attention

        def of(operand: Expr, across: Variable) -> Callable[[Size, Size, Size], Expr]:
            def element(line: Size, first: Size, lane: Size) -> Expr:
                key = block * self.keys + line
                place = self.place() | {attention.depth[0]: key, across: first + lane}
                is_key = ex.TRUE if ix.is_multiple(self.depth, self.keys) else ex.within(key, self.depth)
                return ex.guarded(is_key & ex.within(first, across.extent), ex.substitute(operand, place))

            return element

        keys = Fetch(stage, self.scores.right, of(attention.key, attention.head))
        values = Fetch(
            f"{stage} + {self.scores.right.size}", self.values, of(attention.b, attention.columns[0])
        )
        with self.staging.fetching(*others, keys, values):
            pass

    def _write_scores(self, rows: Sequence[Size], first_key: Size) -> list[list[str]]:
        """For each eight keys, two neighbouring scores in each of the work-item's two rows."""
        writer = self.writer
        tile = WarpTile(writer, self.scores, is_half=self.is_half)
        tile.multiply()
        for j, names in tile.totals[0].items():
            for position, name in enumerate(names):
                key = first_key + j + position % 2
                at = ex.Substituter(self.place(row=rows[position // 2]) | {self.attention.depth[0]: key})
                score = self.attention.score(at, writer.named(name, ex.FLOAT32))
                writer.line(
                    f"{name} = {writer.value(ex.guarded(ex.within(key, self.depth), score, -math.inf))};"
                )
        return list(tile.totals[0].values())

    def _write_softmax(self, scores: Sequence[str], peak: str, total: str, outputs: Sequence[str]) -> None:
        """Scores become weights relative to the row's peak so far, and what came before is scaled to it.

        `fmax` passes over a NaN, but its weight is NaN and so is the row's total.
        """
        writer = self.writer
        highest = writer.let("float", peak)
        writer.line(" ".join(f"{highest} = fmax({highest}, {score});" for score in scores))
        for distance in (1, 2):
            writer.line(f"{highest} = fmax({highest}, {self.fragments.neighbour(highest, distance)});")
        base = writer.let("const float", f"{highest} == -INFINITY ? 0 : {highest}")
        scale = writer.let("const float", f"native_exp2(({peak} - {base}) * M_LOG2E_F)")
        writer.line(" ".join(f"{score} = native_exp2(({score} - {base}) * M_LOG2E_F);" for score in scores))
        writer.line(f"{peak} = {highest}; {total} = {total} * {scale} + {' + '.join(scores)};")
        writer.line(" ".join(f"{output} *= {scale};" for output in outputs))

    def _write_outputs(self, weights: Sequence[Sequence[str]], outputs: dict[int, list[str]]) -> None:
        """The weights already lie as a left operand needs them, given the right order of keys."""
        fragments, per_slice = self.fragments, self.slice_length // 8
        for part in range(self.key_slices):
            eights = weights[part * per_slice : (part + 1) * per_slice]
            if self.is_half:
                left = [fragments.pair_of_halves(*names[i : i + 2]) for names in eights for i in (0, 2)]
            else:
                left = [f"as_uint({names[i]})" for names in eights for i in (0, 2, 1, 3)]
            rights = {j: fragments.parts(self._value_fragment(part * self.slice_length, j)) for j in outputs}
            fragments.accumulate(outputs, fragments.parts(left), rights)

    def _value_fragment(self, key: int, column: int) -> list[str]:
        values = f"right + {self.scores.right.size}"
        if self.is_half:
            return self.fragments.load(
                f"{values} + {self.values.at('lane', '0', key, column // 8)}", transposed=True
            )
        places = (
            self.values.at("lane % 4 * 2", "lane / 16", key + step, column // 4) for step in (0, 1, 8, 9)
        )
        return [
            self.writer.let("const uint", f"((local const uint*)({values} + {place}))[lane / 4 % 4]")
            for place in places
        ]

    def _write_row(self, row: Size, pair: Size, total: str, outputs: dict[int, list[str]]) -> None:
        writer = self.writer
        for distance in (1, 2):
            writer.line(f"{total} += {self.fragments.neighbour(total, distance)};")
        scale = writer.let("const float", f"1 / {total}")
        with writer.when(ex.within(row, self.rows)):
            for column, names in outputs.items():
                result = f"(float2)({', '.join(names)}) * {scale}"
                name = writer.let(
                    "const float2", f"{total} > 0 ? {result} : 0" if self.attention.zeroes_nan else result
                )
                self.finish(row, column + pair, 2, lambda _, name=name: name)  # type: ignore[misc]
