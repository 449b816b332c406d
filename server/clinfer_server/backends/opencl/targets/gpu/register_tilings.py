"""The tilings of the register-tiled GEMM, and a cost model that ranks them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.compiler.ir.tensor import Axes
from clinfer_server.backends.opencl.targets.gpu.half_sums import RUN_LENGTH
from clinfer_server.backends.opencl.targets.gpu.tile_families import RegisterTiles
from clinfer_server.backends.opencl.targets.gpu.tilings import MatmulProblem, TilingLimits

SIZES = (1, 2, 4, 8)
"""Of a tile along each axis."""
_MAX_DEPTH = 16
"""With broadcasts, whose lanes share the loads of a pass."""
_PANEL = 32
"""Columns of packed weights that lie side by side: a cache line of halves."""
_LOAD_COST, _LOOP_COST, _SPLIT_COST = 6, 8, 100
"""A load, a pass of a loop, and the barrier of a split K, each counted in multiply-adds."""
_MAX_SPLIT_BYTES = 16 << 10
"""More local memory would leave a compute unit too few work-groups."""
_HALF_COST = 1 / 2 + 2 / RUN_LENGTH
"""Of a multiply-add in half, with its share of adding a run to the float32 sum."""


def panel_width(columns: Axes) -> int:
    """The width to pack weights in, so that neighbouring work-items read neighbouring vectors."""
    count = ix.count(columns)
    return min(_PANEL, power_of_two(count)) if isinstance(count, int) else _PANEL


def largest_divisor(size: Size) -> int:
    """Among the sizes that a tile can have."""
    return max(part for part in (*SIZES, _MAX_DEPTH) if ix.is_multiple(size, part))


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class OperandLayout(NamedTuple):
    """How an operand lies in memory. A line is a row of the left one, or a column of the right."""

    loads: int
    """How many an element takes."""
    is_masked: bool
    """Whether it has padding, for which each line keeps its coordinates."""
    adjacent_steps: int
    """The most steps that can be loaded as one vector."""
    adjacent_lines: int
    """The most lines that can be loaded as one vector."""
    even_lines: int
    """The most lines that divide it into whole tiles."""

    def is_read_by_step(self, lines: int) -> bool:
        """Whether a tile of so many lines takes one vector for each step, and not one for each line."""
        return 1 < lines <= self.adjacent_lines

    def _steps_per_load(self, depth: int, most: int) -> int:
        return most if depth <= self.adjacent_steps else 1

    def instructions(self, lines: int, depth: int, chunk: int) -> int:
        """The loads for a tile, if one takes up to `chunk` elements."""
        if self.is_read_by_step(lines):
            return self.loads * depth * math.ceil(lines / chunk)
        return self.loads * lines * math.ceil(depth / self._steps_per_load(depth, chunk))

    def registers(self, lines: int, depth: int, per_register: int) -> int:
        """For a tile's elements, and for the cursors and coordinates of its lines."""
        if self.is_read_by_step(lines):
            steps_in_flight = min(depth, 2 if depth < 8 else 3)
            return self.loads * (math.ceil(lines * steps_in_flight / per_register) + 2)
        is_ragged = lines > self.even_lines
        elements = lines * math.ceil(depth / self._steps_per_load(depth, per_register))
        cursors = 2 * (lines if self.is_masked or is_ragged else 1)
        return self.loads * (elements + cursors) + lines * (is_ragged + 2 * self.is_masked)


class RegisterProblem(NamedTuple):
    matmul: MatmulProblem
    inner_k: int
    """The length of the axis of K that the innermost loop walks."""
    even_steps: int
    """The most steps that divide that axis into whole passes."""
    left: OperandLayout
    right: OperandLayout
    tensors: int
    """How many the kernel reads and writes. It keeps a pointer to each."""
    sums_rows: bool
    """Whether each row has one more sum, for the weights' zero point."""


