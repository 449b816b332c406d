"""A few threads for the local connections that crowd around a quick network.

With a thread each, they spend more time waking one another, for the network's queue and for Python's
global lock, than their requests take. A thread that answers many of them never has to sleep.
"""

import math
import select
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, Protocol, TypeVar

PATIENCE_SECONDS = 0.01
"""If no request is answered for this long, every connection goes back to its own thread. So an idle server
uses no CPU, and a request that turns out to be slow holds the others up only briefly."""

_ONE_FRAME = select.EPOLLIN | select.EPOLLONESHOT
_MOST_IN_TURN = 64
_GATHERING_SECONDS = 0.001


class Readable(Protocol):
    def fileno(self) -> int: ...


Member = TypeVar("Member", bound=Readable)


class Express(Generic[Member]):
    def __init__(
        self, answer: Callable[[Sequence[Member]], Sequence[bool]], together: int = 1, threads: int = 1
    ) -> None:
        """`answer` gets up to `together` members with something to read, and says which of them stay."""
        self._new_group = partial(_Group[Member], answer, together, threads)
        self._lock = threading.Lock()
        self._group: _Group[Member] | None = None

    def serve(self, member: Member) -> None:
        """Have the member's requests answered while they are quick. The calling thread sleeps meanwhile."""
        released = threading.Event()
        with self._lock:
            if not (self._group and self._group.add(member, released)):
                self._group = self._new_group(member, released)
        released.wait()


class _Group(Generic[Member]):
    def __init__(
        self,
        answer: Callable[[Sequence[Member]], Sequence[bool]],
        together: int,
        threads: int,
        first: Member,
        released: threading.Event,
    ) -> None:
        self._answer, self._together, self._threads = answer, together, threads
        self._lock = threading.Lock()
        self._readable = select.epoll()
        self._resting: dict[int, tuple[Member, threading.Event]] = {}
        """By descriptor: the members but for those that are away, being answered."""
        self._away = 0
        self._progress = 0
        """Answers and arrivals. Until a crowd has all arrived, a thread waits in the queue behind it."""
        self._dissolved = False
        self.add(first, released)
        self._workers: list[threading.Thread] = []
        try:
            self._workers += (_start(self._work) for _ in range(threads))
            _start(self._supervise)
        except RuntimeError:  # the system has no thread to give, and the member has its own
            self._dissolve()

    def add(self, member: Member, released: threading.Event) -> bool:
        with self._lock:
            if not self._dissolved:
                self._progress += 1
                self._resting[member.fileno()] = member, released
                self._readable.register(member, _ONE_FRAME)
            return not self._dissolved

    def _work(self) -> None:
        while not self._dissolved:
            if self._together == 1:
                for descriptor in self._poll(PATIENCE_SECONDS, _MOST_IN_TURN):
                    self._take_turn([descriptor])
            elif descriptors := self._gather():
                self._take_turn(descriptors)

    def _gather(self) -> list[int]:
        """While another thread keeps the device busy, wait for an even share of the members.

        Otherwise they split into ever smaller batches, each of which costs as many launches as a large one.
        """
        ready = self._poll(PATIENCE_SECONDS, self._share())
        while ready and self._away and not self._dissolved and (missing := self._share() - len(ready)) > 0:
            ready += self._poll(_GATHERING_SECONDS, missing)
        return ready

    def _share(self) -> int:
        with self._lock:  # or a member that is just leaving would count twice
            return max(1, min(self._together, math.ceil((len(self._resting) + self._away) / self._threads)))

    def _poll(self, seconds: float, most: int) -> list[int]:
        return [descriptor for descriptor, _ in self._readable.poll(seconds, most)]

    def _take_turn(self, descriptors: Sequence[int]) -> None:
        with self._lock:
            if self._dissolved:
                return
            taken = [self._resting.pop(descriptor) for descriptor in descriptors]
            self._away += len(taken)
        staying: Sequence[bool] = [False] * len(taken)
        try:
            staying = self._answer([member for member, _ in taken])
        finally:
            with self._lock:
                self._progress += 1
                self._away -= len(taken)
                for descriptor, (member, released), stays in zip(descriptors, taken, staying):  # noqa: B905
                    if stays and not self._dissolved:
                        self._resting[descriptor] = member, released
                        self._readable.modify(descriptor, _ONE_FRAME)
                    else:
                        self._readable.unregister(descriptor)
                        released.set()

    def _supervise(self) -> None:
        seen = -1
        while seen != self._progress:
            seen = self._progress
            time.sleep(PATIENCE_SECONDS)
        self._dissolve()

    def _dissolve(self) -> None:
        with self._lock:
            self._dissolved = True
            while self._resting:
                _, (_, released) = self._resting.popitem()
                released.set()
        for worker in self._workers:
            worker.join()
        self._readable.close()


def _start(job: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=job, name="clinfer-express", daemon=True)
    thread.start()
    return thread
