"""The ways to tile a GEMM on a GPU, and an analytical cost model that ranks them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import ClassVar, NamedTuple, Self

from clinfer_server.backends.opencl.targets.gpu.costs import GpuCosts
from clinfer_server.backends.opencl.targets.gpu.staging import CHUNK_BYTES, K_BLOCK_CHUNKS, LocalTile

_MAX_EPILOGUE_BYTES = 48 << 10
"""The cost model takes a larger tile of results to pass through local memory in parts."""
_GROUP_OVERHEAD_BYTES = 2048
"""The local memory that the cost model allows each resident work-group, beyond its own."""
_NEARBY_ROWS = (0.7, 1, 1.4)
"""Open rows are tiled for these multiples of the example's. The best tiling for one size often just fills
the device, and takes twice as long for a few more rows."""


class MatmulProblem(NamedTuple):
    batches: int
    rows: int
    columns: int
    k: int
    element_bytes: int
    epilogue: int
    """Operations per result."""
    is_open: bool
    """Whether the rows are only an example's."""


class TilingLimits(NamedTuple):
    """What a tiling has to fit in, and what its work costs."""

    compute_units: int
    group_size: int
    local_memory: int
    costs: GpuCosts
    registers: int = 255
    """Of one work-item."""


@dataclass(frozen=True)
class Tiling:
    """A work-group's tile of the result, its subgroups' tiles, and the shape of its main loop.

    This class is for the portable inner tile. An inner tile with matrix instructions has a subclass.
    """

    rows: int
    columns: int
    subgroup_rows: int
    subgroup_columns: int
    splits: int
    """Split-K within the work-group (CUTLASS's sliced-K): so many sets of subgroups divide each K tile."""
    k_blocks: int
    """What each subgroup multiplies between two barriers."""
    stages: int
    """How many K tiles local memory holds."""

    SUBGROUP_SIZE: ClassVar[int] = 32
    """The portable inner tile only counts work-items by it. Matrix instructions need the hardware's size."""
    STAGES: ClassVar[tuple[int, ...]] = (1, 2)
    MAX_GROUP_SIZE: ClassVar[int] = 256
    MIN_CHUNKS: ClassVar[int] = 0
    """In each line of a K tile."""
    MAX_FETCHES: ClassVar[int] = 8
    """Chunks of a stage that one work-item copies."""
    START_CYCLES: ClassVar[int] = 0
    """What each work-group costs before its main loop."""

    @classmethod
    def candidates(cls, element_bytes: int) -> Iterator[Self]:
        blocks = (16, 16), (16, 32), (32, 32), (32, 64)
        for (rows, columns), down, across, splits, k_blocks, stages in itertools.product(
            blocks, (1, 2, 4), (1, 2, 4), (1, 2, 4, 8), (1, 2), cls.STAGES
        ):
            yield cls(rows * down, columns * across, rows, columns, splits, k_blocks, stages)

    @property
    def subgroups(self) -> int:
        return (self.rows // self.subgroup_rows) * (self.columns // self.subgroup_columns) * self.splits

    @property
    def group_size(self) -> int:
        return self.subgroups * self.SUBGROUP_SIZE

    @property
    def chunks(self) -> int:
        """In each line of a K tile."""
        return K_BLOCK_CHUNKS * self.splits * self.k_blocks

    @property
    def left(self) -> LocalTile:
        return LocalTile(self.rows, self.chunks)

    @property
    def right(self) -> LocalTile:
        return LocalTile(self.columns, self.chunks)

    @property
    def stage_size(self) -> int:
        """In chunks."""
        return self.left.size + self.right.size

    @property
    def accumulators(self) -> int:
        """Of each work-item."""
        return self.subgroup_rows * self.subgroup_columns // self.SUBGROUP_SIZE

    def stage(self, iteration: str) -> str:
        """The pointer to the stage that holds a K tile."""
        return f"shared + ({iteration}) % {self.stages} * {self.stage_size}"

    def label(self, element_bytes: int) -> str:
        """The inner tile's name, for profiles."""
        return "portable"

    def __str__(self) -> str:
        return (
            f"{self.rows}x{self.columns} in {self.subgroup_rows}x{self.subgroup_columns},"
            f" split {self.splits}, {self.k_blocks} slices, {self.stages} stages"
        )

    def staged_chunks(self, element_bytes: int) -> int:
        return self.stages * self.stage_size

    def registers(self, element_bytes: int) -> int:
        """An estimate, for one work-item."""
        return 40 + 2 * self.accumulators

    def fits(self, element_bytes: int, limits: TilingLimits) -> bool:
        largest = min(self.MAX_GROUP_SIZE, limits.group_size)
        return (
            min(64, largest) <= self.group_size <= largest
            and self.MIN_CHUNKS <= self.chunks <= min(32, self.group_size)
            and self.stage_size <= self.MAX_FETCHES * self.group_size
            and self.staged_chunks(element_bytes) * CHUNK_BYTES <= limits.local_memory
            and self.registers(element_bytes)
            <= min(limits.registers, limits.costs.registers // self.group_size)
        )

    def suits(self, problem: MatmulProblem) -> bool:
        """Whether K is long enough to use the stages, and short enough if there is only one."""
        return min(2, k_tiles := self.k_tiles(problem)) <= self.stages <= max(2, k_tiles)

    def k_tiles(self, problem: MatmulProblem) -> int:
        return math.ceil(problem.k * problem.element_bytes / (self.chunks * CHUNK_BYTES))

    def tiles_per_unit(self, problem: MatmulProblem, limits: TilingLimits) -> int:
        tiles = math.ceil(problem.rows / self.rows) * math.ceil(problem.columns / self.columns)
        return math.ceil(problem.batches * tiles / limits.compute_units)

    def local_bytes(self, element_bytes: int) -> int:
        results = min(_MAX_EPILOGUE_BYTES, 4 * self.rows * self.columns * self.splits)
        return max(self.staged_chunks(element_bytes) * CHUNK_BYTES, results)

    def cycles(self, problem: MatmulProblem, limits: TilingLimits) -> float:
        """The estimated time: a smooth maximum of the bound by throughput and the bound by latency.

        The constants are a fit to timings of 224 matmuls on one large GPU, where the first choice is on
        average 5% slower than the best.
        """
        costs, element_bytes, results = limits.costs, problem.element_bytes, self.rows * self.columns
        arithmetic = (
            results * self.chunks * CHUNK_BYTES / element_bytes / self._throughput(element_bytes, costs)
        )
        is_gathered = problem.k * element_bytes % CHUNK_BYTES != 0
        fetched = (self.stage_size + 2 * self.left.size * is_gathered) * CHUNK_BYTES
        busy = overlapped(arithmetic, fetched / costs.fetched_bytes)
        epilogue = results * (0.004 + 0.007 * problem.epilogue + 0.012 * self.splits)

        k_tiles = self.k_tiles(problem)
        iteration = busy * max(1, 128 / self.group_size) ** 0.6 + self._loop_overhead(element_bytes)
        iteration = overlapped(
            iteration, costs.fetch_cycles / (self.stages - 1) if k_tiles > self.stages else 0
        )
        latency = k_tiles * iteration + epilogue + 1.5 * results / self.group_size + 650

        per_unit = self.tiles_per_unit(problem, limits)
        resident = min(
            costs.local_memory // (self.local_bytes(element_bytes) + _GROUP_OVERHEAD_BYTES),
            costs.registers // (self.registers(element_bytes) * self.group_size),
            costs.items // self.group_size,
        )
        return overlapped(
            per_unit * (k_tiles * busy + epilogue + self.START_CYCLES),
            math.ceil(per_unit / max(1, resident)) * latency,
        )

    def _throughput(self, element_bytes: int, costs: GpuCosts) -> float:
        """Multiply-adds per cycle of a compute unit."""
        return costs.multiplications / self._reload_factor

    @property
    def _reload_factor(self) -> float:
        """A small subgroup tile reads its operands from local memory more often."""
        return 1 + 7 / self.subgroup_rows + 7 / self.subgroup_columns

    def _loop_overhead(self, element_bytes: int) -> int:
        """The cycles that a K tile takes beyond its arithmetic and its copies."""
        return 30


@dataclass(frozen=True)
class SearchSpace:
    """The tilings of some kinds that fit a device."""

    kinds: tuple[type[Tiling], ...]
    limits: TilingLimits


@lru_cache(1024)
def ranked(space: SearchSpace, problem: MatmulProblem) -> list[Tiling]:
    """The most promising tiling comes first."""
    suitable = (tiling for tiling in _possible(space, problem.element_bytes) if tiling.suits(problem))
    scales = _NEARBY_ROWS if problem.is_open else (1,)
    nearby = [problem._replace(rows=math.ceil(problem.rows * scale)) for scale in scales]
    return sorted(
        suitable, key=lambda tiling: math.prod(tiling.cycles(each, space.limits) for each in nearby)
    )


@cache
def _possible(space: SearchSpace, element_bytes: int) -> list[Tiling]:
    candidates = (tiling for kind in space.kinds for tiling in kind.candidates(element_bytes))
    return [tiling for tiling in candidates if tiling.fits(element_bytes, space.limits)]


def overlapped(a: float, b: float, power: float = 1.7) -> float:
    """A smooth maximum: the time of two things that overlap, but not perfectly."""
    return float((a**power + b**power) ** (1 / power))
