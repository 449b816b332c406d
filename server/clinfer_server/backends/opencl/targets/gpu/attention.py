"""Flash attention (Dao et al., 2022) in plain OpenCL C. The scores never reach global memory.

Both matmuls are register tiles. Neighbouring work-items have neighbouring queries and the same keys, so keys
and values are read straight from global memory, each load serving much of a subgroup. Only the queries and
one block's probabilities lie in local memory.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import reduce

from clinfer_server.backends.opencl.compiler.codegen.grid import decode
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.matmul import MatmulKernel
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.lowering.attention import Attention
from clinfer_server.backends.opencl.targets.gpu.attention_tilings import WIDTH, AttentionTiling, ranked
from clinfer_server.backends.opencl.targets.gpu.online_softmax import RowState
from clinfer_server.backends.opencl.targets.gpu.staging import BARRIER
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter

_VECTOR = f"float{WIDTH}"


def write_attention(writer: GpuWriter, variant: int, *, queries: int) -> Grid:
    """A work-item has registers for so many queries."""
    attention = writer.spec.sketch.anchor
    assert isinstance(attention, Attention)
    tilings = ranked(attention, queries, writer.target)
    tiling = tilings[variant % len(tilings)]
    grid = (_SharedAttention if tiling.sharers > 1 else _Attention)(writer, attention, tiling).write()
    return grid._replace(method=f"attention, {tiling.rows}x{tiling.keys}", variants=len(tilings))


class _Attention(MatmulKernel):
    """Each work-item computes all the scores of its queries, so it needs no local memory and no barrier."""

    def __init__(self, writer: GpuWriter, attention: Attention, tiling: AttentionTiling) -> None:
        super().__init__(writer)
        self.attention, self.tiling = attention, tiling
        self.head_vectors = int(attention.head.extent) // WIDTH
        self.row_tile = Variable(ix.extent(ix.ceil_div(self.rows, tiling.rows)))
        self.column_tile = Variable(int(self.columns) // (tiling.vectors * WIDTH))
        self.block = Variable(ix.extent(ix.ceil_div(self.k, tiling.keys)))

    def write(self) -> Grid:
        with self.writer.over_grid([self.batch, self.column_tile, self.row_tile], 1) as grid:
            self._write_tile(self.row_tile.index * self.tiling.rows, self.block.index * self.tiling.keys)
        return grid

    def _write_tile(self, first_row: Size, first_key: Size) -> None:
        """A work-item's results. It scores the keys from `first_key`, which moves with the block."""
        writer, tiling = self.writer, self.tiling
        rows = [first_row + i * tiling.teams for i in range(tiling.queries)]
        states = [
            RowState(
                writer.let("float", "-INFINITY", "maximum"),
                writer.let("float", "0", "total"),
                [writer.let(_VECTOR, "0", "output") for _ in range(tiling.vectors)],
            )
            for _ in rows
        ]
        with self._loop(self.block):
            scores = self._write_scores([self.clamped(row, self.rows) for row in rows], first_key)
            own = [reduce("fmax({}, {})".format, _components(each)) for each in scores]
            for state, score, maximum in zip(
                states, scores, self._combined("fmax({}, {})", own), strict=True
            ):
                self._write_softmax(state, score, maximum)
            self._multiply_values(states, scores)
        totals = self._combined("{} + {}", [state.total for state in states])
        for row, state, total in zip(rows, states, totals, strict=True):
            with writer.when(ex.within(row, self.rows)):
                self._write_row(row, state, total)

    def _loop(self, counter: Variable, start: str = "0") -> AbstractContextManager[None]:
        """A loop that stays one: if it were unrolled, its loads would be hoisted and registers spilled."""
        return self.writer.loop(counter, start, self.writer.as_argument(counter.extent), unroll=1)

    def _load(self, operand: Expr, place: dict[Variable, Size], along: Variable, vector: Size) -> str:
        with self.writer.lanes(WIDTH) as lane:
            element = ex.substitute(operand, place | {along: vector * WIDTH + lane})
            return self.writer.let(f"const {_VECTOR}", self.writer.vector(element))

    def _query(self, number: int, row: Size, vector: Size) -> str:
        """A vector of one of this work-item's queries."""
        return self._load(self.attention.a, self.place(row=row), self.attention.head, vector)

    def _combined(self, operation: str, values: Sequence[str]) -> Sequence[str]:
        """A value for each query, combined over the work-items that share it."""
        return values

    def _write_scores(self, rows: Sequence[Size], first_key: Size) -> list[str]:
        """S = Q K^T: a vector of keys for each query. Keys past the end score minus infinity."""
        writer, attention = self.writer, self.attention
        (key,) = attention.k
        scores = [writer.let(_VECTOR, "-INFINITY", "scores") for _ in rows]
        is_whole = ix.is_multiple(self.k, WIDTH)
        with writer.when(ex.within(first_key, self.k)):
            writer.line(f"{' = '.join(scores)} = 0;")
            keys = [first_key + i if is_whole else self.clamped(first_key + i, self.k) for i in range(WIDTH)]
            with self._loop(step := Variable(self.head_vectors)):
                queries = [self._query(number, row, step.index) for number, row in enumerate(rows)]
                for i, each in enumerate(keys):
                    vector = self._load(attention.key, self.place() | {key: each}, attention.head, step.index)
                    for score, query in zip(scores, queries, strict=True):
                        pairs = zip(_components(query), _components(vector), strict=True)
                        writer.line(" ".join(f"{score}.s{i} += {a} * {b};" for a, b in pairs))
            for score, row in zip(scores, rows, strict=True):
                with writer.lanes(WIDTH) as lane:
                    at = ex.Substituter(self.place(row=row) | {key: first_key + lane})
                    value = attention.score(at, writer.named(score, ex.FLOAT32))
                    if (
                        attention.zeroes_nan
                    ):  # the softmax is NaN either way, but the maximum must stay finite
                        value = ex.where(value < math.inf, value, math.nan)
                    exists = ex.TRUE if is_whole else ex.within(first_key + lane, self.k)
                    writer.line(f"{score} = {writer.vector(ex.masked(exists, value, -math.inf))};")
        return scores

    def _write_softmax(self, state: RowState, scores: str, maximum: str) -> None:
        """P = exp(S - maximum), in place."""
        writer = self.writer
        writer.line(f"{scores} = {self._exp(scores, state.rescale(writer, maximum, self._exp))};")
        writer.line(f"{state.total} += {' + '.join(_components(scores))};")
        if self.attention.zeroes_nan:
            writer.line(f"{scores} = isnan({scores}) ? 0 : {scores};")

    def _exp(self, score: str, base: str) -> str:
        power = f"({score} - {base}) * M_LOG2E_F"
        return f"{'half_' * self.target.half_precision}exp2({power})"

    def _multiply_values(self, states: Sequence[RowState], probabilities: Sequence[str]) -> None:
        """O += P V, for a block."""
        self._add_values(
            states, probabilities, self.block.index * WIDTH, is_whole=ix.is_multiple(self.k, WIDTH)
        )

    def _add_values(
        self, states: Sequence[RowState], probabilities: Sequence[str], first_key: Size, *, is_whole: bool
    ) -> None:
        """For one vector of keys. Unless it is whole, it may hang over the end."""
        writer, attention, vectors = self.writer, self.attention, self.tiling.vectors
        with ExitStack() as stack:
            for i in range(WIDTH):
                stack.enter_context(writer.when(ex.TRUE if is_whole else ex.within(first_key + i, self.k)))
                place = self.place() | {attention.k[0]: first_key + i}
                for j in range(vectors):
                    vector = self.column_tile.index * vectors + j
                    value = self._load(attention.b, place, attention.columns[0], vector)
                    for state, weights in zip(states, probabilities, strict=True):
                        writer.line(f"{state.outputs[j]} += {weights}.s{i} * {value};")

    def _write_row(self, row: Size, state: RowState, total: str) -> None:
        """Zeros are multiplied in, so that an infinite value gives NaN, as it does without fusion."""
        inverse = f"{total} > 0 ? 1 / {total} : 0" if self.attention.zeroes_nan else f"1 / {total}"
        scale = self.writer.let("const float", inverse)
        for j, output in enumerate(state.outputs):
            self.writer.line(f"{output} *= {scale};")
            self._store(row, (self.column_tile.index * self.tiling.vectors + j) * WIDTH, output)

    def _store(self, row: Size, column: Size, results: str) -> None:
        self.finish(row, column, WIDTH, lambda _: results)


