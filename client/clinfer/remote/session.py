"""A client's session, which its device tensors and sequences end with: a connection that stays open."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import grpc

from clinfer.errors import UnavailableError, UnsupportedError
from clinfer.remote.endpoint import Endpoint
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import frames
from clinfer.wire.fields import parse


class _Opened(NamedTuple):
    id: str
    has_ended: Callable[[], bool]


class Session:
    """It is opened when it is first needed, and again after it was lost, as at a server's restart."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._opened: _Opened | None = None
        self._lock = threading.Lock()

    def id(self, *, wait: bool) -> str:
        """Without `wait`, it is empty if the session has yet to be opened."""
        if not self._lock.acquire(wait):
            return ""
        try:
            if not self._opened or self._opened.has_ended():
                self._opened = (self._over_socket() or self._over_grpc()) if wait else None
            return self._opened.id if self._opened else ""
        finally:
            self._lock.release()

    def _over_socket(self) -> _Opened | None:
        if self._endpoint.transport != "auto":
            return None
        try:
            connection = self._endpoint.open_socket()
            reply = connection.exchange([b""], frames.OPEN_SESSION)
        except UnsupportedError:
            return None
        except OSError as error:
            raise UnavailableError(f"lost the connection to {self._endpoint.address}: {error}") from None
        return _Opened(parse(pb.Session, reply).id, connection.has_ended)

    def _over_grpc(self) -> _Opened:
        with self._endpoint.calling() as stub:
            call = stub.OpenSession(pb.OpenSessionRequest(), metadata=self._endpoint.metadata)
            session = next(call)
        ended = threading.Event()

        def watch() -> None:
            """gRPC learns of a call's end only while someone reads it."""
            with suppress(grpc.RpcError):
                next(call, None)
            ended.set()

        threading.Thread(target=watch, name="clinfer-session", daemon=True).start()
        return _Opened(session.id, ended.is_set)
