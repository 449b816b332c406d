"""The ways to cut attention's scores into work-groups: rows are queries, and columns a block of keys."""

from collections.abc import Iterator
from typing import NamedTuple

from clinfer_server.backends.opencl.targets.gpu.staging import CHUNK_BYTES, SLICE_CHUNKS
from clinfer_server.backends.opencl.targets.gpu.tilings import Limits
from clinfer_server.backends.opencl.targets.nvidia.tilings import MmaTiling, WgmmaTiling
from clinfer_server.backends.opencl.targets.nvidia.wgmma import MOST_COLUMNS, ROWS

QUERIES = 16
"""Of each warp."""
_MOST_SUMS = 272
"""Scores and outputs for each query, with which three warpgroups fit in a compute unit."""


class Heads(NamedTuple):
    """`width` is that of queries and keys. Unless `is_fixed`, there may be any number of keys."""

    number: int
    queries: int
    keys: int
    width: int
    value_width: int
    chunk_length: int
    is_fixed: bool

    def chunks(self, length: int) -> int:
        return max(SLICE_CHUNKS, 1 << (-(-length // self.chunk_length) - 1).bit_length())

    def local_bytes(self, scores: MmaTiling) -> int:
        stages = 1 if self.is_fixed and self.keys <= scores.columns else 2
        stage = scores.right.size + scores.columns * self.chunks(self.value_width)
        merged = scores.group_size * (4 + self.value_width // 2) * (scores.columns > scores.subgroup_columns)
        return max((scores.left.size + stages * stage) * CHUNK_BYTES, merged * 4)


def ranked(heads: Heads, limits: Limits, *, is_half: bool, has_wgmma: bool) -> list[MmaTiling]:
    """The best guess comes first. With few queries, warps divide the keys too."""
    warps = heads.number * -(-heads.queries // QUERIES) / limits.compute_units
    slices = heads.chunks(heads.width) // SLICE_CHUNKS
    together: list[MmaTiling] = [
        WgmmaTiling(queries, keys, QUERIES, keys, 1, slices, 2)
        for queries, keys in (_for_warpgroups(heads) if is_half and has_wgmma else ())
    ]
    plenty, few = (
        [
            MmaTiling(down * QUERIES, across * keys, QUERIES, keys, 1, slices, 2)
            for down, across, keys in shapes
        ]
        for shapes in (_for_plenty(heads, is_half), _for_few(heads, warps))
    )
    order = together + plenty if warps > 4 else plenty if heads.keys <= 32 else few + plenty + together
    return [tiling for tiling in order if heads.local_bytes(tiling) <= limits.local_memory]


def _for_warpgroups(heads: Heads) -> Iterator[tuple[int, int]]:
    """Queries and keys: one block if it fits in the registers, or else blocks of even length."""
    if heads.queries <= ROWS // 2:
        return
    sixteens = -(-heads.keys // 16)
    if heads.is_fixed and heads.keys <= min(MOST_COLUMNS, _MOST_SUMS - heads.value_width):
        yield ROWS, 16 * sixteens
    for most in (128, 64):
        blocks = -(-heads.keys // most)
        for queries in (2 * ROWS, ROWS)[heads.queries <= ROWS :]:
            yield queries, 16 * -(-sixteens // blocks) if heads.is_fixed else most


def _for_plenty(heads: Heads, is_half: bool) -> list[tuple[int, int, int]]:
    """Warps down, warps across, and the keys of each."""
    short = 2 * SLICE_CHUNKS * heads.chunk_length
    shapes = [(4, 1, 2 * short), (4, 1, short), (8, 1, short), (2, 1, 2 * short), (2, 1, 32)]
    if is_half and -heads.keys % (2 * short) > heads.keys / 4:
        shapes.reverse()  # so much padding outweighs longer blocks
    elif not is_half and heads.value_width > 32:
        shapes.insert(0, shapes.pop(1))
    return shapes


def _for_few(heads: Heads, warps: float) -> list[tuple[int, int, int]]:
    keys = 32 if heads.keys <= 128 else 2 * SLICE_CHUNKS * heads.chunk_length
    return [(*shape, keys) for shape in ((1, 4), (2, 4), (4, 2), (1, 8))[(warps > 1) + (warps > 2) :]]
