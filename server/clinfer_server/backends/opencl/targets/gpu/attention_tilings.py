"""Tilings for attention in plain OpenCL C, and the estimate of whether it beats separate kernels."""

from typing import NamedTuple

from clinfer_server.backends.opencl.compiler.costs import Rates
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.lowering.attention import Attention
from clinfer_server.backends.opencl.compiler.target import Target

WIDTH = 4
"""Of every vector. Each work-item scores so many keys of a block."""
MAX_HEAD_SIZE = 128
_GROUP_SIZES = (128, 256, 64)
_MAX_LONE_VECTORS = 4

# A tile takes the time of one multiply-add for each, and of four for each element that it loads.
_LOAD_COST = 4
_MATMUL_COST = 1 + _LOAD_COST * (8 + 8) / (8 * 8)


class AttentionTiling(NamedTuple):
    """A work-item has `vectors` of the results of `queries` queries.

    `sharers` work-items have the same queries. Each scores its own keys, and they exchange the probabilities
    through local memory. A work-group has `teams` such sets. With one sharer, nothing is exchanged: every
    work-item computes all the scores that it needs.
    """

    queries: int
    vectors: int
    sharers: int
    teams: int

    @property
    def rows(self) -> int:
        return self.queries * self.teams

    @property
    def keys(self) -> int:
        return self.sharers * WIDTH

    def local_bytes(self, head_size: int) -> int:
        """For the queries, a block's probabilities, and the sharers' maxima; each is padded to 32 bytes."""
        return sum(-(-self.rows * floats // 8) * 32 for floats in (head_size, self.keys, self.sharers))


def ranked(attention: Attention, queries: int, target: Target) -> list[AttentionTiling]:
    """Those that fit the target's limits, with up to so many queries for a work-item; the likeliest first."""
    hardware, vectors = target.hardware, int(attention.columns[0].extent) // WIDTH
    rows = ix.evaluate(ix.count(attention.rows))
    queries = min(queries, rows)

    def fitted(group_size: int) -> AttentionTiling | None:
        most = min(min(group_size, hardware.max_group_size) // vectors, 2 * -(-rows // queries) - 1)
        tilings = (AttentionTiling(queries, 1, vectors, 1 << n) for n in reversed(range(most.bit_length())))
        head_size = int(attention.head.extent)
        return next((each for each in tilings if each.local_bytes(head_size) <= hardware.local_memory), None)

    lone = next(n for n in range(_MAX_LONE_VECTORS, 0, -1) if vectors % n == 0)
    return list(dict.fromkeys(filter(None, map(fitted, _GROUP_SIZES)))) or [AttentionTiling(1, lone, 1, 1)]


def gains(attention: Attention, queries: int, target: Target, float32: Rates, separate: Rates) -> bool:
    """Whether one kernel should be quicker than two matmuls and a softmax at the rates of `separate`.

    It saves two kernels, and writing and reading both the scores and the probabilities. But its tiles are
    smaller, it has fewer work-items, and its arithmetic is always float32.
    """
    tiling = ranked(attention, queries, target)[0]
    heads, rows, keys = (
        ix.evaluate(ix.count(axes)) for axes in (attention.batch, attention.rows, attention.k)
    )
    flops, padded_rows = ix.evaluate(attention.flops), -(-rows // tiling.rows) * tiling.rows
    cost = 1 + _LOAD_COST * (tiling.queries + WIDTH) / (tiling.queries * WIDTH)
    busy = min(1, heads * padded_rows // tiling.queries * tiling.sharers / target.items_to_saturate)
    fused = flops * padded_rows / rows * cost / busy / float32.flops
    moved = 2 * heads * rows * keys * (float32.element_bytes + separate.element_bytes)
    unfused = separate.seconds(moved, int(flops * _MATMUL_COST)) + 2 * separate.kernel_seconds
    return tiling.sharers > 1 and fused < unfused
