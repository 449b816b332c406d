"""Threads that take turns at a source of events, so that an event's thread can do the work that follows."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeAlias

from clinfer_server.thread_pool import IDLE_SECONDS

log = logging.getLogger(__name__)

Job: TypeAlias = Callable[[], object]

_QUICK_SECONDS = 300e-6
"""Events wait for a shorter job, which spares waking a thread."""
_STALL_SECONDS = 0.01


class LeaderFollowers:
    """The leader handles events, in order, and runs their jobs. During a slow job a follower takes over.

    The local socket's event loop wakes its follower only if an event comes. That needs a descriptor to poll,
    which gRPC's queue lacks.
    """

    def __init__(self, handle_event: Callable[[], None], name: str) -> None:
        """`handle_event` waits for one."""
        self._handle_event = handle_event
        self._name = name
        self._leading = threading.Lock()
        """Held by the leader, except during a job."""
        self._next_in_line = threading.Lock()
        self._followers: list[None] = []
        """An entry for each thread that waits to lead. A count would need a lock."""
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._is_timed = False
        """Whether the next in line wakes now and then, in case a quick job has stalled."""
        self._jobs: deque[tuple[Job, float]] = deque()
        self._started_jobs = 0
        self._stopped = False

    def start(self) -> None:
        threading.Thread(target=self._work, name=self._name, daemon=True).start()

    def run_blocking(self, job: Job, expected_seconds: float) -> None:
        """Only the leader may call this. The job starts once the event has been handled."""
        self._jobs.append((job, expected_seconds))

    def stop(self) -> None:
        """Only the leader may call this."""
        self._stopped = True

    def _work(self) -> None:
        while not self._stopped and self._follow():
            while self._lead_once():
                pass

    def _lead_once(self) -> bool:
        """Handle events up to a job, and run that. False if this thread leads no longer."""
        while not (self._jobs or self._stopped):
            _logging_failure(self._handle_event)
        if self._stopped:
            self._leading.release()
            self._wake_ups.put(None)
            return False
        job, expected_seconds = self._jobs.popleft()
        self._started_jobs += 1
        self._leading.release()
        if not self._followers:
            try:
                self.start()
            except RuntimeError as error:
                log.warning("calls wait for a request to end: %s", error)
        elif expected_seconds > _QUICK_SECONDS or not self._is_timed:
            self._wake_ups.put(None)
        _logging_failure(job)
        del job  # any traceback from an earlier event refers to this frame, and would keep the request
        return self._leading.acquire(blocking=False)

    def _follow(self) -> bool:
        """Wait to become the leader. False if this thread is not needed: one follower is enough."""
        self._followers.append(None)
        if not self._next_in_line.acquire(timeout=IDLE_SECONDS):
            self._followers.pop()
            return not self._followers and self._follow()  # the leader may have counted on this one
        seen = -1
        while True:
            self._is_timed, seen = seen != self._started_jobs, self._started_jobs
            if self._leading.acquire(blocking=False):
                break
            with suppress(Empty):
                self._wake_ups.get(timeout=_STALL_SECONDS if self._is_timed else None)
        self._followers.pop()
        self._next_in_line.release()
        return True


def _logging_failure(job: Job) -> None:
    try:
        job()
    except Exception:
        log.exception("an event could not be handled")
