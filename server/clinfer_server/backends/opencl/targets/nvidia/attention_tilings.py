"""Tilings for flash attention, ranked by rules of thumb. A tile's rows are queries, and its columns keys."""

from collections.abc import Iterator
from typing import NamedTuple

from clinfer_server.backends.opencl.targets.gpu.staging import CHUNK_BYTES, K_BLOCK_CHUNKS
from clinfer_server.backends.opencl.targets.gpu.tilings import TilingLimits
from clinfer_server.backends.opencl.targets.nvidia.tilings import MmaTiling, WgmmaTiling
from clinfer_server.backends.opencl.targets.nvidia.wgmma import MAX_COLUMNS, ROWS

QUERIES = 16
"""Of each warp."""
_MAX_ACCUMULATORS = 272
"""Scores plus outputs for each query, up to which three warpgroups are resident on a compute unit."""


class AttentionProblem(NamedTuple):
    """`heads` counts those of the whole batch. Unless `is_fixed`, there may be any number of keys."""

    heads: int
    queries: int
    keys: int
    head_size: int
    value_head_size: int
    chunk_length: int
    is_fixed: bool

    def chunks(self, length: int) -> int:
        return max(K_BLOCK_CHUNKS, 1 << (-(-length // self.chunk_length) - 1).bit_length())

    def local_bytes(self, scores: MmaTiling) -> int:
        stages = 1 if self.is_fixed and self.keys <= scores.columns else 2
        stage = scores.right.size + scores.columns * self.chunks(self.value_head_size)
        merged = (
            scores.group_size * (4 + self.value_head_size // 2) * (scores.columns > scores.subgroup_columns)
        )
        return max((scores.left.size + stages * stage) * CHUNK_BYTES, merged * 4)


def ranked(
    problem: AttentionProblem, limits: TilingLimits, *, is_half: bool, has_wgmma: bool
) -> list[MmaTiling]:
    """The best guess comes first. With few queries, warps split the keys too, as in Flash-Decoding."""
    warps = problem.heads * -(-problem.queries // QUERIES) / limits.compute_units
    k_blocks = problem.chunks(problem.head_size) // K_BLOCK_CHUNKS
    by_warpgroups: list[MmaTiling] = [
        WgmmaTiling(queries, keys, QUERIES, keys, 1, k_blocks, 2)
        for queries, keys in (_for_warpgroups(problem) if is_half and has_wgmma else ())
    ]
    many, few = (
        [
            MmaTiling(down * QUERIES, across * keys, QUERIES, keys, 1, k_blocks, 2)
            for down, across, keys in shapes
        ]
        for shapes in (_for_many_queries(problem, is_half), _for_few_queries(problem, warps))
    )
    order = by_warpgroups + many if warps > 4 else many if problem.keys <= 32 else few + many + by_warpgroups
    return [tiling for tiling in order if problem.local_bytes(tiling) <= limits.local_memory]


def _for_warpgroups(problem: AttentionProblem) -> Iterator[tuple[int, int]]:
    """Queries and keys: one block if it fits in the registers, or else blocks of even length."""
    if problem.queries <= ROWS // 2:
        return
    sixteens = -(-problem.keys // 16)
    if problem.is_fixed and problem.keys <= min(MAX_COLUMNS, _MAX_ACCUMULATORS - problem.value_head_size):
        yield ROWS, 16 * sixteens
    for limit in (128, 64):
        blocks = -(-problem.keys // limit)
        for queries in (2 * ROWS, ROWS)[problem.queries <= ROWS :]:
            yield queries, 16 * -(-sixteens // blocks) if problem.is_fixed else limit


def _for_many_queries(problem: AttentionProblem, is_half: bool) -> list[tuple[int, int, int]]:
    """Warps along the queries, warps along the keys, and the keys of each warp."""
    short = 2 * K_BLOCK_CHUNKS * problem.chunk_length
    shapes = [(4, 1, 2 * short), (4, 1, short), (8, 1, short), (2, 1, 2 * short), (2, 1, 32)]
    if is_half and -problem.keys % (2 * short) > problem.keys / 4:
        shapes.reverse()  # so much padding outweighs longer blocks
    elif not is_half and problem.value_head_size > 32:
        shapes.insert(0, shapes.pop(1))
    return shapes


def _for_few_queries(problem: AttentionProblem, warps: float) -> list[tuple[int, int, int]]:
    keys = 32 if problem.keys <= 128 else 2 * K_BLOCK_CHUNKS * problem.chunk_length
    return [(*shape, keys) for shape in ((1, 4), (2, 4), (4, 2), (1, 8))[(warps > 1) + (warps > 2) :]]
