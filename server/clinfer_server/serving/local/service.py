"""The local socket's service: imports with their descriptors, and workloads without HTTP/2."""

import array
import math
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic

from clinfer.descriptions import Direction
from clinfer.errors import InvalidArgumentError, UnauthenticatedError
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import frames, status
from clinfer.wire.fields import Buffer, parse
from clinfer.wire.tokens import MAX_TOKEN_BYTES
from clinfer_server.runtime import Engine
from clinfer_server.serving.admission import Permit
from clinfer_server.serving.auth import REFUSAL, Token
from clinfer_server.serving.failures import public
from clinfer_server.serving.handler import Handlers
from clinfer_server.serving.imports import Importer
from clinfer_server.serving.local.event_loop import EventLoop
from clinfer_server.serving.local.pollable import EventLoops, PollableConnection
from clinfer_server.serving.settings import GREETING_SECONDS

_DESCRIPTOR_SPACE = socket.CMSG_SPACE(frames.MAX_DESCRIPTORS * array.array("i").itemsize)
_DIRECTIONS: dict[int, Direction] = {frames.IMPORT_INPUTS: "input", frames.IMPORT_OUTPUTS: "output"}


@dataclass
class LocalService:
    engine: Engine
    instance: bytes
    handlers: Handlers
    importer: Importer
    token: Token | None
    draining: bool = False

    def __post_init__(self) -> None:
        self.loops = EventLoops(self.engine)

    def serve(self, sock: socket.socket, permit: Permit) -> None:
        """Answer requests until the connection ends, which raises OSError."""
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, frames.SEND_BUFFER_BYTES)
        sock.sendall(frames.MAGIC + self.instance)
        connection = _LocalConnection(self, sock, permit)
        try:
            if self.token and not _authenticate(sock, self.token):
                return
            while True:
                if loop := connection.answer():
                    loop.serve(connection)
                    if connection.has_hung_up():  # a request that it left unread must not run
                        return
        except ConnectionAbortedError as error:
            _send_error(sock, InvalidArgumentError(str(error)))
        except MemoryError as error:  # for the frame, whose rest cannot be skipped
            _send_error(sock, error)
        finally:
            if not self.draining:  # requests on the client's other connections may still need them
                self.engine.release(sock)
            # The socket closes next, which tells a waiting client that no run writes its memory.
            self.engine.wait_until_quiescent(lambda registration: registration.owner is sock)


class _LocalConnection(PollableConnection):
    def __init__(self, service: LocalService, sock: socket.socket, permit: Permit) -> None:
        super().__init__(sock, permit, service.handlers("local"))
        self._service = service

    def answer(self) -> EventLoop[PollableConnection] | None:
        sock, self._dequeued = self._socket, None
        start, ancillary, _, _ = sock.recvmsg(frames.FIRST_READ, _DESCRIPTOR_SPACE, socket.MSG_CMSG_CLOEXEC)
        descriptors = array.array("i", b"".join(data for _, _, data in ancillary)) if ancillary else ()
        try:
            method, body = frames.finish_receiving(sock, start)
            self._permit.last_active = monotonic()
            arrived, self._peeked = self._peeked or self._permit.last_active, None
            try:
                if method == frames.ENQUEUE_WORKLOAD:
                    reply = self._handler.handle(
                        body, arrived, math.inf, self.has_hung_up, self._note_dequeued
                    )
                else:
                    reply = [self._control(method, body, descriptors)]
            except Exception as exception:
                _send_error(sock, exception)
                return None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        seconds = None if self._dequeued is None else monotonic() - self._dequeued
        frames.send(sock, frames.OK, reply)
        if seconds is not None and len(reply) == 1 and len(body) < len(start):
            return self._remember(start, seconds, self._service.loops)
        return None

    def _control(self, method: int, body: Buffer, descriptors: Sequence[int]) -> bytes:
        if method in _DIRECTIONS:
            self._permit.evict_last = True  # its imports would end with it
            request = parse(pb.ImportRequest, body)
            return self._service.importer.import_tensors(
                request,
                _DIRECTIONS[method],
                local=True,
                descriptors=descriptors,
                owner=self._socket,
                caller=self._permit.caller,
            ).SerializeToString()
        if method == frames.CLEAR_IMPORTED:
            # Clients clear this way after each run with shared tensors, where waiting would defeat a timeout.
            self._service.engine.clear_imported(parse(pb.ClearImportedRequest, body).ids, wait=False)
        elif method == frames.WARM_UP_WORKLOAD:
            self._handler.warm_up(body)
        elif method != frames.AUTHENTICATE:
            raise InvalidArgumentError(f"a frame's method is 1 to {frames.WARM_UP_WORKLOAD}, got {method}")
        return b""


def _authenticate(sock: socket.socket, token: Token) -> bool:
    sock.settimeout(GREETING_SECONDS)
    method, body = frames.finish_receiving(sock, sock.recv(frames.FIRST_READ), MAX_TOKEN_BYTES)
    sock.settimeout(None)
    if method != frames.AUTHENTICATE or not token.matches(bytes(body)):
        _send_error(sock, UnauthenticatedError(REFUSAL))
        return False
    frames.send(sock, frames.OK, ())
    return True


def _send_error(sock: socket.socket, exception: Exception) -> None:
    error = status.to_proto(public(exception))
    frames.send(sock, error.code, [error.SerializeToString()])
