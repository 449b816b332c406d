"""The run whose completions this thread is calling, for traces."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import NamedTuple

is_wanted = False
"""Until this is set, schedulers record nothing."""


class FinishedRun(NamedTuple):
    began: float
    """By `time.monotonic`, as is its end."""
    ended: float
    requests: int


current: ContextVar[FinishedRun | None] = ContextVar("finished_run", default=None)


@contextmanager
def recorded(began: float, outcomes: Iterable[object]) -> Iterator[None]:
    served = sum(not isinstance(outcome, Exception) for outcome in outcomes)
    token = current.set(FinishedRun(began, monotonic(), served))
    try:
        yield
    finally:
        current.reset(token)
