"""Flash attention (Dao et al., 2022) on a CPU. It keeps only the scores of one tile and one block.

A task takes some tiles of queries through the blocks of keys, so each block is fetched once for them all.
Both matmuls are micro-kernels as in a GEMM: over panels of packed keys, and over the values where they lie.
"""

import itertools
import math
from collections.abc import Callable, Sequence

from clinfer_server.backends.opencl.compiler.codegen.approximations import exp_of_nonpositive
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.matmul import MatmulKernel
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.reductions import combiner
from clinfer_server.backends.opencl.compiler.ir.tensor import Matmul
from clinfer_server.backends.opencl.compiler.lowering.attention import Attention, as_attention
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.opencl.targets.cpu.tasks import over_tasks
from clinfer_server.backends.opencl.targets.cpu.writer import CpuWriter

_MAX_HEAD_SIZE = 256
_BLOCK_KEYS = 128
_TASK_ROWS = 48
_MAX_MR = 8

_MASKED = -1e30
"""A score this low has a weight of exactly zero, beside one that is above a tenth of it."""
_ORDINARY = 1e15
"""Keys below this cannot lift a masked score."""

_ZERO = ex.literal(0, ex.FLOAT32)
_greater = combiner("fast_max", ex.FLOAT32).combine


def as_cpu_attention(outer: Matmul, target: Target) -> Attention | None:
    """Attention, if `outer` ends it, its keys are in panels, and its values make whole register tiles."""
    attention = as_attention(outer, _MAX_HEAD_SIZE)
    if attention is None or attention.key.op != "load" or attention.key.tensor.method != "pack":
        return None
    (key,), (column,), keys = attention.k, attention.columns, attention.key
    span = keys.tensor.shape[-1]
    is_in_order = keys.index[-1] == key.index % span and key.index // span in keys.index
    are_rows = attention.b.op == "load" and ix.stride_of(attention.b.address, column) == 1
    return attention if is_in_order and are_rows and _value_vectors(attention, target) > 1 else None


def _value_vectors(attention: Attention, target: Target) -> int:
    """How many vectors of the values a register tile spans; 0 if no number divides them."""
    width = target.hardware.vector_width
    spans = (2, 3) if width == 8 else (4, 3, 2)
    return next((n for n in spans if int(attention.columns[0].extent) % (n * width) == 0), 0)


def write_cpu_attention(writer: CpuWriter, variant: int) -> Grid:
    return _CpuAttention(writer).write()


