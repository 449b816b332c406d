"""One thread for the local connections that crowd around a tiny network.

With a thread each, they spend more time waking one another, for the network's queue and for Python's
global lock, than their requests take. A single thread that answers them in turn never has to sleep.
"""

import select
import threading
import time
from typing import Protocol

PATIENCE_SECONDS = 0.01
"""If no request is answered for this long, every connection goes back to its own thread. So an idle server
uses no CPU, and a request that turns out to be slow holds the others up only briefly."""


class Member(Protocol):
    def fileno(self) -> int: ...

    def answer_if_quick(self) -> bool:
        """Called when there is something to read. False if the member's own thread should take over."""


class Express:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._group: _Group | None = None

    def serve(self, member: Member) -> None:
        """Have the member's requests answered while they are quick. The calling thread sleeps meanwhile."""
        released = threading.Event()
        with self._lock:
            if not (self._group and self._group.add(member, released)):
                self._group = _Group(member, released)
        released.wait()


class _Group:
    def __init__(self, first: Member, released: threading.Event) -> None:
        self._lock = threading.Lock()
        self._readable = select.epoll()
        self._resting: dict[int, tuple[Member, threading.Event]] = {}
        """By descriptor: the members but for the one that is being answered."""
        self._progress = 0
        """Answers and arrivals. Until a crowd has all arrived, the thread waits in the queue behind it."""
        self._dissolved = False
        self.add(first, released)
        for job in (self._answer, self._supervise):
            threading.Thread(target=job, name="clinfer-express", daemon=True).start()

    def add(self, member: Member, released: threading.Event) -> bool:
        with self._lock:
            if not self._dissolved:
                self._progress += 1
                self._resting[member.fileno()] = member, released
                self._readable.register(member, select.EPOLLIN)
            return not self._dissolved

    def _answer(self) -> None:
        with self._readable:
            while not self._dissolved:
                for descriptor, _ in self._readable.poll(PATIENCE_SECONDS, 64):
                    with self._lock:
                        if self._dissolved:
                            return
                        member, released = self._resting.pop(descriptor)
                    stays = member.answer_if_quick()
                    with self._lock:
                        self._progress += 1
                        if stays and not self._dissolved:
                            self._resting[descriptor] = member, released
                        else:
                            self._readable.unregister(descriptor)
                            released.set()

    def _supervise(self) -> None:
        seen = -1
        while seen != self._progress:
            seen = self._progress
            time.sleep(PATIENCE_SECONDS)
        with self._lock:
            self._dissolved = True
            while self._resting:
                _, (_, released) = self._resting.popitem()
                released.set()
