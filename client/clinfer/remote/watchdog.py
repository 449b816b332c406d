"""Interrupts requests at their deadlines, so that a request can wait in one plain blocking call."""

import math
import threading
from collections.abc import Callable
from time import monotonic


class Watchdog:
    """Its thread wakes only for the earliest deadline, and ends when none is left."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._armed: dict[object, tuple[float, Callable[[], None]]] = {}
        self._wake_at = math.inf

    def arm(self, deadline: float, interrupt: Callable[[], None]) -> object:
        """Returns a timer for `fire` and `disarm`."""
        timer = object()
        with self._changed:
            self._armed[timer] = deadline, interrupt
            if deadline < self._wake_at:
                if self._wake_at == math.inf:
                    threading.Thread(target=self._watch, name="clinfer-watchdog", daemon=True).start()
                self._wake_at = deadline
                self._changed.notify()
        return timer

    def fire(self, timer: object) -> None:
        with self._changed:
            if entry := self._armed.pop(timer, None):
                entry[1]()

    def disarm(self, timer: object) -> None:
        with self._changed:
            self._armed.pop(timer, None)

    def _watch(self) -> None:
        with self._changed:
            while self._wake_at < math.inf:
                self._changed.wait(min(self._wake_at - monotonic(), threading.TIMEOUT_MAX))
                for timer, (deadline, _) in list(self._armed.items()):
                    if deadline <= monotonic():
                        self.fire(timer)
                self._wake_at = min((deadline for deadline, _ in self._armed.values()), default=math.inf)
