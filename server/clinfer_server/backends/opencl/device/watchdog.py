"""A watchdog for waits on the device, since OpenCL can neither stop a kernel nor time it out."""

import threading
from collections.abc import Callable, Sequence
from time import monotonic

from greenlet import getcurrent

from clinfer.descriptions import Workload

_TICKS = 8
"""Ticks in one timeout. Unlike a clock, they stand still while the process is suspended."""
_SLOWEST_RATE = 1e8
"""Operations and bytes a second. Any working device is quicker, so a large run is not taken for a hang."""


class Watchdog:
    """Each wait for the device goes in a `with` block of this, or between `begin` and `end`."""

    def __init__(self) -> None:
        self._tick = 0
        self._waits: dict[object, tuple[int, Sequence[Workload]]] = {}
        """By thread or coroutine: the tick at which it began, and what it waits for."""
        self._stopped = threading.Event()
        self._busy_seconds = self._busy_since = 0.0

    @property
    def busy_seconds(self) -> float:
        """The time so far in which anything was waiting for the device."""
        return self._busy_seconds + (monotonic() - self._busy_since if self._waits else 0)

    def __enter__(self) -> None:
        self.begin(())

    def __exit__(self, *_: object) -> None:
        self.end()

    def begin(self, workloads: Sequence[Workload]) -> None:
        if not self._waits:
            self._busy_since = monotonic()
        self._waits[getcurrent()] = self._tick, workloads

    def end(self) -> None:
        now = monotonic()
        del self._waits[getcurrent()]
        if not self._waits:
            self._busy_seconds += now - self._busy_since

    def start(self, seconds: float, on_hang: Callable[[], None]) -> None:
        threading.Thread(
            target=self._watch, args=(seconds, on_hang), name="clinfer-watchdog", daemon=True
        ).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self, seconds: float, on_hang: Callable[[], None]) -> None:
        period, last_extended = seconds / _TICKS, 0
        while not self._stopped.wait(min(period, threading.TIMEOUT_MAX)):
            self._tick += 1
            waits = self._waits.copy().values()
            # A large run extends the other waits' timeouts too, since they may be queued behind it.
            if any((self._tick - began) * period < _most_seconds(workloads) for began, workloads in waits):
                last_extended = self._tick
            if any(self._tick - max(began, last_extended) > _TICKS for began, _ in waits):
                on_hang()
                return


def _most_seconds(workloads: Sequence[Workload]) -> float:
    return sum(workload.flops + workload.bytes for workload in workloads) / _SLOWEST_RATE
