"""Admission control: a limit on calls or connections, with eviction so that no caller shuts others out."""

import socket
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from clinfer.errors import ResourceExhaustedError


@dataclass(eq=False, slots=True)
class Permit:
    group: Hashable
    """The caller's host or user."""
    caller: Hashable
    """Its connection or process."""
    end: Callable[[], object]
    """Ends the call or the connection, from any thread."""
    last_active: float = field(default_factory=monotonic)
    evict_last: bool = False
    """Set if the caller would lose more than a connection with it, such as imports."""


class AdmissionControl:
    """At the limit, the caller that holds the most permits loses its least recently active one."""

    def __init__(self, count: int, what: str) -> None:
        self._count = count
        self._what = what
        self._permits: set[Permit] = set()
        self._lock = threading.Lock()

    def acquire(self, permit: Permit) -> None:
        with self._lock:
            self._permits.add(permit)
            if len(self._permits) <= self._count:
                return
            victim = self._victim(permit)
            self._permits.remove(victim)
        if victim is permit:
            raise ResourceExhaustedError(
                f"the server has its limit of {self._count} {self._what}, and this caller has its share; "
                "end some first"
            )
        victim.end()

    def release(self, permit: Permit) -> None:
        with self._lock:
            self._permits.discard(permit)

    def _victim(self, newcomer: Permit) -> Permit:
        groups = Counter(permit.group for permit in self._permits)
        callers = Counter(permit.caller for permit in self._permits)
        if callers[newcomer.caller] > self._count // 2:
            return newcomer
        return max(
            self._permits,
            key=lambda p: (groups[p.group], callers[p.caller], not p.evict_last, -p.last_active),
        )


def hang_up(connection: socket.socket) -> None:
    with suppress(OSError):  # it has ended already
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # beneath any TLS
