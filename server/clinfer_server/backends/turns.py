"""How a backend tells the scheduler that a request is about to wait for the compiler."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NoReturn, Protocol


class Turn(Protocol):
    """A request's right to run, which it has from its network's scheduler."""

    def given_up(self, lock: threading.Lock) -> AbstractContextManager[object]: ...


current_turn: ContextVar[Turn | None] = ContextVar("current_turn", default=None)


def out_of_turn(lock: threading.Lock) -> AbstractContextManager[object]:
    """Hold the lock for slow work, such as compiling, while the network's other requests go ahead.

    Entering and leaving both raise if the request's deadline has passed or its caller has gone.
    """
    turn = current_turn.get()
    return lock if turn is None else turn.given_up(lock)


class WouldWaitError(Exception):
    """`out_of_turn` was reached within `without_waiting`."""


class _SharedTurn:
    def given_up(self, lock: threading.Lock) -> NoReturn:
        raise WouldWaitError


@contextmanager
def without_waiting() -> Iterator[None]:
    """For a turn that several requests share: none of them may wait for what only another needs."""
    token = current_turn.set(_SharedTurn())
    try:
        yield
    finally:
        current_turn.reset(token)
