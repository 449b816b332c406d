"""A connection to the local socket in the event loop: one frame in, then one reply out."""

import array
import ctypes
import math
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import NamedTuple, Protocol

from clinfer.errors import Error, InvalidArgumentError, ResourceExhaustedError
from clinfer.wire import frames, status
from clinfer.wire.fields import MAX_MESSAGE_BYTES, Buffer
from clinfer_server.runtime import RequestBytes
from clinfer_server.serving.admission import Permit, hang_up
from clinfer_server.serving.failures import public
from clinfer_server.serving.handler import WorkloadHandler
from clinfer_server.serving.local.event_loop import EventLoop, Task

_HEADER = frames.HEADER.size
_FIRST_READ = _HEADER + 8 * frames.FIRST_READ
"""What a client sends in one piece."""
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(frames.MAX_DESCRIPTORS * array.array("i").itemsize)
_RECEIVE_NOW = int(socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT)
_SEND_NOW = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
_MOST_PIECES = os.sysconf("SC_IOV_MAX")

# Unlike Python's own, these calls keep the GIL, which a busy server would be slow to get back.
_libc = ctypes.PyDLL(None)
_poll: Callable[[object, int, int], int] = _libc.poll
_send: Callable[[int, Buffer, int, int], int] = _libc.send


class Session(Protocol):
    """What a connection's frames mean, workloads apart. Both methods may wait."""

    def control(self, method: int, body: Buffer, descriptors: Sequence[int]) -> bytes: ...

    def end(self) -> None:
        """Called once, when no request of the connection is in flight."""


class _BlockingTask(NamedTuple):
    run: Callable[[], Task | None]
    expected_seconds: float = math.inf


class LocalConnection:
    def __init__(
        self,
        sock: socket.socket,
        permit: Permit,
        session: Session,
        handler: WorkloadHandler,
        loop: EventLoop,
        threads: Executor,
        request_bytes: RequestBytes,
    ) -> None:
        self._socket, self._descriptor, self._permit = sock, sock.fileno(), permit
        self._session, self._handler, self._loop, self._threads = session, handler, loop, threads
        self._request_bytes = request_bytes
        self._hang_up = (ctypes.c_int * 2)(self._descriptor, 0)
        """A `struct pollfd` that asks for no event. A hang-up is always reported."""
        self._lock = threading.Lock()
        self._is_busy = False
        """From a frame's first byte to its reply's last. Meanwhile the socket is neither read nor closed."""
        self._is_polled = False

    def await_frame(self) -> None:
        with self._lock:
            self._is_busy = False
            if not self._is_polled:
                self._is_polled = True
                self._loop.add(self._descriptor, self._read)

    def _read(self) -> Task | None:
        if self._is_busy and self._stop_polling():
            return None
        try:
            start, ancillary, _, _ = self._socket.recvmsg(_FIRST_READ, _DESCRIPTOR_SPACE, _RECEIVE_NOW)
        except BlockingIOError:
            return None
        except (OSError, MemoryError):
            start, ancillary = b"", []
        self._is_busy = True
        size = len(start) - _HEADER
        if (
            size >= 0
            and not ancillary
            and frames.HEADER.unpack_from(start) == (size, frames.ENQUEUE_WORKLOAD)
        ):
            return self._submit(start[_HEADER:])
        self._stop_polling()
        descriptors = array.array("i", b"".join(data for _, _, data in ancillary))
        return _BlockingTask(partial(self._receive_rest, start, descriptors))

    def _stop_polling(self) -> bool:
        """Until the reply has gone out. False if it has already."""
        with self._lock:
            if self._is_busy:
                self._is_polled = False
                self._loop.remove(self._descriptor)
            return self._is_busy

    def _receive_rest(self, start: bytes, descriptors: Sequence[int]) -> Task | None:
        """For a frame that is long, is not a workload, or is the connection's end."""
        try:
            with _closing(descriptors):
                try:
                    method, body = self._finish_receiving(start)
                except (OSError, MemoryError) as error:
                    self._end(error)
                    return None
                self._permit.last_active = monotonic()
                if method == frames.ENQUEUE_WORKLOAD:
                    return self._submit(body)
                reply = self._session.control(method, body, descriptors)
        except Exception as exception:
            self._respond(public(exception))
        else:
            self._respond([reply])
        return None

    def _finish_receiving(self, start: bytes) -> tuple[int, Buffer]:
        """A long frame counts towards the bytes in flight before it takes any memory."""
        if len(start) < _HEADER:
            start += self._socket.recv(_HEADER - len(start), socket.MSG_WAITALL)
        size = frames.HEADER.unpack_from(start)[0] if len(start) >= _HEADER else 0
        if not _FIRST_READ < size <= MAX_MESSAGE_BYTES:
            return frames.finish_receiving(self._socket, start)
        try:
            self._request_bytes.acquire(self._permit.caller, size)
        except ResourceExhaustedError:
            _discard(self._socket, _HEADER + size - len(start))
            raise
        try:
            return frames.finish_receiving(self._socket, start)
        finally:
            self._request_bytes.release(self._permit.caller, size)

    def _submit(self, body: Buffer) -> Task | None:
        permit = self._permit
        permit.last_active = arrived = monotonic()
        return self._handler.submit(body, arrived, math.inf, self._has_hung_up, permit.caller, self._respond)

    def _has_hung_up(self) -> bool:
        """That is how a client cancels."""
        return _poll(self._hang_up, 1, 0) > 0

    def _respond(self, reply: list[Buffer] | Error) -> None:
        """Sends what the socket has room for. A caller that is slow to read holds up only another thread."""
        pieces = frames.pieces(frames.OK, reply) if isinstance(reply, list) else error_frame(reply)
        if len(pieces) == 1:
            size = len(pieces[0])
            sent = _send(self._descriptor, pieces[0], size, _SEND_NOW)
        else:
            size, sent = sum(map(len, pieces)), 0
            with suppress(OSError):
                sent = self._socket.sendmsg(pieces[:_MOST_PIECES], (), _SEND_NOW)
        if sent == size:
            self.await_frame()
        else:
            self._threads.submit(self._send_rest, pieces, max(sent, 0))

    def _send_rest(self, pieces: Sequence[Buffer], sent: int) -> None:
        try:
            for piece in pieces:
                if sent < len(piece):
                    self._socket.sendall(memoryview(piece)[sent:], socket.MSG_NOSIGNAL)
                sent = max(sent - len(piece), 0)
        except OSError:
            hang_up(self._socket)
        self.await_frame()

    def _end(self, cause: OSError | MemoryError) -> None:
        """After a frame that breaks the rules, or that has no memory, the next one cannot be found."""
        with suppress(OSError):
            if isinstance(cause, ConnectionAbortedError):
                self._socket.sendall(*error_frame(InvalidArgumentError(str(cause))), _SEND_NOW)
            elif isinstance(cause, MemoryError):
                self._socket.sendall(*error_frame(public(cause)), _SEND_NOW)
        self._session.end()


def error_frame(error: Error) -> tuple[bytes]:
    described = status.to_proto(error)
    body = described.SerializeToString()
    return (frames.HEADER.pack(len(body), described.code) + body,)


@contextmanager
def _closing(descriptors: Sequence[int]) -> Iterator[None]:
    try:
        yield
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _discard(sock: socket.socket, size: int) -> None:
    while size and (count := len(sock.recv(min(size, 1 << 20)))):
        size -= count
