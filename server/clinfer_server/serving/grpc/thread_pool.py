"""Threads for gRPC's calls: as many as there are jobs, and only one for long after that.

The standard pool keeps every thread that a burst made. It also raises when the system has no thread to
give, and that would end the thread on which gRPC takes all calls.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

IDLE_SECONDS = 2.0
_FOR_EVER = -1


class Workers(Executor):
    def __init__(self) -> None:
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._idle: list[threading.Lock] = []
        """Each idle thread's bell. The last to rest is the first to be woken, so the others can end."""
        self._lock = threading.Lock()
        self._start(_FOR_EVER)  # or a job that got no thread might have none to wait for

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._jobs.append((future, partial(fn, *args, **kwargs)))
            if self._idle:
                self._idle.pop().release()
                return future
        try:
            self._start(IDLE_SECONDS)
        except RuntimeError as error:
            log.warning("a call waits for another to end: %s", error)
        return future

    def _start(self, patience: float) -> None:
        threading.Thread(target=self._work, args=(patience,), name="clinfer-grpc", daemon=True).start()

    def _work(self, patience: float) -> None:
        bell = threading.Lock()
        bell.acquire()
        while self._run_one(bell) or self._rest(bell, patience):
            pass

    def _run_one(self, bell: threading.Lock) -> bool:
        """False if there is no job, and the thread is now listed as idle."""
        with self._lock:
            if not self._jobs:
                self._idle.append(bell)
                return False
            future, job = self._jobs.popleft()
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
        return True

    def _rest(self, bell: threading.Lock, patience: float) -> bool:
        """False if the thread is to end."""
        if bell.acquire(timeout=patience):
            return True
        with self._lock:
            if bell.acquire(blocking=False):
                return True
            self._idle.remove(bell)
            return False