class _SharedAttention(_Attention):
    """The work-items that have the same queries share out each block's keys. A block takes two barriers."""

    def __init__(self, writer: GpuWriter, attention: Attention, tiling: AttentionTiling) -> None:
        super().__init__(writer, attention, tiling)
        self.queries = writer.local_array(ex.FLOAT32, WIDTH, self.head_vectors * tiling.rows)
        self.probabilities = writer.local_array(ex.FLOAT32, WIDTH, tiling.sharers * tiling.rows)
        self.partials = writer.local_array(ex.FLOAT32, 1, tiling.sharers * tiling.rows)
        self.team, self.sharer = Variable(tiling.teams), self.column_tile

    def write(self) -> Grid:
        writer, tiling = self.writer, self.tiling
        decode(writer, "group", [self.batch, self.row_tile])
        decode(writer, "item", [self.sharer, self.team])
        first_row = self.row_tile.index * tiling.rows + self.team.index
        vector = Variable(self.head_vectors)
        with writer.loop(vector, writer.size(self.sharer.index), step=tiling.sharers, unroll=1):
            for number in range(tiling.queries):
                row = self.clamped(first_row + number * tiling.teams, self.rows)
                query = super()._query(number, row, vector.index)
                writer.line(f"{self._slot(self.queries, vector.index, number)} = {query};")
        writer.line(BARRIER)
        self._write_tile(first_row, self.block.index * tiling.keys + self.sharer.index * WIDTH)
        return Grid(ix.count([self.batch, self.row_tile]), tiling.teams * tiling.sharers)

    def _slot(self, array: str, line: Size, number: int) -> str:
        """An array has a line of all the work-group's queries for each vector, or for each sharer."""
        start = self.writer.size(line * self.tiling.rows + self.team.index)
        return f"({array} + {start})[{number * self.tiling.teams}]"

    def _query(self, number: int, row: Size, vector: Size) -> str:
        return self.writer.let(f"const {_VECTOR}", self._slot(self.queries, vector, number))

    def _combined(self, operation: str, values: Sequence[str]) -> Sequence[str]:
        """The barrier after the probabilities keeps the next call from writing while this one reads."""
        writer, other = self.writer, Variable(self.tiling.sharers)
        for number, value in enumerate(values):
            writer.line(f"{self._slot(self.partials, self.sharer.index, number)} = {value};")
        writer.line(BARRIER)
        results = [writer.let("float", self._slot(self.partials, 0, number)) for number in range(len(values))]
        with self._loop(other, "1"):
            for number, result in enumerate(results):
                part = self._slot(self.partials, other.index, number)
                writer.line(f"{result} = {operation.format(result, part)};")
        return results

    def _multiply_values(self, states: Sequence[RowState], probabilities: Sequence[str]) -> None:
        writer, tiling, other = self.writer, self.tiling, Variable(self.tiling.sharers)
        for number, own in enumerate(probabilities):
            writer.line(f"{self._slot(self.probabilities, self.sharer.index, number)} = {own};")
        writer.line(BARRIER)
        first_key = self.block.index * tiling.keys

        def add(vector: Size, *, is_whole: bool) -> None:
            slots = [self._slot(self.probabilities, vector, number) for number in range(tiling.queries)]
            weights = [writer.let(f"const {_VECTOR}", slot) for slot in slots]
            self._add_values(states, weights, first_key + vector * WIDTH, is_whole=is_whole)

        remaining = f"{writer.size(self.k - first_key)} / {WIDTH}"
        whole = writer.let("const uint", f"min({remaining}, {writer.as_argument(tiling.sharers)})", "i")
        with writer.loop(other, stop=whole, unroll=1):
            add(other.index, is_whole=True)
        if not ix.is_multiple(self.k, WIDTH):
            with writer.block(f"if ({whole} < {tiling.sharers})"):
                add(writer.variable(tiling.sharers, whole), is_whole=False)


def _components(vector: str) -> list[str]:
    return [f"{vector}.s{i}" for i in range(WIDTH)]
