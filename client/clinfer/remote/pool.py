"""A connection pool for workloads, with deadlines, cancellation and reconnection.

A connection carries one request at a time. A thread takes an idle one, and sends and receives on it by
itself, so nothing is handed between threads. To cancel a request is to interrupt its connection, which the
server sees.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic, sleep
from typing import Protocol
from weakref import WeakValueDictionary

from clinfer.errors import CancelledError, DeadlineExceededError, Error, UnavailableError
from clinfer.remote.watchdog import Watchdog
from clinfer.runtime_api import Outputs
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire.fields import Buffer
from clinfer.wire.frames import ENQUEUE_WORKLOAD

_LONGEST_TIMEOUT = 1e9
_RETRY_PAUSES = (0, 0.05, 0.15, 0.3, 0.5)
"""Seconds. They add up to about what a load balancer needs to notice that a replica is gone."""
_lost_streams: WeakValueDictionary[str, set[str]] = WeakValueDictionary()
"""By address, the keys of streams that left a request unanswered, whichever client had them.

The server may not know yet, and could run that request after a later one.
"""


class Connection(Protocol):
    def exchange(self, request: Sequence[Buffer], method: int = ...) -> Buffer:
        """Raises OSError if the connection is lost: BrokenPipeError if the request never left."""

    def interrupt(self) -> None:
        """From another thread: make `exchange` fail."""

    def close(self) -> None: ...


class ConnectionPool:
    def __init__(
        self,
        address: str,
        open_connection: Callable[[float], Connection],
        check_usable: Callable[[], None],
        cancel_streams: Callable[[Sequence[str], float], None],
    ) -> None:
        """The callbacks' floats are deadlines. `check_usable` raises once the client is closed."""
        self._cancel_streams = cancel_streams
        self._address = address
        self._open_connection = open_connection
        self._check_usable = check_usable
        self._watchdog = Watchdog()
        self.idle: list[Connection] = []
        self.unanswered_writes: list[None] = []
        """An entry for each request that may still be writing shared memory. A count would need a lock."""
        self.lost_streams = _lost_streams.setdefault(address, set())

    def exchange(
        self,
        request: Sequence[Buffer],
        timeout: float | None,
        future: Future[Outputs] | None,
        repeatable: bool,
        method: int = ENQUEUE_WORKLOAD,
    ) -> Buffer:
        """If the server is lost, a request that is `repeatable`, or that never left, is tried again."""
        deadline = math.inf if timeout is None else deadline_after(timeout)
        retries = 0
        while True:
            try:
                return self._attempt(request, method, deadline, future, repeatable)
            except (OSError, UnavailableError) as error:
                self.after_loss(error, repeatable, last=retries == len(_RETRY_PAUSES))
            sleep(max(min(_RETRY_PAUSES[retries], deadline - monotonic()), 0))
            retries += 1

    def after_loss(self, error: Exception, repeatable: bool, *, last: bool = False) -> None:
        """Raises unless the request may be tried again."""
        self._check_usable()
        self.close_idle()  # they lead to the same server
        never_left = isinstance(error, BrokenPipeError | UnavailableError)
        if last or not (repeatable or never_left):
            raise UnavailableError(
                f"lost the connection to {self._address}: {error}. If the server was restarted, "
                "its networks and imports must be made again"
            ) from None

    def close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self.idle.pop().close()

    def _attempt(
        self,
        request: Sequence[Buffer],
        method: int,
        deadline: float,
        future: Future[Outputs] | None,
        repeatable: bool,
    ) -> Buffer:
        if self.lost_streams:
            self._cancel_streams(keys := list(self.lost_streams), deadline)
            self.lost_streams.difference_update(keys)
        try:
            connection = self.idle.pop()
        except IndexError:
            connection = None
        connection = connection or self._open_connection(
            deadline
        )  # outside `except`, so its errors have no false cause
        if not repeatable:
            self.unanswered_writes.append(None)
        try:
            if deadline == math.inf and future is None:
                reply = connection.exchange(request, method)
            else:
                reply = self._watched_exchange(connection, request, method, deadline, future)
        except Error as error:
            if not (repeatable or isinstance(error, CancelledError | DeadlineExceededError)):
                self.unanswered_writes.pop()
            self.idle.append(connection)  # one that was interrupted fails its next send, and is replaced then
            raise
        except BaseException:
            connection.close()  # a reply may still be on its way
            raise
        self.idle.append(connection)
        if not repeatable:
            self.unanswered_writes.pop()
        return reply

    def _watched_exchange(
        self,
        connection: Connection,
        request: Sequence[Buffer],
        method: int,
        deadline: float,
        future: Future[Outputs] | None,
    ) -> Buffer:
        if deadline != math.inf:
            request = with_deadline(request, deadline)
        timer = self._watchdog.arm(deadline, connection.interrupt)
        try:
            if future is not None:
                future.add_done_callback(lambda _: self._watchdog.fire(timer))
            return connection.exchange(request, method)
        except OSError:
            if future is not None and future.cancelled():
                raise CancelledError("the request was cancelled") from None
            if monotonic() >= deadline:
                raise DeadlineExceededError(f"{self._address} did not answer before the deadline") from None
            raise
        finally:
            self._watchdog.disarm(timer)


def deadline_after(timeout: float) -> float:
    return monotonic() + min(timeout, _LONGEST_TIMEOUT)


def with_deadline(request: Sequence[Buffer], deadline: float) -> Sequence[Buffer]:
    remaining = deadline - monotonic()
    if not remaining > 0:
        raise DeadlineExceededError("the deadline passed before the request was sent")
    # Whole milliseconds mostly repeat, and the server reads a repeated request faster.
    return [*request, pb.WorkloadRequest(timeout_us=math.ceil(remaining * 1e3) * 1000).SerializeToString()]
