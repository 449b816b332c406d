"""The ways to cut a matrix product into work-groups on a GPU, and a model of how long each takes."""

import itertools
import math
from functools import cache
from typing import NamedTuple

from clinfer_server.backends.opencl.target import Target

CHUNK_BYTES = 16
SLICE_CHUNKS = 4
"""A crew multiplies 64 bytes of each row and column at a time."""
CREW = 32
"""Work-items that share one block of the tile. Only tensor cores need them to be a warp."""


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

    @property
    def group_size(self) -> int:
        return CREW * (self.rows // self.crew_rows) * (self.columns // self.crew_columns) * self.splits

    @property
    def chunks(self) -> int:
        """The length of a staged row."""
        return SLICE_CHUNKS * self.splits * self.slices

    @property
    def stage_chunks(self) -> int:
        return (self.rows + self.columns) * self.chunks

    def __str__(self) -> str:
        return "{}x{} in {}x{}, split {}, {} slices, {} stages".format(*self)


class Problem(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int
    element_bytes: int
    on_tensor_cores: bool


@cache
def _possible(target: Target, on_tensor_cores: bool) -> list[Tiling]:
    tilings = []
    crews = [(16, 16), (16, 32), (32, 32), (32, 64)] + [(64, 64)] * on_tensor_cores
    for (crew_rows, crew_columns), down, across, splits, slices in itertools.product(
        crews, (1, 2, 4), (1, 2, 4), (1, 2, 4, 8), (1, 2)
    ):
        tiling = Tiling(crew_rows * down, crew_columns * across, crew_rows, crew_columns, splits, slices, 2)
        stages = min(4 if on_tensor_cores else 2, target.local_memory // (tiling.stage_chunks * CHUNK_BYTES))
        fits = stages >= 2 and tiling.chunks <= tiling.group_size <= min(256, target.max_group_size)
        if (
            fits
            and tiling.group_size >= min(64, target.max_group_size)
            and tiling.stage_chunks <= 8 * tiling.group_size
        ):
            tilings.append(tiling._replace(stages=stages))
    return tilings


def ranked(problem: Problem, target: Target) -> list[Tiling]:
    """The tilings that the device can run, the most promising first."""
    return sorted(
        _possible(target, problem.on_tensor_cores), key=lambda t: cycles(t, problem, target.compute_units)
    )


def cycles(tiling: Tiling, problem: Problem, units: int) -> float:
    """A group's steps are bound by arithmetic, by staging, or by waiting for memory."""
    step_depth = tiling.chunks * CHUNK_BYTES // problem.element_bytes
    steps = math.ceil(problem.depth / step_depth)
    groups = (
        problem.batches * math.ceil(problem.rows / tiling.rows) * math.ceil(problem.columns / tiling.columns)
    )
    per_unit = math.ceil(groups / units)
    registers = 48 + tiling.crew_rows * tiling.crew_columns / CREW * 1.6
    resident = max(1, min(4, int(65536 / registers / tiling.group_size)))
    crews = tiling.group_size // CREW
    rate = (1000 if problem.element_bytes == 2 else 200) if problem.on_tensor_cores else 100
    rate /= 1 + 8 / tiling.crew_rows + 8 / tiling.crew_columns
    arithmetic = tiling.rows * tiling.columns * step_depth / rate
    staging = tiling.stage_chunks * CHUNK_BYTES / 32
    alone = max(arithmetic * max(1, 6 / crews), staging, 700 / (tiling.stages - 1))
    ending = tiling.rows * tiling.columns / 8
    return max(
        per_unit * (steps * max(arithmetic, staging) + ending),
        math.ceil(per_unit / resident) * (steps * alone + ending + 1500),
    )
