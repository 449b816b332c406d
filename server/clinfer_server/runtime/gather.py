"""Several calls with one completion, submitted a few at a time."""

import threading
from collections.abc import Callable, Sequence
from functools import partial

from clinfer.runtime_api import Outputs
from clinfer_server.runtime.dispatcher import Call
from clinfer_server.runtime.scheduling.job import Completion, Outcome
from clinfer_server.runtime.scheduling.scheduler import RunSlot

_MOST_AT_ONCE = 16


class Gather:
    """`done` gets every call's outputs in order, or the first error, once no call is in flight."""

    def __init__(
        self,
        submit: Callable[[Call, Completion], RunSlot | None],
        calls: Sequence[Call],
        has_room: Callable[[], bool],
        done: Callable[[list[Outputs] | Exception], None],
    ) -> None:
        """While one call is in flight, another is submitted only if its queue `has_room`."""
        self._submit, self._has_room, self._done = submit, has_room, done
        self._waiting = list(reversed(list(enumerate(calls))))
        self._results: list[Outputs] = [{}] * len(calls)
        self._error: Exception | None = None
        self._in_flight = 0
        self._lock = threading.Lock()

    def start(self) -> RunSlot | None:
        """As `Dispatcher.submit`."""
        first = None
        while taken := self._take():
            index, call = taken
            slot = self._submit(call, partial(self._complete, index))
            if slot and first:
                slot.hand_off()
            first = first or slot
        return first

    def _take(self) -> tuple[int, Call] | None:
        with self._lock:
            may_add = not self._in_flight or (self._in_flight < _MOST_AT_ONCE and self._has_room())
            if not (self._waiting and may_add):
                return None
            self._in_flight += 1
            return self._waiting.pop()

    def _complete(self, index: int, outcome: Outcome) -> None:
        with self._lock:
            self._in_flight -= 1
            if isinstance(outcome, Exception):
                self._error = self._error or outcome
                self._waiting.clear()
            else:
                self._results[index] = outcome
            is_done = not (self._in_flight or self._waiting)
        if is_done:
            self._done(self._error or self._results)
        elif slot := self.start():
            slot.hand_off()
