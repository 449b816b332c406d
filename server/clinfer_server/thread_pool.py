"""An elastic thread pool that has a thread for each job, and shrinks to one when idle.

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


class ThreadPool(Executor):
    def __init__(self) -> None:
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._idle: list[threading.Lock] = []
        """The lock that each idle thread sleeps on. They wake last in, first out, so the rest can end."""
        self._lock = threading.Lock()
        self._is_shut_down = False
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
            log.warning("a job waits for another to end: %s", error)
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Idle threads end, and the others after their jobs. It waits for none."""
        with self._lock:
            self._is_shut_down = True
            while self._idle:
                self._idle.pop().release()

    def _start(self, idle_seconds: float) -> None:
        threading.Thread(target=self._work, args=(idle_seconds,), name="clinfer-pool", daemon=True).start()

    def _work(self, idle_seconds: float) -> None:
        wake_up = threading.Lock()
        wake_up.acquire()
        while self._run_one(wake_up) or self._sleep(wake_up, idle_seconds):
            pass

    def _run_one(self, wake_up: threading.Lock) -> bool:
        """False if there is no job, and the thread is now listed as idle."""
        with self._lock:
            if not self._jobs:
                self._idle.append(wake_up)
                return False
            future, job = self._jobs.popleft()
        try:
            future.set_result(job())
        except Exception as error:
            log.exception("a job failed")  # few have anyone to read their future
            future.set_exception(error)
        return True

    def _sleep(self, wake_up: threading.Lock, idle_seconds: float) -> bool:
        """False if the thread is to end."""
        if wake_up.acquire(timeout=0 if self._is_shut_down else idle_seconds):
            return True
        with self._lock:
            if wake_up.acquire(blocking=False):
                return True
            self._idle.remove(wake_up)
            return False
