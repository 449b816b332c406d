"""Flash attention (Dao et al., 2022) on tensor cores: an online softmax keeps the scores in registers.

Each warp owns 16 queries. The work-group double buffers blocks of keys and values in local memory.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from clinfer_server.backends.opencl.compiler.codegen.grid import decode
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.matmul import MatmulKernel
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.lowering.attention import Attention
from clinfer_server.backends.opencl.targets.gpu.online_softmax import RowState
from clinfer_server.backends.opencl.targets.gpu.staging import (
    BARRIER,
    CHUNK_BYTES,
    K_BLOCK_CHUNKS,
    Fetch,
    LocalTile,
)
from clinfer_server.backends.opencl.targets.gpu.tilings import TilingLimits
from clinfer_server.backends.opencl.targets.nvidia.attention_tilings import QUERIES, AttentionProblem, ranked
from clinfer_server.backends.opencl.targets.nvidia.inner_tiles import MmaTile, WgmmaTile
from clinfer_server.backends.opencl.targets.nvidia.mma import WARP, Mma
from clinfer_server.backends.opencl.targets.nvidia.tilings import WgmmaTiling
from clinfer_server.backends.opencl.targets.nvidia.wgmma import ROWS, Wgmma
from clinfer_server.backends.opencl.targets.nvidia.writer import NvidiaWriter


def write_attention(writer: NvidiaWriter, variant: int, limits: TilingLimits, *, has_wgmma: bool) -> Grid:
    return _FlashAttention(writer, variant, limits, has_wgmma).write()


class _FlashAttention(MatmulKernel):
    writer: NvidiaWriter

    def __init__(self, writer: NvidiaWriter, variant: int, limits: TilingLimits, has_wgmma: bool) -> None:
        super().__init__(writer)
        assert isinstance(self.matmul, Attention)
        self.attention, self.is_half = self.matmul, self.target.half_precision
        self.mma = Mma(writer, is_half=self.is_half)
        self.wgmma = Wgmma(writer, is_half=self.is_half)
        staged_type = ex.FLOAT16 if self.is_half else ex.FLOAT32
        length = CHUNK_BYTES // staged_type.itemsize
        self.k_block_length = K_BLOCK_CHUNKS * length
        count, queries, keys = map(ix.evaluate, (self.batches, self.rows, self.k))
        head_sizes = int(self.attention.head.extent), int(self.columns)
        self.problem = AttentionProblem(count, queries, keys, *head_sizes, length, isinstance(self.k, int))
        self.tilings = ranked(self.problem, limits, is_half=self.is_half, has_wgmma=has_wgmma)
        self.scores = self.tilings[variant % len(self.tilings)]
        self.uses_wgmma = isinstance(self.scores, WgmmaTiling)
        self.splits = self.scores.columns // self.scores.subgroup_columns
        self.staging = writer.staging(self.scores.group_size, staged_type)
        self.values = LocalTile(self.scores.columns, self.problem.chunks(self.problem.value_head_size))
        self.stage_size = self.scores.right.size + self.values.size
        self.row_tile = Variable(ix.extent(ix.ceil_div(self.rows, self.scores.rows)))

    def write(self) -> Grid:
        writer, scores = self.writer, self.scores
        writer.local_bytes = self.problem.local_bytes(scores)
        decode(writer, "group", [self.batch, self.row_tile])
        down = scores.rows // QUERIES
        writer.line(f"const uint lane = item % {WARP}, subgroup_row = item / {WARP} % {down} * {QUERIES};")
        writer.line(f"const uint split = item / {WARP * down} % {self.splits};")
        writer.line(f"const uint subgroup_column = split * {scores.subgroup_columns}, subgroup_chunk = 0;")
        writer.line(f"local uint4 *left = shared, *stages = shared + {scores.left.size};")
        first_row = self.row_tile.index * scores.rows + writer.variable(
            scores.rows - 8, "subgroup_row + lane / 4"
        )
        pair = writer.variable(4, "lane % 4") * 2
        outputs = {j: self.mma.zeros() for j in range(0, int(self.columns), 8)}
        states = [
            RowState(
                writer.let("float", "-INFINITY", "maximum"),
                writer.let("float", "0", "total"),
                _row_registers(outputs.values(), half),
            )
            for half in (0, 1)
        ]
        self._write_main_loop(
            [self.clamped(first_row + 8 * half, self.rows) for half in (0, 1)], pair, outputs, states
        )
        if self.splits > 1:
            self._merge_splits(states)
        with writer.block("if (subgroup_column == 0)"):
            for half, state in enumerate(states):
                self._write_row(first_row + 8 * half, pair, state)
        registers = 40 + (int(self.columns) + scores.subgroup_columns) * (2 if self.is_half else 4) // 3
        label = scores.label(self.staging.dtype.itemsize)
        method = f"attention, {label}, {scores.rows}x{scores.subgroup_columns}, split {self.splits}"
        return Grid(
            ix.count([self.batch, self.row_tile]), scores.group_size, method, len(self.tilings), registers
        )

    def _write_main_loop(
        self, rows: Sequence[Size], pair: Size, outputs: dict[int, list[str]], states: Sequence[RowState]
    ) -> None:
        writer, scores = self.writer, self.scores
        top = self.row_tile.index * scores.rows

        def query(line: Size, first: Size, lane: Size) -> Expr:
            place = self.place(row=top + line) | {self.attention.head: first + lane}
            exists = ex.within(top + line, self.rows) & ex.within(first, self.attention.head.extent)
            return ex.masked(exists, ex.substitute(self.attention.a, place))

        def stage(block: Size) -> str:
            return f"stages + {writer.size(block)} % 2 * {self.stage_size}"

        self._fetch(0, stage(0), Fetch("left", scores.left, query))
        own_keys = writer.variable(scores.columns - scores.subgroup_columns + 1, "subgroup_column")
        shared_rows = ROWS if self.uses_wgmma else QUERIES
        own_rows = writer.variable(
            scores.rows - shared_rows + 1, f"subgroup_row / {shared_rows} * {shared_rows}"
        )
        with writer.loop(block := Variable(ix.extent(ix.ceil_div(self.k, scores.columns))), unroll=1):
            self.staging.wait(0)
            if self.uses_wgmma:
                self.wgmma.fence_proxy()
            writer.line(BARRIER)
            if block.extent != 1:
                with writer.when(ex.within(block.index + 1, block.extent)):
                    self._fetch(block.index + 1, stage(block.index + 1))
            writer.line(f"local const uint4* right = {stage(block.index)};")
            first_key = block.index * scores.columns + own_keys
            with writer.when(ex.within(top + own_rows, self.rows) & ex.within(first_key, self.k)):
                probabilities = self._write_scores(rows, first_key + pair)
                for half, state in enumerate(states):
                    self._write_softmax(_row_registers(probabilities, half), state)
                if self.uses_wgmma:
                    self._multiply_values_wgmma(probabilities, list(itertools.chain(*outputs.values())))
                else:
                    self._multiply_values_mma(probabilities, outputs)

    def _fetch(self, block: Size, stage: str, *others: Fetch) -> None:
        attention = self.attention

        def of(operand: Expr, across: Variable) -> Callable[[Size, Size, Size], Expr]:
            def element(line: Size, first: Size, lane: Size) -> Expr:
                key = block * self.scores.columns + line
                place = self.place() | {attention.k[0]: key, across: first + lane}
                is_key = ex.TRUE if ix.is_multiple(self.k, self.scores.columns) else ex.within(key, self.k)
                return ex.masked(is_key & ex.within(first, across.extent), ex.substitute(operand, place))

            return element

        keys = Fetch(stage, self.scores.right, of(attention.key, attention.head))
        values = Fetch(
            f"{stage} + {self.scores.right.size}", self.values, of(attention.b, attention.columns[0])
        )
        with self.staging.fetching(*others, keys, values):
            pass

    def _write_scores(self, rows: Sequence[Size], first_key: Size) -> list[list[str]]:
        """S = Q K^T. For each eight keys, two adjacent scores in each of the work-item's two rows."""
        writer = self.writer
        tile = (WgmmaTile if self.uses_wgmma else MmaTile)(writer, self.scores, self.staging)
        tile.multiply()
        tile.wait()
        for (j, names), (half, row) in itertools.product(tile.totals[0].items(), enumerate(rows)):
            first, second = _row_registers([names], half)
            with writer.lanes(2) as lane:
                key = first_key + j + lane
                at = ex.Substituter(self.place(row=row) | {self.attention.k[0]: key})
                dots = writer.named(writer.let("const float2", f"(float2)({first}, {second})"), ex.FLOAT32)
                is_key = ex.within(first_key + j if ix.is_multiple(self.k, 2) else key, self.k)
                pair = writer.vector(ex.masked(is_key, self.attention.score(at, dots), -math.inf))
            writer.line(f"{first} = ({pair}).x; {second} = ({pair}).y;")
        return list(tile.totals[0].values())

    def _write_softmax(self, scores: Sequence[str], row: RowState) -> None:
        """P = exp(S - maximum), in place, with the row's running maximum."""
        writer = self.writer
        block_maximum = writer.let("float", scores[0])
        writer.line(" ".join(f"{block_maximum} = fmax({block_maximum}, {score});" for score in scores[1:]))
        for distance in (1, 2):
            writer.line(
                f"{block_maximum} = fmax({block_maximum}, {self.mma.shuffle_xor(block_maximum, distance)});"
            )
        base = row.rescale(writer, block_maximum, self._exp)
        writer.line(" ".join(f"{score} = {self._exp(score, base)};" for score in scores))
        writer.line(f"{row.total} += {' + '.join(scores)};")

    def _merge_splits(self, states: Sequence[RowState]) -> None:
        """Where warps split the keys, the first warp of each 16 queries merges the others' states."""
        writer, items = self.writer, self.scores.group_size
        names = [name for row in states for name in (row.maximum, row.total, *row.outputs)]
        writer.line(BARRIER)
        writer.line("local float* states = (local float*)shared + item;")
        writer.line(" ".join(f"states[{position * items}] = {name};" for position, name in enumerate(names)))
        writer.line(BARRIER)
        with writer.block("if (subgroup_column == 0)"):
            for split, row in itertools.product(range(1, self.splits), states):
                other = {
                    name: f"states[{names.index(name) * items + split * items // self.splits}]"
                    for name in names
                }
                scale = writer.let(
                    "const float",
                    self._exp(other[row.maximum], row.rescale(writer, other[row.maximum], self._exp)),
                )
                writer.line(
                    " ".join(f"{name} += {other[name]} * {scale};" for name in (row.total, *row.outputs))
                )

    def _multiply_values_mma(
        self, probabilities: Sequence[Sequence[str]], outputs: dict[int, list[str]]
    ) -> None:
        """O += P V. The accumulators of P already have a left fragment's layout, if V's keys are permuted."""
        mma, per_k_block = self.mma, self.k_block_length // 8
        for part in range(len(probabilities) // per_k_block):
            eights = probabilities[part * per_k_block : (part + 1) * per_k_block]
            if self.is_half:
                left = [self.writer.pack_half2(*names[i : i + 2]) for names in eights for i in (0, 2)]
            else:
                left = [f"as_uint({names[i]})" for names in eights for i in (0, 2, 1, 3)]
            rights = {j: mma.parts(self._value_fragment(part * self.k_block_length, j)) for j in outputs}
            mma.accumulate(outputs, mma.parts(left), rights)

    def _multiply_values_wgmma(self, probabilities: Sequence[Sequence[str]], outputs: Sequence[str]) -> None:
        wgmma, values = self.wgmma, f"right + {self.scores.right.size}"
        pairs = [self.writer.pack_half2(*names[i : i + 2]) for names in probabilities for i in (0, 2)]
        wgmma.fence(outputs)
        for first in range(0, len(pairs), 4):
            right = wgmma.descriptor(values, self.values, str(4 * first))
            wgmma.multiply_add(outputs, pairs[first : first + 4], right, transposed=True)
        wgmma.commit()
        wgmma.wait(outputs)

    def _value_fragment(self, key: int, column: int) -> list[str]:
        values = f"right + {self.scores.right.size}"
        if self.is_half:
            return self.mma.load(
                f"{values} + {self.values.at('subgroup_column + lane', '0', key, column // 8)}",
                transposed=True,
            )
        places = (
            self.values.at("subgroup_column + lane % 4 * 2", "lane / 16", key + step, column // 4)
            for step in (0, 1, 8, 9)
        )
        return [
            self.writer.let("const uint", f"((local const uint*)({values} + {place}))[lane / 4 % 4]")
            for place in places
        ]

    def _exp(self, score: str, base: str) -> str:
        return self.writer.exp2(f"({score} - {base}) * M_LOG2E_F")

    def _write_row(self, row: Size, pair: Size, state: RowState) -> None:
        writer, total = self.writer, state.total
        for distance in (1, 2):
            writer.line(f"{total} += {self.mma.shuffle_xor(total, distance)};")
        if not self.is_half:
            with writer.block(f"if (isnan({' + '.join([total, *state.outputs])}))"):
                self._recompute_row(self.clamped(row, self.rows), pair, state)
        scale = writer.let("const float", f"1 / {total}")

        def write(column: Size, names: Sequence[str]) -> None:
            type_name = f"float{len(names)}"
            result = f"({type_name})({', '.join(names)}) * {scale}"
            name = writer.let(
                f"const {type_name}", f"{total} > 0 ? {result} : 0" if self.attention.zeroes_nan else result
            )
            self.finish(row, column, len(names), lambda _: name)

        vectors = [(4 * i + pair, state.outputs[i : i + 2]) for i in range(0, len(state.outputs), 2)]
        if len(vectors) % 2 == 0:
            column = pair % 4 * 4 + pair // 4 * 4
            vectors = [
                (4 * i + column, self._swap_pairs(state.outputs[i : i + 4]))
                for i in range(0, len(state.outputs), 4)
            ]
        with writer.when(ex.within(row, self.rows)):
            for vector in vectors:
                write(*vector)

    def _recompute_row(self, row: Size, pair: Size, state: RowState) -> None:
        """The row in scalar float32, since 3xTF32 gave a NaN."""
        writer, attention = self.writer, self.attention
        (key,), head = attention.k, attention.head
        at = ex.Substituter(self.place(row=row))
        writer.line(f"{state.maximum} = -INFINITY; {' = '.join([state.total, *state.outputs])} = 0;")
        with writer.loop(key, unroll=1):
            dot = writer.let("float", "0", "sum")
            with writer.loop(head, unroll=1):
                writer.line(f"{dot} += {writer.value(at(attention.a))} * {writer.value(at(attention.key))};")
            score = writer.value(attention.score(at, writer.named(dot, ex.FLOAT32)))
            weight = self._exp(score, state.rescale(writer, score, self._exp))
            writer.line(f"{state.total} += {weight};")
            for i, name in enumerate(state.outputs):
                value = ex.substitute(attention.b, self.place(column=i // 2 * 8 + pair + i % 2))
                writer.line(f"{name} += {weight} * {writer.value(value)};")

    def _swap_pairs(self, names: Sequence[str]) -> list[str]:
        """Adjacent lanes swap a pair, so each has four adjacent results and a quad stores whole sectors."""
        low, high = names[:2], names[2:]
        got = [self.mma.shuffle_xor(f"lane % 2 ? {a} : {b}", 1) for a, b in zip(low, high, strict=True)]
        return [f"(lane % 2 ? {odd} : {even})" for even, odd in zip([*low, *got], [*got, *high], strict=True)]


def _row_registers(fragments: Iterable[Sequence[str]], half: int) -> list[str]:
    """The registers of one of the two rows that a work-item has in each fragment."""
    return [name for names in fragments for name in names[2 * half : 2 * half + 2]]
