"""Attention on tensor cores, with a running softmax (Dao et al., 2022) so that scores stay in registers.

Each warp owns 16 queries. The group stages a block of keys and values while it works on the one before.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir import index as ix
from clinfer_server.backends.opencl.ir.attention import Attention
from clinfer_server.backends.opencl.ir.expr import Expr
from clinfer_server.backends.opencl.ir.index import Size, Variable
from clinfer_server.backends.opencl.kernels.grid import decode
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
from clinfer_server.backends.opencl.kernels.tilings import CREW, Tiling, local_limit

_QUERIES = 16


class _Row(NamedTuple):
    """A work-item's running state for one query: the greatest score, and sums relative to it."""

    peak: str
    total: str
    outputs: list[str]


def write_attention(writer: KernelWriter, variant: int) -> Grid:
    return _Attention(writer, variant).write()


class _Attention(Matrix):
    def __init__(self, writer: KernelWriter, variant: int) -> None:
        super().__init__(writer)
        assert isinstance(self.product, Attention)
        self.attention, self.is_half = self.product, self.target.half_precision
        self.fragments = Fragments(writer, is_half=self.is_half)
        staged_type = ex.FLOAT16 if self.is_half else ex.FLOAT32
        self.chunk_length = CHUNK_BYTES // staged_type.itemsize
        self.slice_length = SLICE_CHUNKS * self.chunk_length
        self.tilings = [t for t in self._tilings() if self._local_bytes(t) <= local_limit(self.target)]
        self.scores = self.tilings[variant % len(self.tilings)]
        self.splits = self.scores.columns // self.scores.crew_columns
        self.staging = Staging(writer, self.scores.group_size, staged_type)
        self.values = Tile(self.scores.columns, self._chunks(self.columns))
        self.stage_size = self.scores.right.size + self.values.size
        self.row_tile = Variable(ix.extent(ix.ceil_div(self.rows, self.scores.rows)))

    def _tilings(self) -> Iterator[Tiling]:
        """How the scores are tiled, the best guess first. With few queries, warps divide the keys too."""
        warps = ix.evaluate(self.batches * ix.ceil_div(self.rows, _QUERIES)) / self.target.compute_units
        short, long = 2 * self.slice_length, 4 * self.slice_length
        plenty = [(4, 1, long), (4, 1, short), (8, 1, short), (2, 1, long), (2, 1, 32)]
        depth = ix.evaluate(self.depth)
        if self.is_half and -depth % long > depth / 4:  # so much padding outweighs longer blocks
            plenty.reverse()
        elif not self.is_half and int(self.columns) > 32:
            plenty.insert(0, plenty.pop(1))
        keys = 32 if depth <= 128 else short
        few = [
            (down, across, keys)
            for down, across in ((1, 4), (2, 4), (4, 2), (1, 8))[(warps > 1) + (warps > 2) :]
        ]
        slices = self._chunks(self.attention.head.extent) // SLICE_CHUNKS
        for down, across, each in plenty if warps > 4 or depth <= 32 else few + plenty:
            yield Tiling(down * _QUERIES, across * each, _QUERIES, each, 1, slices, 2)

    def _chunks(self, length: Size) -> int:
        return max(SLICE_CHUNKS, 1 << (-(-int(length) // self.chunk_length) - 1).bit_length())

    def _local_bytes(self, scores: Tiling) -> int:
        stages = 1 if isinstance(self.depth, int) and self.depth <= scores.columns else 2
        staged = scores.left.size + stages * (scores.right.size + scores.columns * self._chunks(self.columns))
        merged = scores.group_size * (4 + int(self.columns) // 2) * (scores.columns > scores.crew_columns)
        return max(staged * CHUNK_BYTES, merged * 4)

    def write(self) -> Grid:
        writer, scores = self.writer, self.scores
        writer.local_bytes = self._local_bytes(scores)
        decode(writer, "group", [self.batch, self.row_tile])
        down = scores.rows // _QUERIES
        writer.line(f"const uint lane = item % {CREW}, crew_row = item / {CREW} % {down} * {_QUERIES};")
        writer.line(f"const uint split = item / {CREW * down} % {self.splits};")
        writer.line(f"const uint crew_column = split * {scores.crew_columns}, crew_chunk = 0;")
        writer.line(f"local uint4 *left = shared, *stages = shared + {scores.left.size};")
        first_row = self.row_tile.index * scores.rows + writer.variable(
            scores.rows - 8, "crew_row + lane / 4"
        )
        pair = writer.variable(4, "lane % 4") * 2
        outputs = {j: self.fragments.zeros() for j in range(0, int(self.columns), 8)}
        states = [
            _Row(
                writer.let("float", "-INFINITY", "peak"),
                writer.let("float", "0", "total"),
                _half(outputs.values(), half),
            )
            for half in (0, 1)
        ]
        self._write_blocks(
            [self.clamped(first_row + 8 * half, self.rows) for half in (0, 1)], pair, outputs, states
        )
        if self.splits > 1:
            self._merge_splits(states)
        with writer.block("if (crew_column == 0)"):
            for half, state in enumerate(states):
                self._write_row(first_row + 8 * half, pair, state)
        registers = 40 + (int(self.columns) + scores.crew_columns) * (2 if self.is_half else 4) // 3
        cores = "float16" if self.is_half else "split float32"
        method = f"attention, {cores} tensor cores, {scores.rows}x{scores.crew_columns}, split {self.splits}"
        return Grid(
            ix.count([self.batch, self.row_tile]), scores.group_size, method, len(self.tilings), registers
        )

    def _write_blocks(
        self, rows: Sequence[Size], pair: Size, outputs: dict[int, list[str]], states: Sequence[_Row]
    ) -> None:
        writer, scores = self.writer, self.scores
        top = self.row_tile.index * scores.rows

        def query(line: Size, first: Size, lane: Size) -> Expr:
            place = self.place(row=self.clamped(top + line, self.rows)) | {self.attention.head: first + lane}
            return ex.guarded(
                ex.within(first, self.attention.head.extent), ex.substitute(self.attention.a, place)
            )

        def stage(block: Size) -> str:
            return f"stages + {writer.size(block)} % 2 * {self.stage_size}"

        self._fetch(0, stage(0), Fetch("left", scores.left, query))
        own_keys = writer.variable(scores.columns - scores.crew_columns + 1, "crew_column")
        own_rows = writer.variable(scores.rows - _QUERIES + 1, "crew_row")
        with writer.loop(block := Variable(ix.extent(ix.ceil_div(self.depth, scores.columns))), unroll=1):
            self.staging.wait(0)
            writer.line(BARRIER)
            if block.extent != 1:
                with writer.when(ex.within(block.index + 1, block.extent)):
                    self._fetch(block.index + 1, stage(block.index + 1))
            writer.line(f"local const uint4* right = {stage(block.index)};")
            first_key = block.index * scores.columns + own_keys
            with writer.when(ex.within(top + own_rows, self.rows) & ex.within(first_key, self.depth)):
                weights = self._write_scores(rows, first_key + pair)
                for half, state in enumerate(states):
                    self._write_softmax(_half(weights, half), state)
                self._write_outputs(weights, outputs)

    def _fetch(self, block: Size, stage: str, *others: Fetch) -> None:
        attention = self.attention

        def of(operand: Expr, across: Variable) -> Callable[[Size, Size, Size], Expr]:
            def element(line: Size, first: Size, lane: Size) -> Expr:
                key = block * self.scores.columns + line
                place = self.place() | {attention.depth[0]: key, across: first + lane}
                is_key = (
                    ex.TRUE if ix.is_multiple(self.depth, self.scores.columns) else ex.within(key, self.depth)
                )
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

    def _write_softmax(self, scores: Sequence[str], row: _Row) -> None:
        """Scores become weights relative to the row's peak so far."""
        writer = self.writer
        highest = writer.let("float", scores[0])
        writer.line(" ".join(f"{highest} = fmax({highest}, {score});" for score in scores[1:]))
        for distance in (1, 2):
            writer.line(f"{highest} = fmax({highest}, {self.fragments.neighbour(highest, distance)});")
        base = self._raise_peak(row, highest)
        writer.line(" ".join(f"{score} = {_exp(score, base)};" for score in scores))
        writer.line(f"{row.total} += {' + '.join(scores)};")

    def _raise_peak(self, row: _Row, score: str) -> str:
        """Scale the sums to a new peak, and give what to subtract from scores.

        `fmax` passes over a NaN, but its weight is NaN, and so then is the row's total.
        """
        writer = self.writer
        peak = writer.let("const float", f"fmax({row.peak}, {score})")
        base = writer.let("const float", f"{peak} == -INFINITY ? 0 : {peak}")
        scale = writer.let("const float", _exp(row.peak, base))
        writer.line(
            " ".join(
                [f"{row.peak} = {peak};", *(f"{name} *= {scale};" for name in (row.total, *row.outputs))]
            )
        )
        return base

    def _merge_splits(self, states: Sequence[_Row]) -> None:
        """The first warp of each 16 queries takes in what the others found in their keys."""
        writer, items = self.writer, self.scores.group_size
        names = [name for row in states for name in (row.peak, row.total, *row.outputs)]
        writer.line(BARRIER)
        writer.line("local float* states = (local float*)shared + item;")
        writer.line(" ".join(f"states[{position * items}] = {name};" for position, name in enumerate(names)))
        writer.line(BARRIER)
        with writer.block("if (crew_column == 0)"):
            for split, row in itertools.product(range(1, self.splits), states):
                other = {
                    name: f"states[{names.index(name) * items + split * items // self.splits}]"
                    for name in names
                }
                scale = writer.let(
                    "const float", _exp(other[row.peak], self._raise_peak(row, other[row.peak]))
                )
                writer.line(
                    " ".join(f"{name} += {other[name]} * {scale};" for name in (row.total, *row.outputs))
                )

    def _write_outputs(self, weights: Sequence[Sequence[str]], outputs: dict[int, list[str]]) -> None:
        """The weights already lie as a left operand needs them, given the right order of keys."""
        fragments, per_slice = self.fragments, self.slice_length // 8
        for part in range(len(weights) // per_slice):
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
                f"{values} + {self.values.at('crew_column + lane', '0', key, column // 8)}", transposed=True
            )
        places = (
            self.values.at("crew_column + lane % 4 * 2", "lane / 16", key + step, column // 4)
            for step in (0, 1, 8, 9)
        )
        return [
            self.writer.let("const uint", f"((local const uint*)({values} + {place}))[lane / 4 % 4]")
            for place in places
        ]

    def _write_row(self, row: Size, pair: Size, state: _Row) -> None:
        writer, total = self.writer, state.total
        for distance in (1, 2):
            writer.line(f"{total} += {self.fragments.neighbour(total, distance)};")
        scale = writer.let("const float", f"1 / {total}")

        def write_pair(position: int) -> None:
            result = f"(float2)({', '.join(state.outputs[position : position + 2])}) * {scale}"
            name = writer.let(
                "const float2", f"{total} > 0 ? {result} : 0" if self.attention.zeroes_nan else result
            )
            self.finish(row, 4 * position + pair, 2, lambda _: name)

        with writer.when(ex.within(row, self.rows)):
            for position in range(0, len(state.outputs), 2):
                write_pair(position)


def _half(fragments: Iterable[Sequence[str]], half: int) -> list[str]:
    """The registers of one of the two rows that a work-item has in each fragment."""
    return [name for names in fragments for name in names[2 * half : 2 * half + 2]]


def _exp(score: str, base: str) -> str:
    return f"native_exp2(({score} - {base}) * M_LOG2E_F)"
