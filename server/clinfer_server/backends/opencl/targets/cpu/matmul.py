"""The matrix product on a CPU: a tile of vector accumulators in registers, over panels of columns."""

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
from clinfer_server.backends.opencl.targets.cpu.grid import over_tasks
from clinfer_server.backends.opencl.targets.cpu.matmul_lowering import panel_width, runs_straight
from clinfer_server.backends.opencl.targets.cpu.writer import CpuWriter

_CACHED_ELEMENTS = 1 << 16
"""How much of one operand stays in a core's cache while the other passes."""
_LEAST_BLOCK = 200
"""Rows that share a panel, so that fetching it from memory hides behind their arithmetic."""
_MOST_ROWS = 12
_UNROLLED_STEPS = 32
_SHORT_EPILOGUE = 24
"""With no more operations, an epilogue's constants fit in registers beside the sums."""
_SHALLOW = 128
"""Up to this depth the epilogue's time shows, so a short one is unrolled."""


def write_cpu_matmul(writer: CpuWriter, variant: int) -> Grid:
    return _CpuMatmul(writer, variant).write()


class _CpuMatmul(MatmulKernel):
    writer: CpuWriter

    def __init__(self, writer: CpuWriter, variant: int) -> None:
        super().__init__(writer)
        self.width = self.target.hardware.vector_width
        self.vectors = panel_width(self.columns, self.target) // self.width
        self.by_pairs = self.matmul.words == "int8" and "vnni" not in self.target.hardware.features
        self.heights = self._heights()
        self.height = self.heights[variant % len(self.heights)]
        self.tiles = ix.extent(ix.ceil_div(self.rows, self.height))
        self.panel = Variable(ix.extent(ix.ceil_div(self.columns, self.vectors * self.width)))

    def _heights(self) -> list[int]:
        """Rows in a register tile, the best first. AVX2 has 16 vector registers, the others 32."""
        rows, row = ix.evaluate(self.rows), Variable(self.rows)
        loads = ex.loads_in(ex.substitute(self.matmul.a, self.place(row=row.index)))
        # Rows that are not a fixed distance apart each take a register for their address.
        is_even = isinstance(self.rows, int) and all(
            isinstance(ix.stride_of(load.address, row), int) and load.mask is ex.TRUE for load in loads
        )
        sums = (12 if self.width == 8 else 24) - self.by_pairs * 2 * self.vectors
        most = min(_MOST_ROWS if is_even else 8, sums // self.vectors)

        def cost(height: int) -> float:
            return -(-rows // height) * (max(height * self.vectors, 8) + 1.5)

        return sorted(range(1, most + 1), key=cost)[:3]

    def write(self) -> Grid:
        writer, (block, member) = self.writer, self._blocks()
        tile = block.index * member.extent + member.index
        work = ix.evaluate(self.depth) * self.height * self.vectors
        with (
            over_tasks(writer, [self.batch, block, self.panel, member], work) as grid,
            writer.when(ex.within(tile, self.tiles)),
        ):
            tile = writer.variable(self.tiles, writer.size(tile))
            first = overlapping(writer, tile, self.height, self.rows)
            sums = self._write_sums(first, column := self._first_column(), self._start_prefetching(member))
            self._write_epilogue(first, column, sums)
        return grid._replace(method=self.matmul.method, variants=len(self.heights))

    def _first_column(self) -> Size:
        """Packed panels are padded. In a plain matrix the last one moves back instead."""
        span = self.vectors * self.width
        if runs_straight(self.matmul.b, self.matmul.columns):
            return overlapping(self.writer, self.panel.index, span, self.columns)
        return self.panel.index * span

    def _blocks(self) -> tuple[Variable, Variable]:
        """Each panel passes a block of tiles. If all the panels fit in the cache, a block is one tile."""
        rows, columns, depth = map(ix.evaluate, (self.rows, self.columns, self.depth))
        if columns * depth <= _CACHED_ELEMENTS and columns <= rows * 4:
            return Variable(self.tiles), Variable(1)
        blocks = ix.ceil_div(self.tiles, max(_CACHED_ELEMENTS // depth, _LEAST_BLOCK) // self.height + 1)
        cores = 1 if self.writer.spec.is_stage else self.target.hardware.compute_units
        if 2 * rows * (depth + columns) >= depth * columns * cores:
            blocks = ix.ceil_div(blocks, cores) * cores  # so that a core keeps its rows from layer to layer
        block = Variable(ix.extent(blocks))
        return block, Variable(ix.extent(ix.ceil_div(self.tiles, block.extent)))

    def _start_prefetching(self, member: Variable) -> str | None:
        """The statement, for each step, by which the tiles of a block fetch the next panel of weights."""
        loads = [load for load in ex.loads_in(self.matmul.b) if isinstance(load.tensor, Constant)]
        if not loads or member.extent == 1:
            return None
        weights = max(loads, key=lambda load: int(load.tensor.size))
        writer, span = self.writer, self.vectors * self.width
        place = self.place(column=(self.panel.index + 1) * span) | dict.fromkeys(self.matmul.depth, 0)
        panel = writer.pointer(weights.tensor, ix.substitute(weights.address, place))
        stride = ix.ceil_div(span * weights.tensor.dtype.itemsize, member.extent)
        share = writer.size(member.index * self.depth * stride)
        ahead = writer.let("global const char*", f"(global const char*){panel} + {share}", "ahead")
        return f"PREFETCH({ahead} += {writer.size(stride)});"

    def _write_sums(self, first: Size, first_column: Size, prefetch: str | None) -> list[str]:
        writer, product = self.writer, self.matmul
        sums = [
            writer.let(c_type(product.dtype, self.width), "0", "sum")
            for _ in range(self.height * self.vectors)
        ]
        loops, steps = _depth_loops(product.depth, (product.a, product.b))
        rows = [self.clamped(first + i, self.rows) for i in range(self.height)]
        with ExitStack() as stack, writer.lanes(self.width) as lane:
            columns = [first_column + j * self.width + lane for j in range(self.vectors)]
            lefts = [[ex.substitute(product.a, self.place(row=r) | step) for r in rows] for step in steps]
            rights = [
                [ex.substitute(product.b, self.place(column=c) | step) for c in columns] for step in steps
            ]
            for loop in loops[:-1]:
                stack.enter_context(writer.loop(loop, unroll=1))
            for load in ex.loads_in(*itertools.chain(*lefts, *rights)):
                writer.stream(load, loops[-1])
            with writer.loop(loops[-1], unroll=2 if len(steps) * len(sums) < 16 else 1):
                for left, right in zip(lefts, rights, strict=True):
                    if prefetch:
                        writer.line(prefetch)
                    self._write_step(sums, left, right)
        return sums

    def _write_step(self, sums: Sequence[str], lefts: Sequence[Expr], rights: Sequence[Expr]) -> None:
        writer, words = self.writer, self.matmul.words
        instruction = "PAIRS" if self.by_pairs else words.upper()
        vectors = [writer.vector(right) for right in rights]
        for i, left in enumerate(lefts):
            scalar = writer.word(left) if words else writer.value(left)
            for total, vector in zip(sums[i * self.vectors :], vectors, strict=False):
                dot = f"DOT_{instruction}_{self.width}({total}, {scalar}, {vector});"
                writer.line(dot if words else f"{total} += {scalar} * {vector};")

    def _write_epilogue(self, first: Size, first_column: Size, sums: Sequence[str]) -> None:
        """The sums pass through an array, so that the fused operators are written once, in a loop."""
        writer, dtype = self.writer, self.matmul.dtype
        writer.line(f"const {c_type(dtype, self.width)} sums[] = {{{', '.join(sums)}}};")
        is_short = len(list(ex.walk(*(store.value for store in writer.spec.stores)))) <= _SHORT_EPILOGUE
        if not is_short:
            writer.line("FREE_REGISTERS();")
        i, j = Variable(self.height), Variable(self.vectors)
        row, column = first + i.index, first_column + j.index * self.width

        def results(offset: Size) -> str:
            position = writer.size((i.index * self.vectors + j.index) * self.width + offset)
            return f"(*(const {c_type(dtype, writer.width)}*)((const {c_type(dtype)}*)sums + {position}))"

        unrolls = is_short and ix.evaluate(self.depth) <= _SHALLOW
        with (
            writer.loop(i, unroll=self.height if unrolls else 1),
            writer.when(ex.within(row, self.rows)),
            writer.loop(j, unroll=self.vectors),
            writer.when(ex.within(column, self.columns)),
        ):
            self.finish(row, column, self.width, results)


def _depth_loops(
    depth: Sequence[Variable], operands: Sequence[Expr]
) -> tuple[list[Variable], list[dict[Variable, Size]]]:
    """The loops over the depth, and the steps that make up one pass of the innermost."""
    loops, renaming = _longest_run(depth, operands)
    unrolled: list[Variable] = []
    is_masked = any(load.mask is not ex.TRUE for load in ex.loads_in(*operands))
    while len(loops) > 1 and not is_masked and _is_at_most(ix.count([loops[-1], *unrolled]), _UNROLLED_STEPS):
        unrolled.insert(0, loops.pop())
    steps = [ix.spread_over(step, unrolled) for step in range(int(ix.count(unrolled)))]
    return loops, [step | {old: ix.substitute(new, step) for old, new in renaming.items()} for step in steps]


def _is_at_most(size: Size, limit: int) -> bool:
    return isinstance(size, int) and size <= limit


def _longest_run(
    depth: Sequence[Variable], operands: Sequence[Expr]
) -> tuple[list[Variable], dict[Variable, Size]]:
    """The loops over the depth, with the innermost as long as the operands run straight."""
    if not depth:
        return [Variable(1)], {}
    positions = positions_in(ex.walk(*operands))
    *outer, inner = depth
    if parts := split(inner, positions):
        return [*outer, *parts], {inner: ix.position(parts)}
    run = [inner]
    while outer and all(ix.continues(each, outer[-1], run[0]) for each in positions):
        run.insert(0, outer.pop())
    merged = Variable(ix.count(run))
    return [*outer, merged], ix.spread_over(merged.index, run)
