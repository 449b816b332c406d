"""A CPU's GEMM, after Goto and BLIS: a micro-kernel of vector accumulators, over packed panels of B.

The micro-kernel computes a register tile of `mr` rows by `vectors` vectors. At each k it loads one row of the
panel, and broadcasts one element from each row of A, which is read in place. Rows are blocked for the cache;
K is not, so that the fused epilogue sees complete sums.
"""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack

from clinfer_server.backends.opencl.compiler.codegen.grid import overlapping
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.matmul import MatmulKernel
from clinfer_server.backends.opencl.compiler.codegen.nest import positions_in, split
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant
from clinfer_server.backends.opencl.targets.cpu.features import EMULATED, dot_instructions
from clinfer_server.backends.opencl.targets.cpu.matmul_lowering import is_contiguous, panel_width
from clinfer_server.backends.opencl.targets.cpu.tasks import over_tasks
from clinfer_server.backends.opencl.targets.cpu.writer import CpuWriter

_CACHED_ELEMENTS = 1 << 16
"""How much of one operand stays in a core's cache while the other passes."""
_MIN_BLOCK_ROWS = 200
"""Rows that share a panel, so that fetching it from memory hides behind their arithmetic."""
_MAX_MR = 12
_UNROLLED_STEPS, _NEON_UNROLLED_STEPS = 32, 4
"""Across more steps, LLVM's scheduler for Arm moves so many loads ahead that it spills."""
_SHORT_EPILOGUE = 24
"""Up to this many operations, an epilogue's constants fit in registers beside the accumulators."""
_SHORT_K = 128
"""Up to this K the epilogue's time shows, so a short one is unrolled."""


def write_cpu_matmul(writer: CpuWriter, variant: int) -> Grid:
    return _CpuMatmul(writer, variant).write()


