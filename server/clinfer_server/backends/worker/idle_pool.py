"""A pool of worker processes that are started when there is work, and end when they have been idle."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar

_IDLE_SECONDS = 5


class Pooled(Protocol):
    @property
    def is_ready(self) -> bool:
        """Whether its process is alive, and has finished all that it was given."""

    def close(self) -> None: ...


W = TypeVar("W", bound=Pooled)


class IdlePool(Generic[W]):
    def __init__(self, start: Callable[[], W]) -> None:
        self._start = start
        self._idle: dict[W, threading.Timer] = {}
        self._closed = False

    @contextlib.contextmanager
    def worker(self) -> Iterator[W]:
        """The one that was used last, or a new one."""
        while (worker := self._pop()) and not worker.is_ready:
            worker.close()
        worker = worker or self._start()
        try:
            yield worker
        finally:
            if worker.is_ready:
                self._keep(worker)
            else:
                worker.close()

    def close(self) -> None:
        """A busy worker ends when its work does."""
        self._closed = True
        while worker := self._pop():
            worker.close()

    def _keep(self, worker: W) -> None:
        timer = threading.Timer(_IDLE_SECONDS, self._retire, [worker])
        timer.daemon = True
        self._idle[worker] = timer
        try:
            timer.start()
        except RuntimeError:  # no thread is to be had, which is no reason to fail the work that was done
            self._retire(worker)
        if self._closed:
            self.close()

    def _pop(self) -> W | None:
        try:
            worker, timer = self._idle.popitem()
        except KeyError:
            return None
        timer.cancel()
        return worker

    def _retire(self, worker: W) -> None:
        if self._idle.pop(worker, None):  # or it was just given work
            worker.close()
