"""The memory planner: offsets in one arena, assigned greedily by size.

A block's lifetime is the range of steps that use it. Blocks whose lifetimes overlap must not share memory.
They are placed from the largest down, each in the lowest gap that those already placed leave (first fit).
See Pisarchyk and Lee, "Efficient Memory Management for Deep Neural Net Inference" (2020).
"""

from collections.abc import Sequence
from typing import NamedTuple


class Block(NamedTuple):
    """`size` units that are needed from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


def plan_arena(blocks: Sequence[Block]) -> tuple[list[int], int]:
    """Each block's offset, and the arena's size."""
    offsets = [0] * len(blocks)
    steps = max((block.last + 1 for block in blocks), default=0)
    live: list[list[tuple[int, int]]] = [[] for _ in range(steps)]
    starting: list[list[tuple[int, int]]] = [[] for _ in range(steps)]
    for position in sorted(range(len(blocks)), key=lambda position: -blocks[position].size):
        size, first, last = blocks[position]
        # An overlapping block is live at `first` or starts later, so each is visited once.
        overlapping = set(live[first]).union(*starting[first + 1 : last + 1])
        offset = 0
        for start, end in sorted(overlapping):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[position] = offset
        span = offset, offset + size
        for spans in (starting[first], *live[first : last + 1]):
            spans.append(span)
    return offsets, max(
        (offset + block.size for offset, block in zip(offsets, blocks, strict=True)), default=0
    )
