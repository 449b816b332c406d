"""Reads a local connection's frames without waiting, however they are cut up."""

import array
import os
import socket
from collections.abc import Hashable

from clinfer.errors import ResourceExhaustedError
from clinfer.wire import frames
from clinfer.wire.alignment import aligned_bytes
from clinfer.wire.fields import Buffer
from clinfer_server.runtime import RequestBytes

_HEADER = frames.HEADER.size
_FIRST_READ = _HEADER + 8 * frames.FIRST_READ
"""What a client sends in one piece."""
_LONGEST_READ = 1 << 20
"""The other connections wait meanwhile."""
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(frames.MAX_DESCRIPTORS * array.array("i").itemsize)
_NOW = int(socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT)


class FrameReader:
    def __init__(self, sock: socket.socket, request_bytes: RequestBytes, caller: Hashable) -> None:
        self._socket, self._request_bytes, self._caller = sock, request_bytes, caller
        self.descriptors = array.array("i")
        """Those that came with the frame."""
        self._start = b""
        """Part of a header."""
        self._method = self._missing = 0
        self._body: memoryview | ResourceExhaustedError | None = None
        """Of a long frame, or why it is skipped. It counts towards the bytes in flight from the start."""

    def read(self) -> tuple[int, Buffer] | None:
        """A frame's method and body, once it is whole.

        Raises BlockingIOError if nothing has come, and ResourceExhaustedError at the end of a frame that had
        no room. After any other OSError, or a MemoryError, the next frame cannot be found.
        """
        if self._missing:
            return self._read_body()
        start, ancillary, _, _ = self._socket.recvmsg(_FIRST_READ, _DESCRIPTOR_SPACE, _NOW)
        for _, _, data in ancillary:
            self.descriptors.frombytes(data)
        if not start:
            raise ConnectionResetError("the connection was closed")
        if self._start:
            start, self._start = self._start + start, b""
        if (received := len(start) - _HEADER) < 0:
            self._start = start
            return None
        size, method = frames.HEADER.unpack_from(start)
        if received == size:
            return method, start[_HEADER:]
        frames.check_partial(size, received)
        self._method, self._missing = method, size - received
        self._begin_body(size, start[_HEADER:])
        return self._read_body()

    def close_descriptors(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())

    def close(self) -> None:
        self.close_descriptors()
        self._take_body()

    def _begin_body(self, size: int, start: bytes) -> None:
        body = aligned_bytes(size).data  # its pages cost nothing until they are written
        try:
            self._request_bytes.acquire(self._caller, size)
        except ResourceExhaustedError as error:
            self._body = error.with_traceback(None)
        else:
            body[: len(start)] = start
            self._body = body

    def _read_body(self) -> tuple[int, Buffer] | None:
        most = min(self._missing, _LONGEST_READ)
        if isinstance(self._body, memoryview):
            count = self._socket.recv_into(self._body[-self._missing :], most, _NOW)
        else:
            count = len(self._socket.recv(most, _NOW))
        if not count:
            raise ConnectionResetError("the connection was closed in the middle of a frame")
        self._missing -= count
        if self._missing:
            return None
        if isinstance(body := self._take_body(), memoryview):
            return self._method, body
        raise ResourceExhaustedError(str(body))

    def _take_body(self) -> memoryview | ResourceExhaustedError | None:
        body, self._body = self._body, None
        if isinstance(body, memoryview):
            self._request_bytes.release(self._caller, len(body))
        return body
