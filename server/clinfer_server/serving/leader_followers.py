"""Threads that take turns at a source of events, so that an event's thread can do the work that follows."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from clinfer_server.thread_pool import IDLE_SECONDS

log = logging.getLogger(__name__)

Job: TypeAlias = Callable[[], object]


class LeaderFollowers:
    """The leader handles events, in order. When it runs a job that may block, a follower takes over."""

    def __init__(self, handle_event: Callable[[], None], name: str) -> None:
        """`handle_event` waits for one."""
        self._handle_event = handle_event
        self._name = name
        self._leading = threading.Lock()
        self._followers: list[None] = []
        """An entry for each thread that waits to lead. A count would need a lock."""
        self._jobs: deque[Job] = deque()
        self._stopped = False

    def start(self) -> None:
        threading.Thread(target=self._work, name=self._name, daemon=True).start()

    def run_blocking(self, job: Job) -> None:
        """Only the leader may call this. The job starts once the event has been handled."""
        self._jobs.append(job)

    def stop(self) -> None:
        """Only the leader may call this."""
        self._stopped = True

    def _work(self) -> None:
        while self._follow():
            while not (self._jobs or self._stopped):
                _logging_failure(self._handle_event)
            if self._stopped:
                self._leading.release()
                return
            job = self._jobs.popleft()
            if not self._followers:
                try:
                    self.start()
                except RuntimeError as error:
                    log.warning("calls wait for a request to end: %s", error)
            self._leading.release()
            _logging_failure(job)
            del job  # an idle thread holds no tensors

    def _follow(self) -> bool:
        """Wait to become the leader. False if this thread is not needed: one follower is enough."""
        self._followers.append(None)
        is_leader = self._leading.acquire(timeout=IDLE_SECONDS if len(self._followers) > 1 else -1)
        self._followers.pop()
        # If the last follower has just given up, the leader may have counted on it.
        return is_leader or (not self._followers and self._follow())


def _logging_failure(job: Job) -> None:
    try:
        job()
    except Exception:
        log.exception("an event could not be handled")
