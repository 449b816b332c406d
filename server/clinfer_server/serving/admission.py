"""A limit on calls or connections that no caller can use to shut the others out."""

import socket
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeVar

from clinfer.errors import ResourceExhaustedError

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Place:
    group: Hashable
    """The caller's host or user."""
    caller: Hashable
    """Its connection or process."""
    end: Callable[[], object]
    """Ends the call or the connection, from any thread."""
    heard: float = field(default_factory=monotonic)
    precious: bool = False
    """The caller would lose more than a connection with it."""

    def hear(self, message: T) -> T:
        self.heard = monotonic()
        return message


class Places:
    """When all are taken, the caller that holds the most loses the one that it has left silent longest."""

    def __init__(self, count: int, what: str) -> None:
        self._count = count
        self._what = what
        self._taken: set[Place] = set()
        self._lock = threading.Lock()

    def take(self, place: Place) -> None:
        with self._lock:
            self._taken.add(place)
            if len(self._taken) <= self._count:
                return
            loser = self._loser(place)
            self._taken.remove(loser)
        if loser is place:
            raise ResourceExhaustedError(
                f"the server has its limit of {self._count} {self._what}, and this caller has its share; "
                "end some first"
            )
        loser.end()

    def leave(self, place: Place) -> None:
        with self._lock:
            self._taken.discard(place)

    def _loser(self, newcomer: Place) -> Place:
        groups = Counter(place.group for place in self._taken)
        callers = Counter(place.caller for place in self._taken)
        if callers[newcomer.caller] > self._count // 2:
            return newcomer
        return max(self._taken, key=lambda p: (groups[p.group], callers[p.caller], not p.precious, -p.heard))


def hang_up(connection: socket.socket) -> None:
    with suppress(OSError):  # it has ended already
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # beneath any TLS
