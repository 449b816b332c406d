"""The memory planner: offsets in one arena, assigned greedily by size.

A block's lifetime is the range of steps that use it. Blocks whose lifetimes overlap must not share memory.
They are placed from the largest down, each in the lowest gap that those already placed leave (first fit).
See Pisarchyk and Lee, "Efficient Memory Management for Deep Neural Net Inference" (2020).

That is done once, for the example's sizes. For others the blocks keep their order, and move up or down.
"""

from collections.abc import Sequence
from typing import NamedTuple

from clinfer_server.backends.opencl.compiler.size_function import SizeFunctionWriter, Term


class Block(NamedTuple):
    """`size` units that are needed from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


def plan_arena(
    blocks: Sequence[Block], sizes: Sequence[Term], writer: SizeFunctionWriter
) -> tuple[list[Term], Term]:
    """Each block's offset and the arena's size, for any `sizes`. `blocks` have the example's."""
    example = _first_fit(blocks)
    offsets: list[Term] = [0] * len(blocks)
    tops: list[Term] = [0] * max((block.last + 1 for block in blocks), default=0)
    # From the bottom up, each block starts where the highest one that shares a step with it ends.
    for position in sorted(range(len(blocks)), key=lambda each: (example[each], blocks[each].size)):
        _, first, last = blocks[position]
        offsets[position] = writer.maximum(tops[first : last + 1])
        tops[first : last + 1] = [writer.add(offsets[position], sizes[position])] * (last + 1 - first)
    return offsets, writer.maximum(tops)


def _first_fit(blocks: Sequence[Block]) -> list[int]:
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
    return offsets
