"""Cancellation and time limits for work whose caller may go away."""

import math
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


class RunLimit(NamedTuple):
    """The conditions on which a run in a worker, or a Loop on the device, is stopped."""

    loop_seconds: float = math.inf
    """How long one subgraph may take, in a network that has a Loop."""
    cancelled: Cancelled | None = None
    deadline: float | None = None
    """By `time.monotonic`."""
    tensor_bytes: float = math.inf
    """How large a Loop on the device may let a tensor grow."""


run_limit: ContextVar[RunLimit | None] = ContextVar("run_limit", default=None)
"""The current request's limit."""


class RunClock:
    """Checks a run against its limit, counting from the moment that this is made."""

    def __init__(self, limit: RunLimit) -> None:
        self._limit = limit
        self._start = monotonic()
        self._deadline = math.inf if limit.deadline is None else limit.deadline
        self.allow(0)

    def allow(self, seconds: float) -> None:
        """Let a Loop take so much longer than its limit. The deadline stays."""
        self._end = min(self._start + self._limit.loop_seconds + seconds, self._deadline)

    @property
    def seconds_to_next_check(self) -> float:
        """Seconds until `check` is due."""
        return max(min(self._end - monotonic(), POLL_SECONDS), 0)

    def check(self) -> None:
        now = monotonic()
        if now >= self._deadline:
            raise DeadlineExceededError(
                f"the run was stopped at its deadline, after {now - self._start:.3g} s"
            )
        if now >= self._end:
            raise DeadlineExceededError(f"a Loop was stopped after {self._limit.loop_seconds:.3g} s")
        check_wanted(self._limit.cancelled)