@dataclass(frozen=True)
class RegisterTiling:
    """A work-item's tile of the result, and the shape of its main loop."""

    rows: int
    columns: int
    depth: int
    """The steps along K in one pass of the main loop."""
    splits: int
    """Split-K: so many work-items share a tile, and add up their sums through local memory."""
    group_size: int
    subgroup_size: int
    """If more than one, so many work-items have the same rows, and share them by broadcasts."""
    is_half: bool
    """Whether it multiplies in half precision."""
    has_cursors: bool

    def __str__(self) -> str:
        broadcast = f", broadcast to {self.subgroup_size}" * (self.subgroup_size > 1)
        half = ", half arithmetic" * self.is_half
        return f"{self.rows}x{self.columns}x{self.depth}, split {self.splits}{broadcast}{half}"

    @property
    def _left_tile(self) -> tuple[int, int]:
        """The rows and steps of the left operand that a work-item loads in one pass."""
        lanes = self.subgroup_size
        return (self.rows, self.depth) if lanes == 1 else (1, self.rows * self.depth // lanes)

    @property
    def local_bytes(self) -> int:
        return 4 * self.rows * self.columns * self.group_size * (self.splits > 1)

    def registers(self, problem: RegisterProblem) -> int:
        """An estimate, for one work-item."""
        results, per_register = self.rows * (self.columns + problem.sums_rows), 1 + self.is_half
        left = problem.left.registers(*self._left_tile, per_register)
        right = problem.right.registers(self.columns, self.depth, per_register)
        if self.subgroup_size > 1:  # Intel's compiler loads a whole pass first
            right = max(right, self.columns * min(self.depth, 4) // per_register + 2)
        half_sums = (results // 2 + 4) * self.is_half
        later_loops = 8 * (self.depth > problem.even_steps) + 6 * (self.splits > 1)
        return 2 + results + half_sums + left + right + later_loops + 2 * problem.tensors

    def cost(self, problem: RegisterProblem, family: RegisterTiles, compute_units: int) -> float:
        """The instructions of a work-item, times the work-items; too few of those are no quicker."""
        matmul, results = problem.matmul, self.rows * (self.columns + problem.sums_rows)
        chunk = family.load_bytes // matmul.element_bytes

        def pass_cost(left_tile: tuple[int, int], depth: int, multiplication: float) -> float:
            loads = problem.left.instructions(*left_tile, chunk)
            loads += problem.right.instructions(self.columns, depth, chunk)
            return depth * results * multiplication + _LOAD_COST * loads + _LOOP_COST

        passes, rest = divmod(problem.inner_k, self.depth)
        whole = pass_cost(self._left_tile, self.depth, _HALF_COST if self.is_half else 1)
        inner_loop = math.ceil(passes / self.splits) * whole + rest * pass_cost((self._left_tile[0], 1), 1, 1)
        work = matmul.k // problem.inner_k * inner_loop + results * matmul.epilogue
        if self.splits > 1:
            work += _SPLIT_COST + _LOAD_COST * self.splits * self.rows
        across = math.ceil(matmul.columns / self.columns / self.subgroup_size) * self.subgroup_size
        items = matmul.batches * math.ceil(matmul.rows / self.rows) * across * self.splits
        return work * math.hypot(items, compute_units * family.items_per_unit)


@lru_cache(1024)
def ranked_register_tilings(
    family: RegisterTiles, limits: TilingLimits, problem: RegisterProblem
) -> list[RegisterTiling]:
    """The most promising comes first. If none keeps to the budgets, there is only the smallest."""
    matmul, group_size = problem.matmul, min(family.group_size, limits.group_size)
    tilings = list(_candidates(family, group_size, allows_half=matmul.element_bytes == 2))

    def suits(tiling: RegisterTiling) -> bool:
        return (
            (tiling.rows < 2 * matmul.rows or matmul.is_open)
            and tiling.columns < 2 * matmul.columns
            and tiling.depth * tiling.splits <= problem.inner_k
            # Intel's compiler spills the operands of a deep pass that is the loop's only one.
            and (tiling.depth < _MAX_DEPTH or problem.inner_k >= 2 * tiling.depth)
            and group_size % (tiling.splits * tiling.subgroup_size) == 0
            and tiling.local_bytes <= min(limits.local_memory, _MAX_SPLIT_BYTES)
            and tiling.registers(problem) <= family.registers
        )

    suitable = list(filter(suits, tilings)) or tilings[:1]
    return sorted(suitable, key=lambda tiling: tiling.cost(problem, family, limits.compute_units))


def _candidates(family: RegisterTiles, group_size: int, *, allows_half: bool) -> Iterator[RegisterTiling]:
    """The smallest comes first."""

    def tiling(rows: int, columns: int, depth: int, splits: int = 1, lanes: int = 1) -> RegisterTiling:
        is_half = allows_half and min(columns, depth) > 1
        return RegisterTiling(rows, columns, depth, splits, group_size, lanes, is_half, family.has_cursors)

    yield from itertools.starmap(tiling, itertools.product(SIZES, SIZES, SIZES, (1, 4, 16)))
    if (lanes := family.subgroup_size) > 1:
        for rows, columns, width in itertools.product((4, 8, 16), SIZES, SIZES):
            if 1 < (depth := width * lanes // rows) <= _MAX_DEPTH:
                yield tiling(rows, columns, depth, lanes=lanes)
