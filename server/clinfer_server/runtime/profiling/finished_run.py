"""The run whose completions this thread is calling, for traces."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import NamedTuple

from clinfer_server.backends.device_time import DeviceTime, device_time

is_wanted = False
"""Until this is set, schedulers record nothing."""


class FinishedRun(NamedTuple):
    began: float
    """By `time.monotonic`, as is its end."""
    ended: float
    requests: int
    on_device: DeviceTime


current: ContextVar[FinishedRun | None] = ContextVar("finished_run", default=None)


def begin() -> None:
    device_time.set(DeviceTime())


@contextmanager
def recorded(began: float, outcomes: Iterable[object]) -> Iterator[None]:
    served = sum(not isinstance(outcome, Exception) for outcome in outcomes)
    token = current.set(FinishedRun(began, monotonic(), served, device_time.get() or DeviceTime()))
    device_time.set(None)
    try:
        yield
    finally:
        current.reset(token)
