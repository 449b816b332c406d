"""A lane is an open connection that carries one request at a time.

A thread takes an idle lane, and sends and receives on it by itself. So nothing is handed between
threads, and giving a request up is closing its lane, which the server sees.
"""

import queue
import socket
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import grpc

from clinfer.errors import UnavailableError
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import frames, status
from clinfer.wire.workloads import Buffer, parse

_STREAM_WORKLOADS = "/clinfer.v1.Runtime/StreamWorkloads"


class Lane(Protocol):
    def exchange(self, request: Sequence[Buffer]) -> Buffer:
        """Raises OSError if the lane is lost: BrokenPipeError if the request never left."""

    def interrupt(self) -> None:
        """From another thread: make `exchange` fail."""

    def close(self) -> None: ...


class SocketLane:
    """A connection to the local socket."""

    def __init__(self, server: pb.ServerInfo, token: str | None, timeout: float) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._close = weakref.finalize(self, self._socket.close)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, frames.SEND_BUFFER_BYTES)
        self._socket.settimeout(timeout)
        self._socket.connect(server.socket_path)
        greeting = frames.MAGIC + server.instance
        if self._socket.recv(len(greeting)) != greeting:  # nothing is sent to a stranger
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


class StreamLane:
    """A StreamWorkloads call."""

    def __init__(self, channel: grpc.Channel, metadata: tuple[tuple[str, str], ...], address: str) -> None:
        self._address = address
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        stream: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(_STREAM_WORKLOADS)
        self._replies = stream(iter(self._requests.get, None), metadata=metadata)
        self._end_requests = weakref.finalize(self, self._requests.put, None)  # frees gRPC's sender thread

    def exchange(self, request: Sequence[Buffer]) -> Buffer:
        if not self._replies.is_active():
            raise BrokenPipeError("the stream has ended")
        self._requests.put(b"".join(request))
        try:
            return next(self._replies)
        except StopIteration:
            raise ConnectionResetError("the server ended the stream") from None
        except grpc.RpcError as failure:
            error = status.from_rpc_error(failure, self._address)
            if isinstance(error, UnavailableError) or failure.code() is grpc.StatusCode.CANCELLED:
                raise ConnectionResetError(failure.details()) from None
            raise error from None

    def interrupt(self) -> None:
        self._replies.cancel()

    def close(self) -> None:
        self._replies.cancel()
        self._end_requests()
