"""A lane over the local socket."""

import socket
import weakref
from collections.abc import Sequence
from contextlib import suppress

from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import frames, status
from clinfer.wire.fields import Buffer, parse


class SocketLane:
    def __init__(self, server: pb.ServerInfo, token: str | None, timeout: float) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._close = weakref.finalize(self, self._socket.close)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, frames.SEND_BUFFER_BYTES)
        self._socket.settimeout(timeout)
        self._socket.connect(server.socket_path)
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
        code, reply = frames.finish_receiving(self._socket, self._socket.recv(frames.FIRST_READ))
        if code != frames.OK:
            raise status.from_proto(parse(pb.Error, reply))
        return reply

    def interrupt(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._close()
