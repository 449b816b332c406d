"""GEMM tilings for tensor cores, with their cost models. The rates are a fit to timings on an H200."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from clinfer_server.backends.opencl.targets.gpu.costs import GpuCosts
from clinfer_server.backends.opencl.targets.gpu.staging import CHUNK_BYTES, SLAB_CHUNKS
from clinfer_server.backends.opencl.targets.gpu.tilings import MatmulProblem, Tiling, TilingLimits, overlapped
from clinfer_server.backends.opencl.targets.nvidia.hopper import (
    LOCAL_MEMORY,
    PERSISTENT_ITEMS,
    PERSISTENT_REGISTERS,
)
from clinfer_server.backends.opencl.targets.nvidia.mma import WARP
from clinfer_server.backends.opencl.targets.nvidia.wgmma import WARPGROUP

_REGISTERS = 65536
"""Of a compute unit."""
_LAUNCH_CYCLES, _GAP_CYCLES = 14000, 1500
"""What a launch takes of the host's time, and how long the GPU idles between two kernels."""


@dataclass(frozen=True)
class MmaTiling(Tiling):
    SUBGROUP_SIZE = WARP
    STAGES = (1, 2, 3, 4, 6)
    MAX_GROUP_SIZE = 512
    START_CYCLES = 400

    def label(self, element_bytes: int) -> str:
        return f"{'float16' if element_bytes == 2 else 'split float32'} tensor cores"

    def registers(self, element_bytes: int) -> int:
        return (
            48 + self.accumulators + self.accumulators // 2
            if element_bytes == 2
            else super().registers(element_bytes)
        )

    def cycles(self, problem: MatmulProblem, limits: TilingLimits) -> float:
        """A kernel that fits in Hopper's persistent kernel needs no launch of its own."""
        total, element_bytes = super().cycles(problem, limits), problem.element_bytes
        resident = min(LOCAL_MEMORY // self.local_bytes(element_bytes), PERSISTENT_ITEMS // self.group_size)
        is_small = self.tiles_per_unit(problem, limits) <= resident
        return (
            total
            if is_small and self.registers(element_bytes) <= PERSISTENT_REGISTERS
            else _with_launch(total)
        )

    def _throughput(self, element_bytes: int, costs: GpuCosts) -> float:
        return (1300 if element_bytes == 2 else 277) / self._reload_factor


@dataclass(frozen=True)
class WgmmaTiling(MmaTiling):
    MIN_CHUNKS = SLAB_CHUNKS
    MAX_FETCHES = 16

    @classmethod
    def candidates(cls, element_bytes: int) -> Iterator[Self]:
        for rows, columns, splits, k_blocks, stages in itertools.product(
            (64, 128, 256), (16, 32, 64, 96, 128, 192, 256), (1, 2, 4), (1, 2, 4), cls.STAGES
        ):
            yield cls(rows, columns, 16, columns, splits, k_blocks, stages)

    def __str__(self) -> str:
        return f"{super().__str__()}, warpgroups"

    def staged_chunks(self, element_bytes: int) -> int:
        """3xTF32 also keeps the low parts of two right tiles."""
        return self.stages * self.stage_size + min(2, self.stages) * self.right.size * (element_bytes == 4)

    def registers(self, element_bytes: int) -> int:
        return (
            48 + self.accumulators if element_bytes == 2 else 40 + 2 * self.accumulators + 16 * self.k_blocks
        )

    def _throughput(self, element_bytes: int, costs: GpuCosts) -> float:
        return (4940 if element_bytes == 2 else 560) / (1 + 31 / self.columns)

    def _loop_overhead(self, element_bytes: int) -> int:
        return 30 if element_bytes == 2 else 280


@dataclass(frozen=True)
class WarpSpecialisedTiling(WgmmaTiling):
    consumers: int = 1
    """Two for ping-pong. Each has a warpgroup for every 64 rows, and the producer is one more."""

    @classmethod
    def candidates(cls, element_bytes: int) -> Iterator[Self]:
        for (rows, consumers), columns in itertools.product(
            ((128, 1), (192, 1), (256, 1), (64, 2), (128, 2)), (16, *range(32, 257, 32))
        ):
            tiling = cls(rows, columns, 16, columns, 1, 2, 1, consumers)
            stages = LOCAL_MEMORY // CHUNK_BYTES // (tiling.ring_stage_size(element_bytes) + 1)
            yield replace(tiling, stages=min(8, stages))

    @property
    def group_size(self) -> int:
        return self.consumers * self.subgroups * WARP + WARPGROUP

    def __str__(self) -> str:
        return f"{super().__str__()}, pipelined for {self.consumers}"

    def ring_stage_size(self, element_bytes: int) -> int:
        """With 3xTF32, every stage also holds its right tile's low parts."""
        return self.stage_size + self.right.size * (element_bytes == 4)

    def registers(self, element_bytes: int) -> int:
        return 256

    def register_split(self) -> tuple[int, int]:
        """For `setmaxnreg`: the registers of a producer's work-item, and of a consumer's."""
        warpgroups = self.group_size // WARPGROUP
        total = min(248, _REGISTERS // self.group_size) // 8 * 8 * warpgroups
        consumer = min(248, (total - 56) // (warpgroups - 1) // 8 * 8)
        return min(total // warpgroups, total - consumer * (warpgroups - 1)), consumer

    def fits(self, element_bytes: int, limits: TilingLimits) -> bool:
        """ptxas checks a `wgmma`'s registers against an even split, whatever `setmaxnreg` asks for."""
        has_room = element_bytes == 2 or 56 + self.columns <= self.register_split()[1]
        return has_room and self.stages >= 3 and 32 + self.columns // 2 <= _REGISTERS // self.group_size

    def suits(self, problem: MatmulProblem) -> bool:
        return True

    def cycles(self, problem: MatmulProblem, limits: TilingLimits) -> float:
        """A fit to 1,700 timings of 200 matmuls, on the scale of the other tilings' cycles."""
        results, is_half = self.rows * self.columns, problem.element_bytes == 2
        if is_half:
            fetched = (2 * self.left.size + self.right.size) * CHUNK_BYTES
            iteration = overlapped(results / 31, fetched / 104, 4) + 115
        else:
            iteration = results / 14 + 2.5 * self.rows + 4.2 * self.columns + 300
        main_loop = self.k_tiles(problem) * iteration
        columns = problem.columns / math.ceil(problem.columns / self.columns)
        first = main_loop + self.rows * columns * 0.014 * problem.epilogue
        later = first if self.consumers == 1 else overlapped(main_loop, first / 2)
        total = first + (self.tiles_per_unit(problem, limits) - 1) * later
        return _with_launch(total * (1 if is_half else 0.72) + 2400)


def _with_launch(busy: float) -> float:
    """A launch hides most of a short kernel's time, but the shortest must still rank first."""
    return max(busy, 0.9 * _LAUNCH_CYCLES + 0.1 * busy) + _GAP_CYCLES
