"""One server's gRPC channel and workload connections: opening them, closing them, and surviving a fork."""

import math
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, Literal, TypeAlias

import grpc

from clinfer.errors import (
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    UnavailableError,
    UnsupportedError,
)
from clinfer.remote.channel import open_channel
from clinfer.remote.pool import Connection, ConnectionPool
from clinfer.remote.socket_connection import SocketConnection
from clinfer.remote.stream_connection import StreamConnection
from clinfer.remote.streams import stream_type
from clinfer.v1 import runtime_pb2 as pb
from clinfer.v1.runtime_pb2_grpc import RuntimeStub
from clinfer.wire import frames, status
from clinfer.wire.fields import Buffer
from clinfer.wire.tokens import check_token

Transport: TypeAlias = Literal["auto", "grpc"]

CONNECT_SECONDS = 10.0
CLOSE_SECONDS = 30.0
"""How long closing waits for the runs that were given up to stop writing shared memory."""

_endpoints: "weakref.WeakSet[Endpoint]" = weakref.WeakSet()


class Endpoint:
    def __init__(
        self, address: str, transport: Transport, token: str | None, tls: grpc.ChannelCredentials | None
    ) -> None:
        self.address = address
        self.metadata = (("authorization", f"Bearer {check_token(token)}"),) if token else ()
        self.transport = transport
        self._token = token
        self._instance = b""
        self._refusal: str | None = None
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._connections_lock = threading.Lock()
        self._owner: SocketConnection | None = None
        self._owner_lock = threading.Lock()
        self._channel = open_channel(address, tls)
        self._stub = RuntimeStub(self._channel)
        self.pool = ConnectionPool(address, self._open_connection, self.check_usable, self._cancel_streams)
        _endpoints.add(self)

    def connect(self, wait: float) -> None:
        """Find the server and open a connection, so that the first request is as quick as the rest."""
        try:
            if wait > 0:
                self.server_info(monotonic() + wait, wait=True)
            self.pool.idle.append(self._open_connection(math.inf))
        except DeadlineExceededError:
            raise UnavailableError(
                f"no server answered at {self.address} within {wait or CONNECT_SECONDS} s"
            ) from None

    def check_usable(self) -> None:
        if self._refusal:
            raise UnavailableError(self._refusal)

    @contextmanager
    def calling(self) -> Iterator[RuntimeStub]:
        """The stub, with failures turned into clinfer's errors."""
        self.check_usable()
        try:
            yield self._stub
        except grpc.RpcError as error:
            self.check_usable()
            raise status.from_rpc_error(error, self.address) from None
        except (TypeError, ValueError) as error:  # from protobuf, or from a channel that was just closed
            self.check_usable()
            raise InvalidArgumentError(f"an argument has the wrong type or range: {error}") from error

    def server_info(self, deadline: float = math.inf, *, wait: bool = False) -> pb.ServerInfo:
        server: pb.ServerInfo = self._call_by(
            deadline, self._stub.GetServerInfo, pb.GetServerInfoRequest(), wait
        )
        if server.instance != self._instance:  # it was restarted
            self._instance = server.instance
            self.pool.close_idle()
        return server

    def exchange_as_owner(self, method: int, request: bytes, descriptors: Sequence[int]) -> Buffer:
        """Imports last as long as the connection that made them, so they have one outside the pool."""
        self.check_usable()
        if len(descriptors) > frames.MAX_DESCRIPTORS:
            raise InvalidArgumentError(
                f"one call imports from at most {frames.MAX_DESCRIPTORS} blocks of shared memory, "
                f"got {len(descriptors)}; split it"
            )
        with self._owner_lock:
            for _ in range(2):  # the server may have been restarted since the last import
                connection = self._owner = self._owner or self.open_socket()
                try:
                    return connection.exchange([request], method, descriptors)
                except Error:
                    raise
                except BaseException as error:  # a reply may still be on its way
                    self._owner = None
                    if not isinstance(error, OSError):
                        raise
        raise UnavailableError(f"lost the connection to the local socket of {self.address}")

    def close(self) -> None:
        if self._refusal:
            return
        self._refusal = "the client is closed; connect again"
        with self._connections_lock:
            connections = list(self._connections)
        owner, self._owner = self._owner, None
        for connection in connections:
            if connection is not owner:
                connection.interrupt()
        self.pool.close_idle()
        self._channel.close()
        if owner:
            # The server clears the imports, and closes its end once no run writes them.
            owner.finish(CLOSE_SECONDS if self.pool.unanswered_writes else 0)

    def abandon_after_fork(self) -> None:
        """The child's copies of the sockets would keep the parent's imports alive after it died."""
        self._refusal = (
            "a client cannot be used after a fork; connect in each process, "
            "and start processes with multiprocessing's 'spawn' or 'forkserver' method"
        )
        for connection in self._connections:
            if isinstance(connection, SocketConnection):
                connection.close()
        self._inherited, self.pool.idle = self.pool.idle, []  # gRPC's objects must not be touched here

    def _call_by(self, deadline: float, method: Any, request: object, wait: bool = False) -> Any:
        timeout = _timeout(deadline)
        with self.calling():
            # A blocking call would outlast its deadline if an earlier send is stuck in the network.
            answer = method.future(request, timeout=timeout, metadata=self.metadata, wait_for_ready=wait)
            try:
                return answer.result(max(timeout, 0))
            except grpc.FutureTimeoutError:
                raise DeadlineExceededError(f"{self.address} did not answer in time") from None

    def _cancel_streams(self, keys: Sequence[str], deadline: float) -> None:
        with suppress(UnsupportedError):  # a server may be upgraded after its clients
            self._call_by(deadline, self._stub.CancelStreams, pb.CancelStreamsRequest(keys=keys))

    def _open_connection(self, deadline: float) -> Connection:
        if self.transport == "auto":
            try:
                return self.open_socket(deadline)
            except UnsupportedError:
                pass
        else:
            self.server_info(deadline)  # a clearer failure than a stream's, if there is no server
        kind = stream_type(
            self._channel, self.metadata, _timeout(deadline), lambda: self.server_info(deadline)
        )
        with self.calling():
            connection = StreamConnection(kind, self._channel, self.metadata, self.pool.lost_streams.add)
        with self._connections_lock:
            self._connections.add(connection)
        return connection

    def open_socket(self, deadline: float = math.inf) -> SocketConnection:
        server = self.server_info(deadline)
        try:
            connection = SocketConnection(
                server, self._token, min(max(deadline - monotonic(), 1e-3), CONNECT_SECONDS)
            )
        except OSError as error:
            raise UnsupportedError(
                f"shared memory needs the server's local socket, {server.socket_path}, which cannot be used "
                f"from here ({error}). Run on the server's machine as its user; between containers, "
                "mount the socket's folder at the same path in both. Inline tensors work without it"
            ) from None
        with self._connections_lock:
            self._connections.add(connection)
        return connection


def _timeout(deadline: float) -> float:
    return CONNECT_SECONDS if deadline == math.inf else deadline - monotonic()


def _abandon_endpoints() -> None:
    for endpoint in _endpoints:
        endpoint.abandon_after_fork()


os.register_at_fork(after_in_child=_abandon_endpoints)
