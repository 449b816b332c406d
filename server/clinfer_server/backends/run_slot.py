"""How a backend tells the scheduler that a request is about to wait for the compiler."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import NoReturn, Protocol


class RunSlot(Protocol):
    """A request's permission to run, which it has from its network's scheduler."""

    def released(self, lock: threading.Lock) -> AbstractContextManager[object]: ...


current_slot: ContextVar[RunSlot | None] = ContextVar("current_slot", default=None)


def slot_released(lock: threading.Lock) -> AbstractContextManager[object]:
    """Hold the lock for slow work, such as compiling, while the network's other requests go ahead.

    Entering and leaving both raise if the request's deadline has passed or its caller has gone.
    """
    slot = current_slot.get()
    return lock if slot is None else slot.released(lock)


class WouldWaitError(Exception):
    """A run would have to wait where it may not: within `without_waiting`, or in a coroutine."""


class _SharedSlot:
    def released(self, lock: threading.Lock) -> NoReturn:
        raise WouldWaitError


class _LoadSlot:
    def released(self, lock: threading.Lock) -> AbstractContextManager[object]:
        return nullcontext()


def without_waiting() -> AbstractContextManager[None]:
    """For a slot that a batch shares: none of its requests may wait for what only another needs."""
    return _in_slot(_SharedSlot())


def without_taking_turns() -> AbstractContextManager[None]:
    """For a load, which knows that its compiles differ and limits them itself: they need no lock."""
    return _in_slot(_LoadSlot())


@contextmanager
def _in_slot(slot: RunSlot) -> Iterator[None]:
    token = current_slot.set(slot)
    try:
        yield
    finally:
        current_slot.reset(token)
