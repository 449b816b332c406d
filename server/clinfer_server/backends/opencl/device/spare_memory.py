"""Reclaiming the memory that execution contexts keep for their largest run, before an allocation fails."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeVar
from weakref import WeakSet

from clinfer.errors import ResourceExhaustedError
from clinfer_server.backends.coroutines import check_may_block

T = TypeVar("T")

_ROUNDS = 3
"""More than one, since another run may take the memory that was reclaimed."""


class NoRoomError(ResourceExhaustedError):
    """A buffer was refused that might fit once others are freed."""


class Holder(Protocol):
    user: int | None
    """The thread that is using it."""

    @property
    def spare_bytes(self) -> int: ...

    def shrink(self) -> None:
        """Wait until it is not in use, and free its spare memory."""


class SpareMemory:
    def __init__(self) -> None:
        self._holders: WeakSet[Holder] = WeakSet()
        self._lock = threading.Lock()
        self._making_room = threading.Lock()

    def add(self, holder: Holder) -> None:
        with self._lock:
            self._holders.add(holder)

    def with_room(self, attempt: Callable[[], T]) -> T:
        """Shrink one holder after another until the attempt succeeds: idle ones first, and the largest."""
        check_may_block()
        with self._lock:
            holders = list(self._holders)
        # Two threads that each use a holder would wait for each other, so they release it and retry.
        if any(holder.user == threading.get_ident() for holder in holders):
            return attempt()
        with self._making_room:
            for _ in range(_ROUNDS):
                for holder in sorted(holders, key=lambda each: (each.user is not None, -each.spare_bytes)):
                    if holder.spare_bytes:
                        try:
                            return attempt()
                        except NoRoomError:
                            holder.shrink()
                with suppress(NoRoomError):
                    return attempt()
            return attempt()
