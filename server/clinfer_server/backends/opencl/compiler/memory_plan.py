"""Places for intermediate tensors in one arena, so that those never alive together share memory."""

from collections.abc import Sequence
from typing import NamedTuple


class Block(NamedTuple):
    """`size` units that are needed from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


def plan_arena(blocks: Sequence[Block]) -> tuple[list[int], int]:
    """Each block's offset, and the arena's size. The largest go first, each to the lowest gap that fits."""
    offsets = [0] * len(blocks)
    steps = max((block.last + 1 for block in blocks), default=0)
    taken: list[list[tuple[int, int]]] = [[] for _ in range(steps)]
    starting: list[list[tuple[int, int]]] = [[] for _ in range(steps)]
    for position in sorted(range(len(blocks)), key=lambda position: -blocks[position].size):
        size, first, last = blocks[position]
        # Each block that meets this one is listed once, however many steps they share.
        met = set(taken[first]).union(*starting[first + 1 : last + 1])
        offset = 0
        for start, end in sorted(met):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[position] = offset
        span = offset, offset + size
        for spans in (starting[first], *taken[first : last + 1]):
            spans.append(span)
    return offsets, max(
        (offset + block.size for offset, block in zip(offsets, blocks, strict=True)), default=0
    )
