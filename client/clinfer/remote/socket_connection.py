"""A workload connection over the local socket."""

import asyncio
import os
import select
import socket
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from clinfer import fast_paths
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import frames, status
from clinfer.wire.alignment import aligned_bytes
from clinfer.wire.fields import Buffer, parse

POLLED_SECONDS = 0.002
_EARLY_SECONDS = 0.0004
_LONG_SECONDS = 0.02
_EMPTY_REPLY = frames.HEADER.pack(0, frames.OK)
"""What a binding's run gets."""


class SocketConnection:
    def __init__(self, server: pb.ServerInfo, token: str | None, timeout: float) -> None:
        self._spins = fast_paths.enabled().spinning and server.device_kind == "gpu"
        self._socket = socket.socket(socket.AF_UNIX)
        self._close = weakref.finalize(self, self._socket.close)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, frames.SEND_BUFFER_BYTES)
        self._socket.settimeout(timeout)
        self._socket.connect(server.socket_path)
        self._last_wait = _LONG_SECONDS
        self._inbox = memoryview(bytearray(frames.FIRST_READ))  # `recv` would allocate one each time
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        greeting = frames.MAGIC + server.instance
        if not (heard := self._socket.recv(len(greeting))):
            raise ConnectionResetError("the server is stopping, or at its limit of connections")
        if heard != greeting:  # nothing is sent to a stranger
            raise ConnectionRefusedError("another program answers there")
        if token:
            self.exchange([token.encode()], frames.AUTHENTICATE)
        self._socket.settimeout(None)

    def exchange(
        self,
        request: Sequence[Buffer],
        method: int = frames.ENQUEUE_WORKLOAD,
        descriptors: Sequence[int] = (),
    ) -> Buffer:
        frames.send(self._socket, method, request, descriptors)
        count = self._poll_for_reply() if self._spins else self._socket.recv_into(self._inbox)
        start = self._inbox[:count].tobytes()
        return b"" if start == _EMPTY_REPLY else _checked(*frames.finish_receiving(self._socket, start))

    def _poll_for_reply(self) -> int:
        """Sleep until the reply is nearly due, then spin: waking takes a fifth of a small model's run."""
        sent = monotonic()
        if self._last_wait < _LONG_SECONDS and threading.current_thread() is threading.main_thread():
            self._readable.poll(max(0, int((self._last_wait - _EARLY_SECONDS) * 1000)))
            limit = monotonic() + POLLED_SECONDS
            while not self._readable.poll(0) and monotonic() < limit:
                os.sched_yield()  # the server may be waiting for this very core
        count = self._socket.recv_into(self._inbox)
        self._last_wait = monotonic() - sent
        return count

    async def exchange_on_loop(self, request: Sequence[Buffer]) -> Buffer:
        """`exchange` for asyncio. After any exception but clinfer's, the connection must be closed."""
        self._socket.setblocking(False)
        await _send(self._socket, request)
        await asyncio.sleep(0)  # even if the reply has come: a caller's tight loop would starve other tasks
        frame = await _receive(self._socket)
        self._socket.setblocking(True)
        return _checked(*frame)

    def has_ended(self) -> bool:
        """For a connection that awaits no reply."""
        return bool(self._readable.poll(0))

    def interrupt(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def finish(self, seconds: float) -> None:
        """Send no more, and wait that long at most for the server to close its end."""
        with suppress(OSError, ValueError):  # it is closed already
            self._socket.shutdown(socket.SHUT_WR)
            hang_up = select.poll()
            hang_up.register(self._socket, select.POLLHUP)
            hang_up.poll(seconds * 1000)

    def close(self) -> None:
        self._close()


def _checked(code: int, reply: Buffer) -> Buffer:
    if code != frames.OK:
        raise status.from_proto(parse(pb.Error, reply))
    return reply


async def _send(sock: socket.socket, request: Sequence[Buffer]) -> None:
    for part in frames.pieces(frames.ENQUEUE_WORKLOAD, request):
        await asyncio.get_running_loop().sock_sendall(sock, part)


async def _receive(sock: socket.socket) -> tuple[int, Buffer]:
    size, code = frames.HEADER.unpack(await _read(sock, frames.HEADER.size))
    return code, await _read(sock, size)


async def _read(sock: socket.socket, size: int) -> Buffer:
    whole = rest = aligned_bytes(size).data
    while rest:
        if not (count := await asyncio.get_running_loop().sock_recv_into(sock, rest)):
            raise ConnectionResetError("the connection was closed")
        rest = rest[count:]
    return whole
