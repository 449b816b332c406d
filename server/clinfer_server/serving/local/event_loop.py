"""An epoll event loop that serves the local connections of a busy network whose requests are quick.

With a thread each, connections spend more time waking one another, for the network's queue and for the GIL,
than their requests take. A thread that answers many of them never has to sleep.
"""

import math
import select
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, Protocol, TypeVar

STALL_SECONDS = 0.01
"""If no request is answered for this long, every connection goes back to its own thread. So an idle server
uses no CPU, and a request that turns out to be slow holds the others up only briefly."""

_ONE_FRAME = select.EPOLLIN | select.EPOLLONESHOT
_MOST_PER_POLL = 64
_GATHERING_SECONDS = 0.001


class Readable(Protocol):
    def fileno(self) -> int: ...


Source = TypeVar("Source", bound=Readable)


class EventLoop(Generic[Source]):
    def __init__(
        self, answer: Callable[[Sequence[Source]], Sequence[bool]], max_batch: int = 1, threads: int = 1
    ) -> None:
        """`answer` gets up to `max_batch` readable connections, and says which stay in the loop."""
        self._new_poller = partial(_Poller[Source], answer, max_batch, threads)
        self._lock = threading.Lock()
        self._poller: _Poller[Source] | None = None

    def serve(self, connection: Source) -> None:
        """Lend the connection to the loop, and sleep until the loop gives it back."""
        released = threading.Event()
        with self._lock:
            if not (self._poller and self._poller.add(connection, released)):
                self._poller = self._new_poller(connection, released)
        released.wait()


class _Poller(Generic[Source]):
    def __init__(
        self,
        answer: Callable[[Sequence[Source]], Sequence[bool]],
        max_batch: int,
        threads: int,
        first: Source,
        released: threading.Event,
    ) -> None:
        self._answer, self._max_batch, self._threads = answer, max_batch, threads
        self._lock = threading.Lock()
        self._readable = select.epoll()
        self._idle: dict[int, tuple[Source, threading.Event]] = {}
        """The connections that are not being answered, by descriptor."""
        self._busy = 0
        self._progress = 0
        """Counts answers and new connections. The latter too, since the loop may be queued behind them."""
        self._stopped = False
        self.add(first, released)
        self._pool: list[threading.Thread] = []
        try:
            self._pool += (_start(self._work) for _ in range(threads))
            _start(self._supervise)
        except RuntimeError:  # the system has no thread to give, so the connection goes back to its own
            self._stop()

    def add(self, connection: Source, released: threading.Event) -> bool:
        with self._lock:
            if not self._stopped:
                self._progress += 1
                self._idle[connection.fileno()] = connection, released
                self._readable.register(connection, _ONE_FRAME)
            return not self._stopped

    def _work(self) -> None:
        while not self._stopped:
            if self._max_batch == 1:
                for descriptor in self._poll(STALL_SECONDS, _MOST_PER_POLL):
                    self._dispatch([descriptor])
            elif descriptors := self._gather():
                self._dispatch(descriptors)

    def _gather(self) -> list[int]:
        """While another thread keeps the device busy, wait for an even share of the connections.

        Otherwise they split into ever smaller batches, each of which costs as many launches as a large one.
        """
        ready = self._poll(STALL_SECONDS, self._share())
        while ready and self._busy and not self._stopped and (missing := self._share() - len(ready)) > 0:
            ready += self._poll(_GATHERING_SECONDS, missing)
        return ready

    def _share(self) -> int:
        with self._lock:  # or a connection that is just leaving would count twice
            return max(1, min(self._max_batch, math.ceil((len(self._idle) + self._busy) / self._threads)))

    def _poll(self, seconds: float, most: int) -> list[int]:
        return [descriptor for descriptor, _ in self._readable.poll(seconds, most)]

    def _dispatch(self, descriptors: Sequence[int]) -> None:
        with self._lock:
            if self._stopped:
                return
            taken = [self._idle.pop(descriptor) for descriptor in descriptors]
            self._busy += len(taken)
        staying: Sequence[bool] = [False] * len(taken)
        try:
            staying = self._answer([connection for connection, _ in taken])
        finally:
            with self._lock:
                self._progress += 1
                self._busy -= len(taken)
                for descriptor, (connection, released), stays in zip(descriptors, taken, staying):  # noqa: B905
                    if stays and not self._stopped:
                        self._idle[descriptor] = connection, released
                        self._readable.modify(descriptor, _ONE_FRAME)
                    else:
                        self._readable.unregister(descriptor)
                        released.set()

    def _supervise(self) -> None:
        seen = -1
        while seen != self._progress:
            seen = self._progress
            time.sleep(STALL_SECONDS)
        self._stop()

    def _stop(self) -> None:
        with self._lock:
            self._stopped = True
            while self._idle:
                _, (_, released) = self._idle.popitem()
                released.set()
        for thread in self._pool:
            thread.join()
        self._readable.close()


def _start(job: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=job, name="clinfer-event-loop", daemon=True)
    thread.start()
    return thread
