"""What is said on the local socket: imports with their descriptors, and workloads without HTTP/2."""

import array
import math
import os
import select
import socket
from collections.abc import Callable, Sequence
from time import monotonic

from clinfer.descriptions import Direction
from clinfer.errors import InvalidArgumentError, UnauthenticatedError
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import frames, status
from clinfer.wire.fields import Buffer, parse
from clinfer_server.runtime import Engine
from clinfer_server.serving.access import REFUSAL, Token
from clinfer_server.serving.failures import public
from clinfer_server.serving.imports import Importer
from clinfer_server.serving.workloads import Handlers, WorkloadHandler

_DESCRIPTOR_SPACE = socket.CMSG_SPACE(frames.MAX_DESCRIPTORS * array.array("i").itemsize)
_DIRECTIONS: dict[int, Direction] = {frames.IMPORT_INPUTS: "input", frames.IMPORT_OUTPUTS: "output"}


class LocalService:
    def __init__(
        self,
        engine: Engine,
        instance: bytes,
        handlers: Handlers,
        importer: Importer,
        token: Token | None,
    ) -> None:
        self._engine = engine
        self._greeting = frames.MAGIC + instance
        self._handlers = handlers
        self._importer = importer
        self._token = token
        self.draining = False

    def serve(self, sock: socket.socket) -> None:
        """Answer requests until the connection ends, which raises OSError."""
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, frames.SEND_BUFFER_BYTES)
        sock.sendall(self._greeting)
        if self._token and not _authenticate(sock, self._token):
            return
        handler = self._handlers("local")
        hangup = select.poll()
        hangup.register(sock, select.POLLHUP)

        def cancelled() -> bool:
            return bool(hangup.poll(0))

        try:
            while True:
                self._answer_one(sock, handler, cancelled)
        except ConnectionAbortedError as error:
            _send_error(sock, InvalidArgumentError(str(error)))
        finally:
            if not self.draining:  # requests on the client's other connections may still need them
                self._engine.release(sock)

    def _answer_one(
        self, sock: socket.socket, handler: WorkloadHandler, cancelled: Callable[[], bool]
    ) -> None:
        start, ancillary, _, _ = sock.recvmsg(frames.FIRST_READ, _DESCRIPTOR_SPACE, socket.MSG_CMSG_CLOEXEC)
        descriptors = array.array("i", b"".join(data for _, _, data in ancillary)) if ancillary else ()
        try:
            method, body = frames.finish_receiving(sock, start)
            try:
                if method == frames.ENQUEUE_WORKLOAD:
                    reply = handler.handle(body, monotonic(), math.inf, cancelled)
                else:
                    reply = [self._control(sock, method, body, descriptors)]
            except Exception as exception:
                _send_error(sock, exception)
            else:
                frames.send(sock, frames.OK, reply)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _control(self, sock: socket.socket, method: int, body: Buffer, descriptors: Sequence[int]) -> bytes:
        if method in _DIRECTIONS:
            return self._importer.import_tensors(
                parse(pb.ImportRequest, body),
                _DIRECTIONS[method],
                local=True,
                descriptors=descriptors,
                owner=sock,
            ).SerializeToString()
        if method == frames.CLEAR_IMPORTED:
            self._engine.clear_imported(list(parse(pb.ClearImportedRequest, body).ids))
        elif method != frames.AUTHENTICATE:
            raise InvalidArgumentError(f"a frame's method is 1 to {frames.ENQUEUE_WORKLOAD}, got {method}")
        return b""


def _authenticate(sock: socket.socket, token: Token) -> bool:
    method, body = frames.finish_receiving(sock, sock.recv(frames.FIRST_READ))
    if method != frames.AUTHENTICATE or not token.matches(bytes(body)):
        _send_error(sock, UnauthenticatedError(REFUSAL))
        return False
    frames.send(sock, frames.OK, ())
    return True


def _send_error(sock: socket.socket, exception: Exception) -> None:
    error = status.to_proto(public(exception))
    frames.send(sock, error.code, [error.SerializeToString()])
