"""The local socket's service: the greeting, the token, and imports with their descriptors."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from clinfer.descriptions import Direction
from clinfer.errors import InvalidArgumentError, UnauthenticatedError
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import frames
from clinfer.wire.fields import Buffer, parse
from clinfer.wire.tokens import MAX_TOKEN_BYTES
from clinfer_server.runtime import Engine
from clinfer_server.serving.admission import Permit
from clinfer_server.serving.auth import REFUSAL, Token
from clinfer_server.serving.handler import Handlers, WorkloadHandler
from clinfer_server.serving.imports import Importer
from clinfer_server.serving.local.connection import LocalConnection, error_frame
from clinfer_server.serving.local.event_loop import EventLoop
from clinfer_server.serving.settings import GREETING_SECONDS

_DIRECTIONS: dict[int, Direction] = {frames.IMPORT_INPUTS: "input", frames.IMPORT_OUTPUTS: "output"}


@dataclass
class LocalService:
    engine: Engine
    loop: EventLoop
    instance: bytes
    handlers: Handlers
    importer: Importer
    token: Token | None
    draining: bool = False

    def start(self, sock: socket.socket, permit: Permit, close: Callable[[], None]) -> None:
        """Greet a new connection and give it to the event loop, which calls `close` at its end."""
        engine = self.engine

        def greet() -> None:
            if not self._admits(sock):
                close()
                return
            handler = self.handlers("local")
            session = _Session(self, sock, permit, handler, close)
            LocalConnection(sock, permit, session, handler, self.loop, engine.request_bytes).await_frame()

        engine.threads.submit(greet)

    def _admits(self, sock: socket.socket) -> bool:
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, frames.SEND_BUFFER_BYTES)
            sock.sendall(frames.MAGIC + self.instance)
            return not self.token or _authenticate(sock, self.token)
        except OSError:  # the client went away
            return False


@dataclass
class _Session:
    """It owns the connection's imports, and any session of the engine's that was opened on it."""

    service: LocalService
    socket: socket.socket
    permit: Permit
    handler: WorkloadHandler
    close: Callable[[], None]

    def control(self, method: int, body: Buffer, descriptors: Sequence[int]) -> bytes:
        if method in _DIRECTIONS:
            self.permit.evict_last = True  # its imports would end with it
            return self.service.importer.import_tensors(
                parse(pb.ImportRequest, body),
                _DIRECTIONS[method],
                local=True,
                descriptors=descriptors,
                owner=self.socket,
                caller=self.permit.caller,
            ).SerializeToString()
        if method == frames.OPEN_SESSION:
            self.permit.evict_last = True
            return pb.Session(id=self.service.engine.open_session(self.socket)).SerializeToString()
        if method == frames.CLEAR_IMPORTED:
            # Clients clear this way after each run with shared tensors, where waiting would defeat a timeout.
            self.service.engine.clear_imported(parse(pb.ClearImportedRequest, body).ids, wait=False)
        elif method == frames.WARM_UP_WORKLOAD:
            self.handler.warm_up(body)
        elif method != frames.AUTHENTICATE:
            raise InvalidArgumentError(f"a frame's method is 1 to {frames.OPEN_SESSION}, got {method}")
        return b""

    def end(self) -> None:
        engine = self.service.engine
        if not self.service.draining:  # requests on the client's other connections may still need them
            engine.release(self.socket)
        # The socket closes next, which tells a waiting client that no run writes its memory.
        engine.wait_until_quiescent(lambda registration: registration.owner is self.socket)
        self.close()


def _authenticate(sock: socket.socket, token: Token) -> bool:
    sock.settimeout(GREETING_SECONDS)
    try:
        method, body = frames.finish_receiving(sock, sock.recv(frames.FIRST_READ), MAX_TOKEN_BYTES)
    except ConnectionAbortedError as error:
        sock.sendall(*error_frame(InvalidArgumentError(str(error))))
        return False
    sock.settimeout(None)
    if method != frames.AUTHENTICATE or not token.matches(bytes(body)):
        sock.sendall(*error_frame(UnauthenticatedError(REFUSAL)))
        return False
    frames.send(sock, frames.OK, ())
    return True
