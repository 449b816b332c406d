"""Giving up work whose caller has gone."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import NamedTuple

from clinfer.errors import CancelledError, DeadlineExceededError

Cancelled = Callable[[], bool]

POLL_SECONDS = 0.1


def check_wanted(cancelled: Cancelled | None) -> None:
    if cancelled and cancelled():
        raise CancelledError("the caller ended the call")


def wait_for(attempt: Callable[..., bool], cancelled: Cancelled | None) -> None:
    """`attempt` is an event's `wait` or a lock's `acquire`."""
    while not attempt(timeout=POLL_SECONDS):
        check_wanted(cancelled)


@contextmanager
def holding(lock: "threading.Lock | threading.Semaphore", cancelled: Cancelled | None) -> Iterator[None]:
    wait_for(lock.acquire, cancelled)
    try:
        check_wanted(cancelled)
        yield
    finally:
        lock.release()


class LoopLimit(NamedTuple):
    seconds: float
    cancelled: Cancelled | None = None


loop_limit: ContextVar[LoopLimit | None] = ContextVar("loop_limit", default=None)
"""How long a subgraph that has a Loop may run for the current request."""


class LoopClock:
    """It runs from the moment it is made."""

    def __init__(self, limit: LoopLimit) -> None:
        self._limit = limit
        self._polled = monotonic()
        self._end = self._polled + limit.seconds

    @property
    def patience(self) -> float:
        """Seconds until `check` could raise."""
        return max(min(self._end, self._polled + POLL_SECONDS) - monotonic(), 0)

    def check(self) -> None:
        if self.patience:
            return
        self._polled = monotonic()
        if self._polled >= self._end:
            raise DeadlineExceededError(f"a Loop was stopped after {self._limit.seconds:.3g} s")
        check_wanted(self._limit.cancelled)
