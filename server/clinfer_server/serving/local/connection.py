"""A connection to the local socket in the event loop: one frame in, then one reply out."""

import ctypes
import math
import os
import select
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import NamedTuple, Protocol

from clinfer.errors import Error, InvalidArgumentError, ResourceExhaustedError
from clinfer.wire import frames, status
from clinfer.wire.fields import Buffer
from clinfer_server.runtime import RequestBytes
from clinfer_server.serving.admission import Permit, hang_up
from clinfer_server.serving.failures import public
from clinfer_server.serving.handler import WorkloadHandler
from clinfer_server.serving.local.event_loop import EventLoop, Task
from clinfer_server.serving.local.frame_reader import FrameReader

_SEND_NOW = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
_MOST_PIECES = os.sysconf("SC_IOV_MAX")

# Unlike Python's own, these calls keep the GIL, which a busy server would be slow to get back.
_libc = ctypes.PyDLL(None)
_poll: Callable[[object, int, int], int] = _libc.poll
_send_bytes: Callable[[int, Buffer, int, int], int] = _libc.send


class Session(Protocol):
    """What a connection's frames mean, workloads apart. Both methods may wait."""

    def control(self, method: int, body: Buffer, descriptors: Sequence[int]) -> bytes: ...

    def end(self) -> None:
        """Called once, when no request of the connection is in flight."""


class _BlockingTask(NamedTuple):
    run: Callable[[], Task | None]
    expected_seconds: float = math.inf
    can_suspend: bool = False


class LocalConnection:
    def __init__(
        self,
        sock: socket.socket,
        permit: Permit,
        session: Session,
        handler: WorkloadHandler,
        loop: EventLoop,
        request_bytes: RequestBytes,
    ) -> None:
        self._socket, self._descriptor, self._permit = sock, sock.fileno(), permit
        self._session, self._handler, self._loop = session, handler, loop
        self._frames = FrameReader(sock, request_bytes, permit.caller)
        self._hang_up = (ctypes.c_int * 2)(self._descriptor, 0)
        """A `struct pollfd` that asks for no event. A hang-up is always reported."""
        self._lock = threading.Lock()
        self._is_busy = False
        """From a frame's last byte to its reply's. Meanwhile the socket is neither read nor closed."""
        self._unsent: Sequence[Buffer] = ()
        self._events = 0
        """What the event loop watches the socket for."""

    def await_frame(self) -> None:
        with self._lock:
            self._is_busy, self._unsent = False, ()
            if self._events != select.EPOLLIN:
                self._watch(select.EPOLLIN)

    def _watch(self, events: int) -> None:
        """With the lock held."""
        if events and self._events:
            self._loop.modify(self._descriptor, events)
        elif events:
            self._loop.add(self._descriptor, self._on_event, events)
        elif self._events:
            self._loop.remove(self._descriptor)
        self._events = events

    def _on_event(self) -> Task | None:
        if self._is_busy:
            with self._lock:
                if self._is_busy and not self._unsent:  # a hang-up or an early frame, which has to wait
                    self._watch(0)
            if self._unsent:
                self._send(self._unsent)
            return None
        try:
            if not (frame := self._frames.read()):
                return None
        except BlockingIOError:
            return None
        except ResourceExhaustedError as error:
            self._is_busy = True
            self._frames.close_descriptors()
            self._respond(error)
            return None
        except (OSError, MemoryError) as error:
            with self._lock:
                self._watch(0)
            return _BlockingTask(partial(self._end, error.with_traceback(None)))
        self._is_busy, permit = True, self._permit
        permit.last_active = arrived = monotonic()
        method, body = frame
        if method != frames.ENQUEUE_WORKLOAD:
            return _BlockingTask(partial(self._control, method, body))
        if self._frames.descriptors:
            self._frames.close_descriptors()
        return self._handler.submit(body, arrived, math.inf, self._has_hung_up, permit.caller, self._respond)

    def _control(self, method: int, body: Buffer) -> None:
        reply: list[Buffer] | Error
        try:
            reply = [self._session.control(method, body, self._frames.descriptors)]
        except Exception as exception:
            reply = public(exception)
        self._frames.close_descriptors()
        self._respond(reply)

    def _has_hung_up(self) -> bool:
        """That is how a client cancels."""
        return _poll(self._hang_up, 1, 0) > 0

    def _respond(self, reply: list[Buffer] | Error) -> None:
        pieces = frames.pieces(frames.OK, reply) if isinstance(reply, list) else error_frame(reply)
        self._loop.before_reply()
        if len(pieces) > 1:
            self._send(pieces)
        elif (sent := _send_bytes(self._descriptor, pieces[0], size := len(pieces[0]), _SEND_NOW)) == size:
            self.await_frame()
        else:
            self._send(_after(pieces, max(sent, 0)))

    def _send(self, pieces: Sequence[Buffer]) -> None:
        """What the socket has no room for is sent by the event loop, when it has."""
        try:
            pieces = _after(pieces, self._socket.sendmsg(pieces[:_MOST_PIECES], (), _SEND_NOW))
        except BlockingIOError:
            pass
        except OSError:
            hang_up(self._socket)
            pieces = ()
        if not pieces:
            self.await_frame()
            return
        with self._lock:
            self._unsent = pieces
            if self._events != select.EPOLLOUT:
                self._watch(select.EPOLLOUT)

    def _end(self, cause: OSError | MemoryError) -> None:
        self._frames.close()
        if isinstance(cause, ConnectionAbortedError | MemoryError):
            error = public(cause) if isinstance(cause, MemoryError) else InvalidArgumentError(str(cause))
            with suppress(OSError):
                self._socket.send(*error_frame(error), _SEND_NOW)
        self._session.end()


def error_frame(error: Error) -> tuple[bytes]:
    described = status.to_proto(error)
    body = described.SerializeToString()
    return (frames.HEADER.pack(len(body), described.code) + body,)


def _after(pieces: Sequence[Buffer], count: int) -> Sequence[Buffer]:
    """What is left of them after that many bytes."""
    for index, piece in enumerate(pieces):
        if count < len(piece):
            return [memoryview(piece)[count:], *pieces[index + 1 :]]
        count -= len(piece)
    return ()
