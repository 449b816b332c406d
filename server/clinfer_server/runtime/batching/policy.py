"""Chooses a batch from the requests that wait, by the run times measured so far."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from clinfer_server.runtime.batching.run_times import RunTimes, estimate

DEFAULT_MAX_ROWS = 64
MAX_ELEMENTS = 1 << 24
"""Of a batch's inputs, with their padding."""

_LONGEST_SECONDS = 0.05
"""A batch holds up every other caller. One of two requests may take longer than this."""
_LEAST_GAIN = 1.03
_RETRIES, _RETRY_PERIOD = 4, 512
"""A few choices in so many go against the measurements, to keep them current. They come in a row, since
the first finds the caches cold."""


class Block(NamedTuple):
    """What a request adds to a batch."""

    kind: Hashable
    """Requests of one kind can be joined."""
    rows: int
    width: int
    """The elements in one row. Narrower rows are padded to the widest."""


def padded_size(blocks: Sequence[Block]) -> int:
    return sum(block.rows for block in blocks) * max(block.width for block in blocks)


class BatchPolicy:
    def __init__(self, max_rows: int | None) -> None:
        """Without `max_rows`, requests are joined only where that is quicker."""
        self.max_rows = max_rows or DEFAULT_MAX_ROWS
        self.alone, self.joined = RunTimes(), RunTimes()
        self._must_gain = max_rows is None
        self._choices = itertools.count(_RETRIES)

    def choose(self, blocks: Sequence[Block], most: int) -> list[int]:
        """The indices of up to `most` blocks to join, the first always among them. All are of one kind."""
        first = blocks[0]
        limit = MAX_ELEMENTS
        if self._must_gain:
            if not self.alone.is_measured(first.rows * first.width):
                return [0]
            limit = min(limit, max(self._size_for(_LONGEST_SECONDS), 2 * first.rows * first.width))
        narrowest, widest = self._widths_worth_joining(blocks)
        chosen, rows, width = [0], first.rows, first.width
        for index, (_, more_rows, other_width) in enumerate(blocks[1:], 1):
            if len(chosen) == most:
                break
            new_rows, new_width = rows + more_rows, max(width, other_width)
            fits = new_rows <= self.max_rows and new_rows * new_width <= limit
            if fits and narrowest <= other_width <= widest:
                chosen.append(index)
                rows, width = new_rows, new_width
        return self._that_gains(blocks, chosen) if self._must_gain and len(chosen) > 1 else chosen

    def seconds_alone(self, blocks: Sequence[Block]) -> float:
        """For all of them, one after another. Zero if none was measured."""
        if not (points := self.alone.points):
            return 0
        return sum([estimate(points, block.rows * block.width) for block in blocks])

    def _size_for(self, seconds: float) -> int:
        return int(seconds * max(size / taken for size, taken in self.alone.points + self.joined.points))

    def _widths_worth_joining(self, blocks: Sequence[Block]) -> tuple[int, int]:
        """Bisects the blocks by width for as long as two runs take less than one with more padding."""
        rows: dict[int, int] = {}
        for block in blocks:
            rows[block.width] = rows.get(block.width, 0) + block.rows
        widths, joined = sorted(rows), self.joined.points
        points = joined and [point for point in self.alone.points if point < joined[0]] + joined
        while points and len(widths) > 1:
            *below, total = itertools.accumulate([rows[width] for width in widths])
            seconds = [
                estimate(points, count * width) + estimate(points, (total - count) * widths[-1])
                for count, width in zip(below, widths, strict=False)
            ]
            if (least := min(seconds)) >= estimate(points, total * widths[-1]):
                break
            cut = seconds.index(least) + 1
            widths = widths[:cut] if blocks[0].width < widths[cut] else widths[cut:]
        return widths[0], widths[-1]

    def _that_gains(self, blocks: Sequence[Block], chosen: list[int]) -> list[int]:
        """Halves the batch until it beats lone runs, or has a size that is yet to be measured."""
        best = chosen
        while len(best) > 1:
            batch = [blocks[index] for index in best]
            size = padded_size(batch)
            if not self.joined.is_measured(size):
                break
            if estimate(self.joined.points, size) * _LEAST_GAIN < self.seconds_alone(batch):
                break
            best = best[: (len(best) + 1) // 2]
        if next(self._choices) % _RETRY_PERIOD >= _RETRIES:
            return best
        return [0] if best is chosen else chosen
