"""How a backend tells the scheduler that a request is about to wait for the compiler."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NoReturn, Protocol


class RunSlot(Protocol):
    """A request's right to run, which it has from its network's scheduler."""

    def given_up(self, lock: threading.Lock) -> AbstractContextManager[object]: ...


current_slot: ContextVar[RunSlot | None] = ContextVar("current_slot", default=None)


def slot_released(lock: threading.Lock) -> AbstractContextManager[object]:
    """Hold the lock for slow work, such as compiling, while the network's other requests go ahead.

    Entering and leaving both raise if the request's deadline has passed or its caller has gone.
    """
    turn = current_slot.get()
    return lock if turn is None else turn.given_up(lock)


class WouldWaitError(Exception):
    """`slot_released` was reached within `without_waiting`."""


class _SharedTurn:
    def given_up(self, lock: threading.Lock) -> NoReturn:
        raise WouldWaitError


@contextmanager
def without_waiting() -> Iterator[None]:
    """For a turn that several requests share: none of them may wait for what only another needs."""
    token = current_slot.set(_SharedTurn())
    try:
        yield
    finally:
        current_slot.reset(token)
