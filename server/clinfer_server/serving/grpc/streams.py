"""Streams of workloads: many requests on one call, each with its own reply or error. None has a thread."""

import threading
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from clinfer.errors import CancelledError, Error, UnavailableError
from clinfer.wire import fragments
from clinfer.wire.fields import Buffer
from clinfer.wire.streams import KEY_METADATA
from clinfer_server.serving.failures import public
from clinfer_server.serving.grpc.call import ServerCall
from clinfer_server.serving.grpc.workloads import Head, Read, Workloads
from clinfer_server.serving.workload import Result

if TYPE_CHECKING:
    from clinfer_server.runtime import RunSlot

MAX_IN_FLIGHT = 64
"""Past this, a stream is not read until a reply has gone out."""
MAX_READ_AHEAD = 128
"""Ordered streams overlap their requests only while the server has fewer than this of them.

Their clients send without limit and rely on flow control, so they must not overflow a network's queue.
"""
_READ_AHEAD_BYTES = 64 << 20


@dataclass(slots=True, eq=False)
class _Exchange:
    """A request that was taken, until its reply has gone out."""

    size: int
    """Of the request, and then of the reply."""
    pieces: Iterator[bytes] | None = None
    """What is still to send of the reply, once there is one."""


class Streams:
    """The streams that are open in one front end."""

    def __init__(self, workloads: Workloads, read_ahead: int) -> None:
        self.workloads = workloads
        self.read_ahead = read_ahead
        self.ordered: set[_Exchange] = set()
        """The requests of ordered streams that are with the engine."""
        self._open: set[_Stream] = set()
        self._is_draining = False

    def serve(self, read: Read, transport: str, call: ServerCall, *, ordered: bool = False) -> None:
        """If `ordered`, replies keep the order of their requests."""
        stream = _Stream(self, read, transport, call, ordered)
        self._open.add(stream)
        call.on_end(partial(self._open.discard, stream))
        if self._is_draining:
            stream.drain()
        stream.start()

    def cancel(self, keys: Collection[str]) -> None:
        wanted = set(keys)
        for stream in self._open.copy():
            if stream.origin.stream_key in wanted:
                stream.call.cancel()

    def drain(self) -> None:
        self._is_draining = True
        for stream in self._open.copy():
            stream.drain()


class _Stream:
    def __init__(self, streams: Streams, read: Read, transport: str, call: ServerCall, ordered: bool) -> None:
        self.call = call
        self.origin = streams.workloads.origin(transport, call, dict(call.metadata).get(KEY_METADATA))
        self._streams, self._workloads = streams, streams.workloads
        self._read, self._is_ordered = read, ordered
        self._is_fragmented = fragments.METADATA in call.metadata
        self._joiner = fragments.Joiner()
        self._arrived_bytes = 0
        """Of the message that is arriving."""
        self._lock = threading.RLock()
        self._in_flight = 0
        self._outbox: deque[_Exchange] = deque()
        """In the order of their replies. An ordered stream's take their places as they arrive."""
        self._awaited: _Exchange | None = None
        """A request that must be answered before the next is read."""
        self._is_reading = self._is_sending = self._is_ending = self._is_finished = False
        self._status: Error | None = None

    def start(self) -> None:
        self.call.on_end(self._on_end)
        with self._lock:
            self._go_on()

    def drain(self) -> None:
        self._end(UnavailableError("the server is stopping"))

    def _end(self, status: Error | None) -> None:
        """Take no more requests, and end the call once those that were taken are answered."""
        with self._lock:
            if not self._is_ending:
                self._is_ending, self._status = True, status
                self._go_on()

    def _on_end(self) -> None:
        if self._in_flight:
            self._workloads.submitter.cancel(self.call)

    def _on_message(self, message: bytes | None) -> None:
        try:
            if message is None:
                self._joiner.check_complete()
                self._end(None)
                return
            self.call.touch()
            self._arrived_bytes += len(message)
            self._workloads.held.add(self.call, len(message))
            whole = self._joiner.add(message)
        except Exception as exception:
            self._end(public(exception))
            return
        if whole is None:
            self.call.receive(self._on_message)
        else:
            self._workloads.take(whole, self._submit)

    def _submit(self, message: Buffer, arrived: float) -> "RunSlot | None":
        workload, head = self._read(message)
        exchange, self._arrived_bytes = _Exchange(self._arrived_bytes), 0
        with self._lock:
            if self._is_ending:
                return None
            self._in_flight += 1
            if self._is_ordered:
                self._outbox.append(exchange)
                self._streams.ordered.add(exchange)
            if not head.overlaps:
                self._awaited = exchange
        slot = self._workloads.submitter.submit(
            workload, self.origin, arrived, self.call, partial(self._answer, exchange, head)
        )
        with self._lock:
            self._is_reading = False
            self._go_on()
        return slot

    def _answer(self, exchange: _Exchange, head: Head, outcome: Result | Error) -> None:
        self._streams.ordered.discard(exchange)
        if isinstance(outcome, CancelledError):  # its key was cancelled, if the call has not ended already
            self.call.cancel()
            return
        try:
            reply = head.streamed(outcome)
            pieces = iter(fragments.cut(reply) if self._is_fragmented else [b"".join(reply)])
        except Exception as exception:
            reply, pieces = [], iter(())
            self._end(public(exception))
        size = sum(map(len, reply))
        self._workloads.held.add(self.call, size - exchange.size)
        with self._lock:
            exchange.size, exchange.pieces = size, pieces
            if not self._is_ordered:
                self._outbox.append(exchange)
            self._go_on()

    def _on_sent(self) -> None:
        with self._lock:
            self._is_sending = False
            self._go_on()

    def _go_on(self) -> None:
        """With the lock held: start whatever can start now."""
        if self._outbox and not self._is_sending:
            self._send()
        if not self._is_ending:
            if not (self._is_reading or self._awaited) and self._has_room():
                self._is_reading = True
                self.call.receive(self._on_message)
        elif not (self._in_flight or self._is_finished):
            self._is_finished = True
            self.call.finish(self._status)

    def _send(self) -> None:
        while self._outbox and (pieces := self._outbox[0].pieces):
            try:
                if (piece := next(pieces, None)) is not None:
                    self._is_sending = True
                    self.call.send(piece, self._on_sent)
                    return
            except MemoryError as error:  # or the caller would wait for this reply for ever
                self.call.cancel(public(error))
                return
            exchange = self._outbox.popleft()
            self._in_flight -= 1
            self._workloads.held.add(self.call, -exchange.size)
            if self._awaited is exchange:
                self._awaited = None

    def _has_room(self) -> bool:
        if self._is_ordered and self._in_flight:
            if len(self._streams.ordered) >= self._streams.read_ahead:
                return False
            if sum([exchange.size for exchange in self._outbox]) >= _READ_AHEAD_BYTES:
                return False
        return self._in_flight < MAX_IN_FLIGHT
