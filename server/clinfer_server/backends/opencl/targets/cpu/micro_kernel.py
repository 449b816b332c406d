"""The micro-kernels of a CPU's matmuls, and their epilogue.

A register tile is `mr` rows by `vectors` vectors of accumulators. At each k it loads one row of a panel of B,
and broadcasts one element from each row of A, which is read in place. The accumulators then pass through the
array `sums`, so that the fused operators are written once, in a loop.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from clinfer_server.backends.opencl.compiler.codegen.matmul import MatmulKernel
from clinfer_server.backends.opencl.compiler.codegen.nest import positions_in, split
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.targets.cpu.features import EMULATED, dot_instructions
from clinfer_server.backends.opencl.targets.cpu.writer import CpuWriter

_MAX_MR = 12
_UNROLLED_STEPS, _NEON_UNROLLED_STEPS = 32, 4
"""Across more steps, LLVM's scheduler for Arm moves so many loads ahead that it spills."""
_SHORT_EPILOGUE = 24
"""Up to this many operations, an epilogue's constants fit in registers beside the accumulators."""
_SHORT_K = 128
"""Up to this K the epilogue's time shows, so a short one is unrolled."""
_CHAINS = 8
"""So many independent sums hide the latency of a multiply-add."""
_MANY_ROWS = 1200


