"""A network's measured run times, by the number of input elements."""

from collections import deque
from statistics import median_low

import numpy as np

from clinfer.tensor_info import Array

_KEPT_SAMPLES = 5
_FEWEST_SAMPLES = 3
"""Fewer have no median that a first run's one-time work, or a busy machine, leaves alone."""


class RunTimes:
    """Sizes fall into classes, a power of two apart. Each has the median of its latest samples."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[tuple[int, float]]] = {}
        self._medians: dict[int, tuple[int, float]] = {}
        self.points: list[tuple[int, float]] = []
        """Each measured class's size and seconds, smallest first."""

    def add(self, size: int, seconds: float) -> None:
        samples = self._samples.setdefault(size.bit_length(), deque(maxlen=_KEPT_SAMPLES))
        samples.append((size, seconds))
        if len(samples) >= _FEWEST_SAMPLES:
            sizes, times = zip(*samples.copy(), strict=True)
            self._medians[size.bit_length()] = median_low(sizes), median_low(times)
            self.points = sorted(self._medians.values())

    def is_measured(self, size: int) -> bool:
        return size.bit_length() in self._medians


def estimate(points: list[tuple[int, float]], sizes: Array | list[int] | int) -> Array:
    """Seconds for each size: constant below the points, linear between them, and proportional above."""
    known, seconds = zip(*points, strict=True)
    times: Array = np.interp(sizes, known, seconds) * np.maximum(np.divide(sizes, known[-1]), 1)
    return times