class _CpuMatmul(MatmulKernel):
    writer: CpuWriter

    def __init__(self, writer: CpuWriter, variant: int) -> None:
        super().__init__(writer)
        self.width = self.target.hardware.vector_width
        self.vectors = panel_width(self.columns, self.target) // self.width
        dot = self.matmul.dot
        self.instruction = dot_instructions(self.target.hardware.features)[dot] if dot else None
        self.mr_choices = self._mr_choices()
        self.mr = self.mr_choices[variant % len(self.mr_choices)]
        self.tiles = ix.extent(ix.ceil_div(self.rows, self.mr))
        self.panel = Variable(ix.extent(ix.ceil_div(self.columns, self.vectors * self.width)))

    def _mr_choices(self) -> list[int]:
        """Rows in a register tile, the best first. AVX2 has 16 vector registers, the others 32."""
        rows, row = ix.evaluate(self.rows), Variable(self.rows)
        loads = ex.loads_in(ex.substitute(self.matmul.a, self.place(row=row.index)))
        # Rows that are not a fixed distance apart each take a register for their address.
        is_strided = isinstance(self.rows, int) and all(
            isinstance(ix.stride_of(load.address, row), int) and load.mask is ex.TRUE for load in loads
        )
        accumulators = (12 if self.width == 8 else 24) - (self.instruction == EMULATED) * 2 * self.vectors
        most = min(_MAX_MR if is_strided else 8, accumulators // self.vectors)

        def cost(mr: int) -> float:
            return -(-rows // mr) * (max(mr * self.vectors, 8) + 1.5)

        return sorted(range(1, most + 1), key=cost)[:3]

    def write(self) -> Grid:
        writer, (block, tile_in_block) = self.writer, self._blocks()
        tile = block.index * tile_in_block.extent + tile_in_block.index
        work = ix.evaluate(self.k) * self.mr * self.vectors
        with (
            over_tasks(writer, [self.batch, block, self.panel, tile_in_block], work) as grid,
            writer.when(ex.within(tile, self.tiles)),
        ):
            tile = writer.variable(self.tiles, writer.size(tile))
            first = overlapping(writer, tile, self.mr, self.rows)
            accumulators = self._write_micro_kernel(
                first, column := self._first_column(), self._start_prefetching(tile_in_block)
            )
            self._write_epilogue(first, column, accumulators)
        return grid._replace(method=self.matmul.method, variants=len(self.mr_choices))

    def _first_column(self) -> Size:
        """Packed panels are padded. In a plain matrix the last one moves back instead."""
        span = self.vectors * self.width
        if is_contiguous(self.matmul.b, self.matmul.columns):
            return overlapping(self.writer, self.panel.index, span, self.columns)
        return self.panel.index * span

    def _blocks(self) -> tuple[Variable, Variable]:
        """Blocks of rows, and the tiles in one. They share each panel, unless all of B fits the cache."""
        rows, columns, k = map(ix.evaluate, (self.rows, self.columns, self.k))
        if columns * k <= _CACHED_ELEMENTS and columns <= rows * 4:
            return Variable(self.tiles), Variable(1)
        blocks = ix.ceil_div(self.tiles, max(_CACHED_ELEMENTS // k, _MIN_BLOCK_ROWS) // self.mr + 1)
        cores = 1 if self.writer.spec.is_tile_fused else self.target.hardware.compute_units
        if 2 * rows * (k + columns) >= k * columns * cores:
            blocks = ix.ceil_div(blocks, cores) * cores  # so that a core keeps its rows from layer to layer
        block = Variable(ix.extent(blocks))
        return block, Variable(ix.extent(ix.ceil_div(self.tiles, block.extent)))

    def _start_prefetching(self, tile_in_block: Variable) -> str | None:
        """A statement for each k, by which the tiles of a block together prefetch the next panel."""
        loads = [load for load in ex.loads_in(self.matmul.b) if isinstance(load.tensor, Constant)]
        if not loads or tile_in_block.extent == 1:
            return None
        weights = max(loads, key=lambda load: int(load.tensor.size))
        writer, span = self.writer, self.vectors * self.width
        place = self.place(column=(self.panel.index + 1) * span) | dict.fromkeys(self.matmul.k, 0)
        panel = writer.pointer(weights.tensor, ix.substitute(weights.address, place))
        stride = ix.ceil_div(span * weights.tensor.dtype.itemsize, tile_in_block.extent)
        share = writer.size(tile_in_block.index * self.k * stride)
        ahead = writer.let("global const char*", f"(global const char*){panel} + {share}", "ahead")
        return f"PREFETCH({ahead} += {writer.size(stride)});"

    def _write_micro_kernel(self, first: Size, first_column: Size, prefetch: str | None) -> list[str]:
        writer, matmul = self.writer, self.matmul
        accumulators = [
            writer.let(c_type(matmul.dtype, self.width), "0", "sum") for _ in range(self.mr * self.vectors)
        ]
        most_steps = _NEON_UNROLLED_STEPS if "neon" in self.target.hardware.features else _UNROLLED_STEPS
        loops, steps = _k_loops(matmul.k, (matmul.a, matmul.b), most_steps)
        rows = [self.clamped(first + i, self.rows) for i in range(self.mr)]
        with ExitStack() as stack, writer.lanes(self.width) as lane:
            columns = [first_column + j * self.width + lane for j in range(self.vectors)]
            lefts = [[ex.substitute(matmul.a, self.place(row=r) | step) for r in rows] for step in steps]
            rights = [
                [ex.substitute(matmul.b, self.place(column=c) | step) for c in columns] for step in steps
            ]
            for loop in loops[:-1]:
                stack.enter_context(writer.loop(loop, unroll=1))
            for load in ex.loads_in(*itertools.chain(*lefts, *rights)):
                writer.stream(load, loops[-1])
            with writer.loop(loops[-1], unroll=2 if len(steps) * len(accumulators) < 16 else 1):
                for left, right in zip(lefts, rights, strict=True):
                    if prefetch:
                        writer.line(prefetch)
                    self._write_rank_one_update(accumulators, left, right)
        return accumulators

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

    def _write_epilogue(self, first: Size, first_column: Size, accumulators: Sequence[str]) -> None:
        """The accumulators pass through an array, so that the fused operators are written once, in a loop."""
        writer, dtype = self.writer, self.matmul.dtype
        writer.line(f"const {c_type(dtype, self.width)} sums[] = {{{', '.join(accumulators)}}};")
        is_short = len(list(ex.walk(*(store.value for store in writer.spec.stores)))) <= _SHORT_EPILOGUE
        if not is_short:
            writer.line("FREE_REGISTERS();")
        i, j = Variable(self.mr), Variable(self.vectors)
        row, column = first + i.index, first_column + j.index * self.width

        def results(offset: Size) -> str:
            position = writer.size((i.index * self.vectors + j.index) * self.width + offset)
            return f"(*(const {c_type(dtype, writer.width)}*)((const {c_type(dtype)}*)sums + {position}))"

        unrolls = is_short and ix.evaluate(self.k) <= _SHORT_K
        with (
            writer.loop(i, unroll=self.mr if unrolls else 1),
            writer.when(ex.within(row, self.rows)),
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