class MicroKernel(MatmulKernel):
    writer: CpuWriter

    def __init__(self, writer: CpuWriter, panel_width: int) -> None:
        super().__init__(writer)
        self.width = self.target.hardware.vector_width
        self.vectors = panel_width // self.width
        self.panel = Variable(ix.extent(ix.ceil_div(self.columns, panel_width)))
        self._most_accumulators = 12 if self.width == 8 else 24
        """AVX2 has 16 vector registers, the others 32."""
        dot = self.matmul.dot
        self.instruction = dot_instructions(self.target.hardware.features)[dot] if dot else None

    @property
    def has_single_rows(self) -> bool:
        """Whether a request may have one row for many weights, as a decoder's step has."""
        may_be_one = self.rows == 1 or not isinstance(self.rows, int)
        return self.target.options.matrix_vector and may_be_one and self.matmul.has_large_weights

    def most_rows(self, *, is_strided: bool) -> int:
        """In a register tile."""
        accumulators = self._most_accumulators - (self.instruction == EMULATED) * 2 * self.vectors
        return min(_MAX_MR if is_strided else 8, accumulators // self.vectors)

    def mr_choices(self) -> list[int]:
        """Rows in a register tile, the best first. Where single rows have a kernel, tiles are for many."""
        rows, row = ix.evaluate(self.rows), Variable(self.rows)
        rows = _MANY_ROWS if self.has_single_rows and self.rows != 1 else rows
        loads = ex.loads_in(ex.substitute(self.matmul.a, self.place(row=row.index)))
        # Rows that are not a fixed distance apart each take a register for their address.
        is_strided = isinstance(self.rows, int) and all(
            isinstance(ix.stride_of(load.address, row), int) and load.mask is ex.TRUE for load in loads
        )

        def cost(mr: int) -> float:
            return -(-rows // mr) * (max(mr * self.vectors, 8) + 1.5)

        return sorted(range(1, self.most_rows(is_strided=is_strided) + 1), key=cost)[:3]

    def rows_from(self, first: Size, most: int) -> str:
        """How many rows there are from that one on, but at most so many."""
        writer = self.writer
        return writer.let("const uint", f"min({writer.size(self.rows - first)}, {most}u)", "rows")

    def write_by_count(
        self, count: str, few: int, for_few: Callable[[], None], for_many: Callable[[], None]
    ) -> None:
        """With open rows the kernel has both forms, so that it is quick for any request."""
        if isinstance(self.rows, int) or not few:
            return for_few() if few and self.rows <= few else for_many()
        with self.writer.block(f"if ({count} <= {few})"):
            for_few()
        with self.writer.block("else"):
            return for_many()

    def accumulators(self, mr: int) -> list[str]:
        vector = c_type(self.matmul.dtype, self.width)
        return [self.writer.let(vector, "0", "sum") for _ in range(mr * self.vectors)]

    def write_tile(
        self,
        a: Expr,
        b: Expr,
        k: Sequence[Variable],
        first: Size,
        mr: int,
        first_column: Size,
        prefetch: str | None = None,
    ) -> list[str]:
        """A register tile's sums of `a * b` over `k`. `prefetch` is a statement for each step."""
        writer, accumulators = self.writer, self.accumulators(mr)
        most_steps = _NEON_UNROLLED_STEPS if "neon" in self.target.hardware.features else _UNROLLED_STEPS
        loops, steps = _k_loops(k, (a, b), most_steps)
        rows = [self.clamped(first + i, self.rows) for i in range(mr)]
        with ExitStack() as stack, writer.lanes(self.width) as lane:
            lefts, rights = self._operands(a, b, rows, first_column + lane, steps)
            # In an unrolled loop LLVM moves loads ahead, and a full tile has no registers left for them.
            is_short = len(steps) * len(accumulators) < min(16, self._most_accumulators)
            self._enter(stack, loops, [*lefts, *rights], 2 if is_short else 1)
            for left, right in zip(lefts, rights, strict=True):
                if prefetch:
                    writer.line(prefetch)
                self._write_rank_one_update(accumulators, left, right)
        return accumulators

    def write_each_row(self, first: Size, first_column: Size, count: str, *, parts: int, depth: int) -> None:
        """Fill `sums` by matrix-vector products. Each pass takes `depth` steps in each of so many parts of K.

        A row has few accumulators, so the steps take turns at several sets of them.
        """
        writer, (a, b), (k,) = self.writer, self.matmul.factors, self.matmul.k
        depth = math.gcd(length := int(k.extent), depth)
        parts = math.gcd(length // depth, parts)
        loop = Variable(length // parts // depth)
        starts = range(0, length, length // parts)
        steps = [{k: start + loop.index * depth + i} for i in range(depth) for start in starts]
        with writer.loop(row := Variable(_MAX_MR), stop=count, unroll=1):
            chains = [self.accumulators(1) for _ in range(min(len(steps), _CHAINS // self.vectors))]
            rows = [self.clamped(first + row.index, self.rows)]
            with ExitStack() as stack, writer.lanes(self.width) as lane:
                lefts, rights = self._operands(a, b, rows, first_column + lane, steps)
                self._enter(stack, [loop], [*lefts, *rights], 1)
                for chain, left, right in zip(itertools.cycle(chains), lefts, rights):
                    self._write_rank_one_update(chain, left, right)
            self.keep_sums(row.index, [" + ".join(totals) for totals in zip(*chains, strict=True)])

    def _operands(
        self, a: Expr, b: Expr, rows: Sequence[Size], column: Size, steps: Sequence[dict[Variable, Size]]
    ) -> tuple[list[list[Expr]], list[list[Expr]]]:
        """For each step: an element of each row, and each vector of columns."""
        columns = [column + j * self.width for j in range(self.vectors)]
        lefts = [[ex.substitute(a, self.place(row=r) | step) for r in rows] for step in steps]
        return lefts, [[ex.substitute(b, self.place(column=c) | step) for c in columns] for step in steps]

    def _enter(
        self, stack: ExitStack, loops: Sequence[Variable], operands: Sequence[Sequence[Expr]], unroll: int
    ) -> None:
        """Open the loops, with the operands' pointers hoisted out of the innermost."""
        for loop in loops[:-1]:
            stack.enter_context(self.writer.loop(loop, unroll=1))
        for load in ex.loads_in(*itertools.chain(*operands)):
            self.writer.stream(load, loops[-1])
        stack.enter_context(self.writer.loop(loops[-1], unroll=unroll))

    def _write_rank_one_update(
        self, accumulators: Sequence[str], lefts: Sequence[Expr], rights: Sequence[Expr]
    ) -> None:
        writer, instruction = self.writer, self.instruction
        vectors = [writer.vector(right) for right in rights]
        for i, left in enumerate(lefts):
            scalar = writer.load_int32(left) if instruction else writer.value(left)
            for total, vector in zip(accumulators[i * self.vectors :], vectors, strict=False):
                dot = f"DOT_{instruction}_{self.width}({total}, {scalar}, {vector});"
                writer.line(dot if instruction else f"{total} += {scalar} * {vector};")

    def declare_sums(self, rows: int) -> None:
        self.writer.line(f"{c_type(self.matmul.dtype, self.width)} sums[{rows * self.vectors}];")

    def keep_sums(self, first: Size, accumulators: Sequence[str], is_added: str = "") -> None:
        """Put a tile in `sums` from that row on; or add it, where the condition `is_added` holds."""
        for i, total in enumerate(accumulators):
            element = f"sums[{self.writer.size(first * self.vectors + i)}]"
            value = f"{is_added} ? {element} + {total} : {total}" if is_added else total
            self.writer.line(f"{element} = {value};")

    def write_epilogue(self, first: Size, first_column: Size, rows: int, stop: str = "") -> None:
        """Run the fused operators on so many rows of `sums`, or on those before `stop`."""
        writer, dtype = self.writer, self.matmul.dtype
        is_short = len(list(ex.walk(*(store.value for store in writer.spec.stores)))) <= _SHORT_EPILOGUE
        if not is_short:
            writer.line("FREE_REGISTERS();")
        i, j = Variable(rows), Variable(self.vectors)
        row, column = first + i.index, first_column + j.index * self.width

        def results(offset: Size) -> str:
            position = writer.size((i.index * self.vectors + j.index) * self.width + offset)
            return f"(*(const {c_type(dtype, writer.width)}*)((const {c_type(dtype)}*)sums + {position}))"

        unrolls = is_short and ix.evaluate(self.k) <= _SHORT_K and not stop
        with (
            writer.loop(i, stop=stop, unroll=rows if unrolls else 1),
            writer.when(ex.TRUE if stop else ex.within(row, self.rows)),
            writer.loop(j, unroll=self.vectors),
            writer.when(ex.within(column, self.columns)),
        ):
            self.finish(row, column, self.width, results)


def _k_loops(
    k: Sequence[Variable], operands: Sequence[Expr], most_steps: int
) -> tuple[list[Variable], list[dict[Variable, Size]]]:
    """The loops over K, and the unrolled positions that make up one iteration of the innermost."""
    loops, renaming = _coalesced(k, operands)
    unrolled: list[Variable] = []
    is_masked = any(load.mask is not ex.TRUE for load in ex.loads_in(*operands))
    while len(loops) > 1 and not is_masked and _is_at_most(ix.count([loops[-1], *unrolled]), most_steps):
        unrolled.insert(0, loops.pop())
    steps = [ix.unflatten_loops(step, unrolled) for step in range(int(ix.count(unrolled)))]
    return loops, [step | {old: ix.substitute(new, step) for old, new in renaming.items()} for step in steps]


def _is_at_most(size: Size, limit: int) -> bool:
    return isinstance(size, int) and size <= limit


def _coalesced(
    k: Sequence[Variable], operands: Sequence[Expr]
) -> tuple[list[Variable], dict[Variable, Size]]:
    """The loops over K, split or merged so that the innermost is as long as the operands are strided."""
    if not k:
        return [Variable(1)], {}
    positions = positions_in(ex.walk(*operands))
    *outer, inner = k
    if parts := split(inner, positions):
        return [*outer, *parts], {inner: ix.position(parts)}
    run = [inner]
    while outer and all(ix.continues(each, outer[-1], run[0]) for each in positions):
        run.insert(0, outer.pop())
    merged = Variable(ix.count(run))
    return [*outer, merged], ix.unflatten_loops(merged.index, run)
