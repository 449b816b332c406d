"""The ways to cut a matmul into work-groups on a GPU, and a cost model that ranks them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import ClassVar, NamedTuple, Self

from clinfer_server.backends.opencl.targets.gpu.costs import GpuCosts
from clinfer_server.backends.opencl.targets.gpu.staging import CHUNK_BYTES, SLICE_CHUNKS, Tile

_MOST_EPILOGUE_BYTES = 48 << 10
"""The cost model takes a larger tile of results to pass through local memory in parts."""
_GROUP_OVERHEAD_BYTES = 2048
"""The local memory that the cost model allows each resident work-group, beyond its own."""


class Problem(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int
    element_bytes: int
    epilogue: int
    """A measure of the work on each result."""


class Limits(NamedTuple):
    """What a tiling has to fit in, and what its work costs."""

    compute_units: int
    group_size: int
    local_memory: int
    costs: GpuCosts


@dataclass(frozen=True)
class Tiling:
    """A group computes `rows` by `columns`; `splits` sets of subgroups each take a part of the depth.

    This class is for the portable inner tile. An inner tile with matrix instructions has a subclass.
    """

    rows: int
    columns: int
    subgroup_rows: int
    subgroup_columns: int
    splits: int
    slices: int
    """Slices that each subgroup multiplies between two barriers."""
    stages: int

    SUBGROUP_SIZE: ClassVar[int] = 32
    """The portable inner tile only counts work-items by it. Matrix instructions need the hardware's size."""
    STAGES: ClassVar[tuple[int, ...]] = (1, 2)
    MOST_ITEMS: ClassVar[int] = 256
    MOST_REGISTERS: ClassVar[int] = 255
    """Of one work-item."""
    LEAST_CHUNKS: ClassVar[int] = 0
    MOST_FETCHES: ClassVar[int] = 8
    """Chunks of a stage for each work-item."""
    START_CYCLES: ClassVar[int] = 0

    @classmethod
    def candidates(cls, element_bytes: int) -> Iterator[Self]:
        blocks = (16, 16), (16, 32), (32, 32), (32, 64)
        for (rows, columns), down, across, splits, slices, stages in itertools.product(
            blocks, (1, 2, 4), (1, 2, 4), (1, 2, 4, 8), (1, 2), cls.STAGES
        ):
            yield cls(rows * down, columns * across, rows, columns, splits, slices, stages)

    @property
    def subgroups(self) -> int:
        return (self.rows // self.subgroup_rows) * (self.columns // self.subgroup_columns) * self.splits

    @property
    def group_size(self) -> int:
        return self.subgroups * self.SUBGROUP_SIZE

    @property
    def chunks(self) -> int:
        return SLICE_CHUNKS * self.splits * self.slices

    @property
    def left(self) -> Tile:
        return Tile(self.rows, self.chunks)

    @property
    def right(self) -> Tile:
        return Tile(self.columns, self.chunks)

    @property
    def stage_size(self) -> int:
        return self.left.size + self.right.size

    @property
    def sums(self) -> int:
        """Of each work-item."""
        return self.subgroup_rows * self.subgroup_columns // self.SUBGROUP_SIZE

    def stage(self, step: str) -> str:
        """The pointer to the stage that holds a K tile."""
        return f"shared + ({step}) % {self.stages} * {self.stage_size}"

    def label(self, element_bytes: int) -> str:
        """The inner tile's name, for profiles."""
        return "portable"

    def __str__(self) -> str:
        return (
            f"{self.rows}x{self.columns} in {self.subgroup_rows}x{self.subgroup_columns},"
            f" split {self.splits}, {self.slices} slices, {self.stages} stages"
        )

    def staged_chunks(self, element_bytes: int) -> int:
        return self.stages * self.stage_size

    def registers(self, element_bytes: int) -> int:
        return 40 + 2 * self.sums

    def fits(self, element_bytes: int, limits: Limits) -> bool:
        most_items = min(self.MOST_ITEMS, limits.group_size)
        return (
            min(64, most_items) <= self.group_size <= most_items
            and self.LEAST_CHUNKS <= self.chunks <= min(32, self.group_size)
            and self.stage_size <= self.MOST_FETCHES * self.group_size
            and self.staged_chunks(element_bytes) * CHUNK_BYTES <= limits.local_memory
            and self.registers(element_bytes)
            <= min(self.MOST_REGISTERS, limits.costs.registers // self.group_size)
        )

    def suits(self, problem: Problem) -> bool:
        """Whether the depth is long enough for its stages."""
        return min(2, steps := self.steps(problem)) <= self.stages <= max(2, steps)

    def steps(self, problem: Problem) -> int:
        return math.ceil(problem.depth * problem.element_bytes / (self.chunks * CHUNK_BYTES))

    def tiles_per_unit(self, problem: Problem, limits: Limits) -> int:
        tiles = math.ceil(problem.rows / self.rows) * math.ceil(problem.columns / self.columns)
        return math.ceil(problem.batches * tiles / limits.compute_units)

    def local_bytes(self, element_bytes: int) -> int:
        results = min(_MOST_EPILOGUE_BYTES, 4 * self.rows * self.columns * self.splits)
        return max(self.staged_chunks(element_bytes) * CHUNK_BYTES, results)

    def cycles(self, problem: Problem, limits: Limits) -> float:
        """The longer of two times: that of a busy compute unit, and that of groups waiting for their steps.

        The constants are a fit to timings of 224 matmuls on one large GPU, where the first choice is on
        average 5% slower than the best.
        """
        costs, element_bytes, results = limits.costs, problem.element_bytes, self.rows * self.columns
        arithmetic = results * self.chunks * CHUNK_BYTES / element_bytes / self._rate(element_bytes, costs)
        is_gathered = problem.depth * element_bytes % CHUNK_BYTES != 0
        fetched = (self.stage_size + 2 * self.left.size * is_gathered) * CHUNK_BYTES
        busy = overlapped(arithmetic, fetched / costs.fetched_bytes)
        ending = results * (0.004 + 0.007 * problem.epilogue + 0.012 * self.splits)

        steps = self.steps(problem)
        step = busy * max(1, 128 / self.group_size) ** 0.6 + self._step_cycles(element_bytes)
        step = overlapped(step, costs.fetch_cycles / (self.stages - 1) if steps > self.stages else 0)
        alone = steps * step + ending + 1.5 * results / self.group_size + 650

        per_unit = self.tiles_per_unit(problem, limits)
        resident = min(
            costs.local_memory // (self.local_bytes(element_bytes) + _GROUP_OVERHEAD_BYTES),
            costs.registers // (self.registers(element_bytes) * self.group_size),
            costs.items // self.group_size,
        )
        return overlapped(
            per_unit * (steps * busy + ending + self.START_CYCLES),
            math.ceil(per_unit / max(1, resident)) * alone,
        )

    def _rate(self, element_bytes: int, costs: GpuCosts) -> float:
        """Multiplications for each cycle of a compute unit."""
        return costs.multiplications / self._reload_factor

    @property
    def _reload_factor(self) -> float:
        """A small block reads its operands from local memory more often."""
        return 1 + 7 / self.subgroup_rows + 7 / self.subgroup_columns

    def _step_cycles(self, element_bytes: int) -> int:
        """What a step takes beyond its arithmetic and its fetches."""
        return 30


@dataclass(frozen=True)
class SearchSpace:
    """The tilings of some kinds that fit a device."""

    kinds: tuple[type[Tiling], ...]
    limits: Limits


@lru_cache(1024)
def ranked(space: SearchSpace, problem: Problem) -> list[Tiling]:
    """The most promising tiling comes first."""
    suitable = (tiling for tiling in _possible(space, problem.element_bytes) if tiling.suits(problem))
    return sorted(suitable, key=lambda tiling: tiling.cycles(problem, space.limits))


@cache
def _possible(space: SearchSpace, element_bytes: int) -> list[Tiling]:
    candidates = (tiling for kind in space.kinds for tiling in kind.candidates(element_bytes))
    return [tiling for tiling in candidates if tiling.fits(element_bytes, space.limits)]


def overlapped(a: float, b: float, power: float = 1.7) -> float:
    """The time of two things that overlap, but not perfectly."""
    return float((a**power + b**power) ** (1 / power))
