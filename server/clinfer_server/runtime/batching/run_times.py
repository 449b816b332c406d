"""A network's measured run times, by the number of input elements."""

from bisect import bisect_left
from collections import deque

_KEPT_SAMPLES = 8
_FEWEST_SAMPLES = 4
"""A size's first runs do one-time work."""


class RunTimes:
    """Sizes fall into classes, a power of two apart. Noise only adds time, so each keeps its quickest run."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[tuple[float, int]]] = {}
        """Of each class's latest runs: the seconds for an element, and the size."""
        self._quickest: dict[int, tuple[int, float]] = {}
        self.points: list[tuple[int, float]] = []
        """Each measured class's size and seconds, smallest first."""

    def add(self, size: int, seconds: float) -> None:
        samples = self._samples.setdefault(size.bit_length(), deque(maxlen=_KEPT_SAMPLES))
        samples.append((seconds / size, size))
        if len(samples) >= _FEWEST_SAMPLES:
            rate, its_size = min(samples.copy())
            quickest = self._quickest | {size.bit_length(): (its_size, rate * its_size)}
            # The points come first, since another slot may be choosing a batch.
            self.points = sorted(quickest.values())
            self._quickest = quickest

    def is_measured(self, size: int) -> bool:
        return size.bit_length() in self._quickest


def estimate(points: list[tuple[int, float]], size: int) -> float:
    """Seconds for that size: constant below the points, linear between them, and proportional above."""
    above = bisect_left(points, (size,))
    if above == 0:
        return points[0][1]
    smaller, its_seconds = points[above - 1]
    if above == len(points):
        return its_seconds * size / smaller
    larger, more_seconds = points[above]
    return its_seconds + (more_seconds - its_seconds) * (size - smaller) / (larger - smaller)