class _CpuAttention(MatmulKernel):
    writer: CpuWriter

    def __init__(self, writer: CpuWriter) -> None:
        super().__init__(writer)
        assert isinstance(self.matmul, Attention)
        self.attention, self.width = self.matmul, self.target.hardware.vector_width
        self.vector = f"float{self.width}"
        self.span = int(self.attention.key.tensor.shape[-1])
        self.key_vectors, self.value_vectors = (
            self.span // self.width,
            _value_vectors(self.matmul, self.target),
        )
        accumulators = 12 if self.width == 8 else 24
        self.mr = min(_MAX_MR, accumulators // max(self.key_vectors, self.value_vectors))
        self.panels = -(-_BLOCK_KEYS // self.span)
        self.tiles = ix.ceil_div(self.rows, self.mr)
        most = _TASK_ROWS // self.mr
        if isinstance(self.tiles, int):  # then no task need be a short one
            most = int(ix.ceil_div(self.tiles, ix.ceil_div(self.tiles, most)))
        self.tile = Variable(most)
        self.task = Variable(ix.extent(ix.ceil_div(self.tiles, self.tile.extent)))
        self.block = Variable(ix.extent(ix.ceil_div(self.k, self.panels * self.span)))
        self.first_key = self.block.index * self.panels * self.span
        self.own_rows = int(self.tile.extent) * self.mr

    def write(self) -> Grid:
        writer = self.writer
        work = ix.evaluate(self.attention.flops // (self.batches * self.rows)) * self.own_rows // self.width
        with over_tasks(writer, [self.batch, self.task], work) as grid:
            writer.line(
                f"float queries[{self.own_rows}][{self.attention.head.extent}], maxima[{self.own_rows}];"
            )
            writer.line(f"{self.vector} outputs[{self.own_rows}][{self.columns // self.width}];")
            writer.line(
                f"{self.vector} totals[{self.own_rows}], scores[{self.mr}][{self.panels * self.key_vectors}];"
            )
            writer.line(f"float bases[{self.mr}], changes[{self.mr}], factors[{self.mr}];")
            left = writer.size(self.tiles - self.task.index * self.tile.extent)
            tiles = writer.let("const uint", f"min({left}, {self.tile.extent}u)", "i")
            self._start(tiles)
            with writer.loop(self.block, unroll=1):
                self._write_block(tiles)
            self._finish_rows()
        return grid._replace(method=f"attention, {self.mr}x{self.panels * self.span}")

    def _row(self, own: Size) -> Size:
        """One of the task's rows. Those past the end repeat the last."""
        return self.clamped(self.task.index * self.own_rows + own, self.rows)

    def _start(self, tiles: str) -> None:
        writer, head = self.writer, self.attention.head
        with writer.loop(own := Variable(self.own_rows), stop=f"{tiles} * {self.mr}", unroll=1):
            name, place = writer.size(own.index), self.place(row=self._row(own.index))
            writer.line(f"maxima[{name}] = -INFINITY; totals[{name}] = 0;")
            with writer.loop(j := Variable(self.columns // self.width)):
                writer.line(f"outputs[{name}][{writer.size(j.index)}] = 0;")
            width = min(self.width, 8)
            with writer.loop(j := Variable(head.extent // width)), writer.lanes(width) as lane:
                query = writer.vector(ex.substitute(self.attention.a, place | {head: j.index * width + lane}))
                start = f"queries[{name}] + {writer.size(j.index * width)}"
                writer.line(f"UNALIGNED(private, float{width}, {start}) = {query};")

    def _write_block(self, tiles: str) -> None:
        writer = self.writer
        left = writer.size(self.k - self.first_key)
        keys = writer.let("const uint", f"min({left}, {self.panels * self.span}u)", "i")
        whole = writer.let("const uint", f"({keys} + {self.span - 1}) / {self.span}", "i")
        may_skip = self.attention.may_be_masked
        is_ordinary = writer.let("int", "-1", "is_ordinary") if may_skip else ""
        with writer.loop(self.tile, stop=tiles, unroll=1):
            panels = writer.let("uint", whole, "panels")
            if may_skip:
                self._drop_masked_panels(
                    panels, is_ordinary, lambda: self._test_block(is_ordinary, whole, keys)
                )
                writer.line(f"if (!{panels}) continue;")
            self._multiply_keys(panels)
            self._write_scores(panels, keys)
            self._write_weights(panels)
            self._multiply_values(f"min({keys}, {panels} * {self.span})")

    def _own(self, i: Size) -> str:
        """The place, in the task's arrays, of one of the tile's rows."""
        return self.writer.size(self.tile.index * self.mr + i)

    def _score(self, row: Size, vector: Size, lane: Size, dot: Expr, *, is_whole: bool = False) -> Expr:
        """For one of the block's vectors of keys. Those past the end score minus infinity."""
        key = self.first_key + vector * self.width + lane
        score = self.attention.score(ex.Substituter(self.place(row=row) | {self.attention.k[0]: key}), dot)
        if self.attention.zeroes_nan:  # the softmax is NaN either way, but the maximum must stay finite
            score = ex.where(score < math.inf, score, math.nan)
        exists = ex.TRUE if is_whole or ix.is_multiple(self.k, self.span) else ex.within(key, self.k)
        return ex.masked(exists, score, -math.inf)

    def _keys(self, panel: Size, vector: Size, step: Size, lane: Size) -> Expr:
        key = self.first_key + panel * self.span + vector * self.width + lane
        return ex.substitute(
            self.attention.key, self.place() | {self.attention.k[0]: key, self.attention.head: step}
        )

    def _values(self, key: Size, vector: Size, lane: Size) -> Expr:
        place = self.place(column=vector * self.width + lane) | {self.attention.k[0]: self.first_key + key}
        return ex.substitute(self.attention.b, place)

    def _drop_masked_panels(self, panels: str, is_ordinary: str, test_block: Callable[[], None]) -> None:
        """From the block's end, those in which every weight of the tile would be zero.

        Zero times NaN is NaN, so the block must hold ordinary numbers. The first tile to need that tests it.
        """
        writer = self.writer
        with writer.block(f"for (; {panels}; {panels}--)"):
            panel, is_seen = writer.variable(self.panels, f"{panels} - 1"), writer.let("int", "0", "is_seen")
            with writer.loop(i := Variable(self.mr), stop=f"{self.mr} && !{is_seen}", unroll=1):
                row = self._row(self.tile.index * self.mr + i.index)
                first = self._score(row, 0, 0, _ZERO, is_whole=True)
                seen = _greater(self._read(f"maxima[{self._own(i.index)}]"), first)
                highest = ex.where(seen > _MASKED / 10, ex.literal(_MASKED, ex.FLOAT32), -math.inf)
                with writer.lanes(self.width) as lane:
                    for j in range(self.key_vectors):
                        score = self._score(row, panel * self.key_vectors + j, lane, _ZERO)
                        writer.line(f"{is_seen} |= ANY({writer.vector(~(score <= highest))}) != 0;")
            writer.line(f"if ({is_seen}) break;")
            with writer.block(f"if ({is_ordinary} < 0)"):
                test_block()
            writer.line(f"if (!{is_ordinary}) break;")

    def _test_block(self, is_ordinary: str, panels: str, keys: str) -> None:
        writer = self.writer
        are_small = writer.let(f"int{self.width}", "-1")

        def test(elements: Sequence[Expr]) -> None:
            for element in elements:
                writer.line(f"{are_small} &= {writer.vector(ex.apply('fabs', element) < _ORDINARY)};")

        panel, step, key = (
            Variable(self.panels),
            Variable(self.attention.head.extent),
            Variable(self.panels * self.span),
        )
        with writer.lanes(self.width) as lane:
            with writer.loop(panel, stop=panels, unroll=1), writer.loop(step, unroll=1):
                test([self._keys(panel.index, j, step.index, lane) for j in range(self.key_vectors)])
            with writer.loop(key, stop=keys, unroll=1):
                test([self._values(key.index, j, lane) for j in range(int(self.columns) // self.width)])
        writer.line(f"{is_ordinary} = !ANY(~{are_small});")

    def _write_micro_kernel(
        self, sums: Sequence[Sequence[str]], step: Variable, stop: str, left: str, rights: Sequence[Expr]
    ) -> None:
        """`left` is C for an element, with a field for the tile's row and one for the step."""
        writer = self.writer
        for right in rights:
            writer.stream(right, step)
        with writer.loop(step, stop=stop, unroll=1):
            vectors = [writer.vector(right) for right in rights]
            for i, names in enumerate(sums):
                scalar = writer.let("const float", left.format(i, writer.size(step.index)))
                writer.line(" ".join(f"{a} += {scalar} * {b};" for a, b in zip(names, vectors, strict=True)))

    def _multiply_keys(self, panels: str) -> None:
        """S = Q K^T."""
        writer, step, vectors = self.writer, Variable(self.attention.head.extent), range(self.key_vectors)
        with (
            writer.loop(panel := Variable(self.panels), stop=panels, unroll=1),
            writer.lanes(self.width) as lane,
        ):
            sums = [[writer.let(self.vector, "0", "sum") for _ in vectors] for _ in range(self.mr)]
            keys = [self._keys(panel.index, j, step.index, lane) for j in vectors]
            self._write_micro_kernel(sums, step, "", f"(queries + {self._own(0)})[{{}}][{{}}]", keys)
            first = writer.size(panel.index * self.key_vectors)
            for i, j in itertools.product(range(self.mr), vectors):
                writer.line(f"(scores[{i}] + {first})[{j}] = {sums[i][j]};")

    def _write_scores(self, panels: str, keys: str) -> None:
        """Scales and masks the products in place, and finds each row's new maximum."""
        writer, count = self.writer, f"{panels} * {self.key_vectors}"
        whole = writer.let("const uint", f"min({count}, {keys} / {self.width})", "i")
        spans = [("0", whole, True), *[(whole, count, False)] * (not ix.is_multiple(self.k, self.span))]
        with writer.loop(i := Variable(self.mr), unroll=1):
            number, own = writer.size(i.index), self._own(i.index)
            row = self._row(self.tile.index * self.mr + i.index)
            peak, j = writer.let(self.vector, f"maxima[{own}]"), Variable(self.panels * self.key_vectors)
            for start, stop, is_whole in spans:
                with writer.loop(j, start, stop, unroll=1 + is_whole), writer.lanes(self.width) as lane:
                    slot = f"scores[{number}][{writer.size(j.index)}]"
                    score = self._score(row, j.index, lane, self._read(slot), is_whole=is_whole)
                    greater = writer.vector(_greater(writer.named(peak, ex.FLOAT32), score))
                    writer.line(f"{slot} = {writer.vector(score)}; {peak} = {greater};")
            maximum = self._across_lanes(peak, _greater)
            base = writer.value(ex.where(maximum > -math.inf, maximum, 0))
            writer.line(f"bases[{number}] = {base}; changes[{number}] = maxima[{own}] - {base};")
            writer.line(f"maxima[{own}] = {writer.value(maximum)};")

    def _write_weights(self, panels: str) -> None:
        """P = exp(S - maximum), in place. `factors` rescale each row's sums to its new maximum."""
        writer, i, j = self.writer, Variable(self.mr), Variable(self.panels * self.key_vectors)
        with writer.loop(i, unroll=1):
            number, own = writer.size(i.index), self._own(i.index)
            factor = writer.value(exp_of_nonpositive(self._read(f"changes[{number}]")))
            base, total = self._read(f"bases[{number}]"), writer.let(self.vector, "0", "total")
            with writer.loop(j, stop=f"{panels} * {self.key_vectors}", unroll=4), writer.lanes(self.width):
                slot = f"scores[{number}][{writer.size(j.index)}]"
                weight = exp_of_nonpositive(self._read(slot) - base)
                writer.line(f"{total} += {writer.vector(weight)};")
                weight = ex.where(ex.is_nan(weight), 0, weight) if self.attention.zeroes_nan else weight
                writer.line(f"{slot} = {writer.vector(weight)};")
            writer.line(f"factors[{number}] = {factor}; totals[{own}] = totals[{own}] * {factor} + {total};")
        writer.line("FREE_REGISTERS();")

    def _read(self, text: str) -> Expr:
        """An element of a private array, which is a vector if the writer is writing those."""
        writer = self.writer
        return writer.named(writer.let(f"const {self.vector if writer.lane else 'float'}", text), ex.FLOAT32)

    def _across_lanes(self, name: str, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        writer, width = self.writer, self.width
        while width := width // 2:
            with writer.lanes(width):
                name = writer.value(
                    combine(*(writer.named(f"{name}.{half}", ex.FLOAT32) for half in ("lo", "hi")))
                )
        return writer.named(name, ex.FLOAT32)

    def _multiply_values(self, keys: str) -> None:
        """O = factor * O + P V."""
        writer, step, vectors = self.writer, Variable(self.panels * self.span), range(self.value_vectors)
        panel = Variable(self.columns // (self.value_vectors * self.width))
        keys = writer.let("const uint", keys, "i")
        with writer.loop(panel, unroll=1), writer.lanes(self.width) as lane:
            first = writer.size(panel.index * self.value_vectors)
            slots = [
                [f"((outputs + {self._own(0)})[{i}] + {first})[{j}]" for j in vectors] for i in range(self.mr)
            ]
            sums = [
                [writer.let(self.vector, f"{slot} * factors[{i}]", "sum") for slot in row]
                for i, row in enumerate(slots)
            ]
            values = [self._values(step.index, panel.index * self.value_vectors + j, lane) for j in vectors]
            self._write_micro_kernel(sums, step, keys, "((const float*)scores[{}])[{}]", values)
            for i, j in itertools.product(range(self.mr), vectors):
                writer.line(f"{slots[i][j]} = {sums[i][j]};")

    def _finish_rows(self) -> None:
        """Zeros are multiplied in, so that an infinite value gives NaN, as it does without fusion."""
        writer, own, j = self.writer, Variable(self.own_rows), Variable(self.columns // self.width)
        row = self.task.index * self.own_rows + own.index
        with writer.loop(own, unroll=1), writer.when(ex.within(row, self.rows)):
            name = writer.size(own.index)
            total = self._across_lanes(f"totals[{name}]", Expr.__add__)
            scale = writer.value(
                ex.where(total > 0, 1 / total, 0) if self.attention.zeroes_nan else 1 / total
            )
            with writer.loop(j):
                result = writer.let(
                    f"const {self.vector}", f"outputs[{name}][{writer.size(j.index)}] * {scale}"
                )
                self.finish(row, j.index * self.width, self.width, lambda _: result)
