"""The ways to cut a matrix product into work-groups on a GPU, and a model of how long each takes."""

import itertools
import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.opencl.targets.gpu.staging import CHUNK_BYTES, SLAB_CHUNKS, SLICE_CHUNKS, Tile
from clinfer_server.backends.opencl.targets.nvidia.hopper import LOCAL_MEMORY, RELAY_ITEMS, RELAY_REGISTERS
from clinfer_server.backends.opencl.targets.nvidia.wgmma import WARPGROUP

CREW = 32
"""Work-items that share one block of the result. Only tensor cores need them to be a warp."""
_LAUNCH_CYCLES, _GAP_CYCLES = 14000, 1500
"""What a kernel outside a relay takes of the host's time, and leaves idle on the GPU."""


class Tiling(NamedTuple):
    """A group computes `rows` by `columns`; `splits` sets of crews each take a part of the depth."""

    rows: int
    columns: int
    crew_rows: int
    crew_columns: int
    splits: int
    slices: int
    """Slices that each crew multiplies between two barriers."""
    stages: int
    on_warpgroups: bool = False
    teams: int = 0
    """In a pipelined group, how many tiles are being multiplied or finished. Another warpgroup fetches."""

    @property
    def crews(self) -> int:
        return (self.rows // self.crew_rows) * (self.columns // self.crew_columns) * self.splits

    @property
    def group_size(self) -> int:
        return self.teams * self.crews * CREW + WARPGROUP if self.teams else self.crews * CREW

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

    def staged_chunks(self, element_bytes: int) -> int:
        """Warpgroups keep the low parts of two right tiles of float32 too."""
        return self.stages * self.stage_size + min(2, self.stages) * self.right.size * (
            self.on_warpgroups and element_bytes == 4
        )

    def ring_stage_size(self, element_bytes: int) -> int:
        """A pipelined group keeps the low parts of float32 in every stage."""
        return self.stage_size + self.right.size * (element_bytes == 4)

    def __str__(self) -> str:
        return (
            "{}x{} in {}x{}, split {}, {} slices, {} stages".format(*self)
            + ", warpgroups" * self.on_warpgroups
            + f", pipelined for {self.teams}" * bool(self.teams)
        )


class Problem(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int
    element_bytes: int
    on_tensor_cores: bool
    epilogue: int
    """A measure of the work on each result."""
    can_pipeline: bool = False


def local_limit(target: Target) -> int:
    return LOCAL_MEMORY if target.has_warpgroups else target.local_memory


def shared_out(tiling: Tiling) -> tuple[int, int]:
    """A pipelined group's registers for each work-item that fetches, and for each that multiplies."""
    warpgroups = tiling.group_size // WARPGROUP
    total = min(248, 65536 // tiling.group_size) // 8 * 8 * warpgroups
    multiplying = min(248, (total - 56) // (warpgroups - 1) // 8 * 8)
    return min(total // warpgroups, total - multiplying * (warpgroups - 1)), multiplying


def registers(tiling: Tiling, element_bytes: int) -> int:
    if tiling.teams:
        return 256
    sums = tiling.crew_rows * tiling.crew_columns // CREW
    if element_bytes == 2:
        return 48 + sums + (0 if tiling.on_warpgroups else sums // 2)
    return 40 + 2 * sums + 16 * tiling.slices * tiling.on_warpgroups


def _shapes(target: Target, on_tensor_cores: bool) -> Iterator[Tiling]:
    stages = (1, 2, 3, 4, 6) if on_tensor_cores else (1, 2)
    for (rows, columns), down, across, *depth in itertools.product(
        ((16, 16), (16, 32), (32, 32), (32, 64)), (1, 2, 4), (1, 2, 4), (1, 2, 4, 8), (1, 2), stages
    ):
        yield Tiling(rows * down, columns * across, rows, columns, depth[0], depth[1], depth[2])
    for rows, columns, *depth in itertools.product(
        (64, 128, 256) if on_tensor_cores and target.has_warpgroups else (),
        (16, 32, 64, 96, 128, 192, 256),
        (1, 2, 4),
        (1, 2, 4),
        stages,
    ):
        yield Tiling(rows, columns, 16, columns, depth[0], depth[1], depth[2], on_warpgroups=True)


@cache
def _possible(target: Target, on_tensor_cores: bool, element_bytes: int) -> list[Tiling]:
    most_items = min(512 if on_tensor_cores else 256, target.max_group_size)
    return [
        tiling
        for tiling in _shapes(target, on_tensor_cores)
        if min(64, most_items) <= tiling.group_size <= most_items
        and SLAB_CHUNKS * tiling.on_warpgroups <= tiling.chunks <= min(32, tiling.group_size)
        and tiling.stage_size <= 16 * tiling.group_size // (1 if tiling.on_warpgroups else 2)
        and tiling.staged_chunks(element_bytes) * CHUNK_BYTES <= local_limit(target)
        and registers(tiling, element_bytes) <= min(255, 65536 // tiling.group_size)
    ]


@cache
def _pipelined(element_bytes: int) -> list[Tiling]:
    """The assembler checks one product's registers before they are shared out."""
    found = []
    for (rows, teams), columns in itertools.product(
        ((128, 1), (192, 1), (256, 1), (64, 2), (128, 2)), (16, *range(32, 257, 32))
    ):
        tiling = Tiling(rows, columns, 16, columns, 1, 2, 1, on_warpgroups=True, teams=teams)
        stages = min(8, LOCAL_MEMORY // CHUNK_BYTES // (tiling.ring_stage_size(element_bytes) + 1))
        fits = element_bytes == 2 or 56 + columns <= shared_out(tiling)[1]
        if fits and stages >= 3 and 32 + columns // 2 <= 65536 // tiling.group_size:
            found.append(tiling._replace(stages=stages))
    return found


@lru_cache(1024)
def ranked(problem: Problem, target: Target) -> list[Tiling]:
    """The tilings that the device can run, the most promising first."""
    possible = _possible(target, problem.on_tensor_cores, problem.element_bytes)
    useful = (t for t in possible if min(2, steps := _steps(t, problem)) <= t.stages <= max(2, steps))
    times = {tiling: cycles(tiling, problem, target.compute_units) for tiling in useful}
    for tiling in _pipelined(problem.element_bytes) if problem.can_pipeline else ():
        times[tiling] = pipelined_cycles(tiling, problem, target.compute_units)
    return sorted(times, key=times.__getitem__)


def _steps(tiling: Tiling, problem: Problem) -> int:
    return math.ceil(problem.depth * problem.element_bytes / (tiling.chunks * CHUNK_BYTES))


def _tiles(tiling: Tiling, problem: Problem) -> int:
    return (
        problem.batches * math.ceil(problem.rows / tiling.rows) * math.ceil(problem.columns / tiling.columns)
    )


def cycles(tiling: Tiling, problem: Problem, units: int) -> float:
    """The longer of two times: that of a busy compute unit, and that of groups waiting for their own steps.

    The constants are a fit to timings of 224 products on an H200, where the first choice is on average
    5% slower than the best. Without tensor cores, the rate is that card's too.
    """
    is_half, results = problem.element_bytes == 2, tiling.rows * tiling.columns
    if tiling.on_warpgroups:
        rate = (4940 if is_half else 560) / (1 + 31 / tiling.columns)
    else:
        rate = (1300 if is_half else 277) if problem.on_tensor_cores else 140
        rate /= 1 + 7 / tiling.crew_rows + 7 / tiling.crew_columns
    arithmetic = results * tiling.chunks * CHUNK_BYTES / problem.element_bytes / rate
    is_gathered = problem.depth * problem.element_bytes % CHUNK_BYTES != 0
    busy = _longest(arithmetic, (tiling.stage_size + 2 * tiling.left.size * is_gathered) * CHUNK_BYTES / 61)
    ending = results * (0.004 + 0.007 * problem.epilogue + 0.012 * tiling.splits)

    steps = _steps(tiling, problem)
    step = busy * max(1, 128 / tiling.group_size) ** 0.6 + (
        280 if tiling.on_warpgroups and not is_half else 30
    )
    step = _longest(step, 880 / (tiling.stages - 1) if steps > tiling.stages else 0)
    alone = steps * step + ending + 1.5 * results / tiling.group_size + 650

    per_unit = math.ceil(_tiles(tiling, problem) / units)
    local_bytes = max(
        tiling.staged_chunks(problem.element_bytes) * CHUNK_BYTES, min(48 << 10, 4 * results * tiling.splits)
    )
    by_memory, needed = (227 << 10) // (local_bytes + 2048), registers(tiling, problem.element_bytes)
    resident = max(1, min(by_memory, 65536 // (needed * tiling.group_size), 2048 // tiling.group_size))
    total = _longest(
        per_unit * (steps * busy + ending + 400 * problem.on_tensor_cores),
        math.ceil(per_unit / resident) * alone,
    )
    side_by_side = min(LOCAL_MEMORY // local_bytes, RELAY_ITEMS // tiling.group_size)
    is_relayed = needed <= RELAY_REGISTERS and per_unit <= side_by_side
    return total if is_relayed or not problem.on_tensor_cores else _launched(total)


def pipelined_cycles(tiling: Tiling, problem: Problem, units: int) -> float:
    """A fit to 1,700 timings of 200 products on an H200, on the scale of `cycles`."""
    results, is_half = tiling.rows * tiling.columns, problem.element_bytes == 2
    if is_half:
        step = _longest(results / 31, (2 * tiling.left.size + tiling.right.size) * CHUNK_BYTES / 104, 4) + 115
    else:
        step = results / 14 + 2.5 * tiling.rows + 4.2 * tiling.columns + 300
    multiplying = _steps(tiling, problem) * step
    columns = problem.columns / math.ceil(problem.columns / tiling.columns)
    first = multiplying + tiling.rows * columns * 0.014 * problem.epilogue
    later = first if tiling.teams == 1 else _longest(multiplying, first / 2)
    total = first + (math.ceil(_tiles(tiling, problem) / units) - 1) * later
    return _launched(total * (1 if is_half else 0.72) + 2400)


def _launched(busy: float) -> float:
    """Of kernels that are all shorter than a launch, the shortest still comes first."""
    return max(busy, 0.9 * _LAUNCH_CYCLES + 0.1 * busy) + _GAP_CYCLES


def _longest(a: float, b: float, power: float = 1.7) -> float:
    """Two things that overlap, but not perfectly."""
    return float((a**power + b**power) ** (1 / power))
