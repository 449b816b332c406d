"""The choice of gRPC server: on grpcio's private layer if that works, else on its public API."""

import logging
import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import grpc

from clinfer import fast_paths
from clinfer_server.serving.grpc.call import ServerCall
from clinfer_server.serving.grpc.core_server import CoreServer
from clinfer_server.serving.grpc.public_server import PublicServer
from clinfer_server.serving.leader_followers import Job

log = logging.getLogger(__name__)

_CHECK_SECONDS = 20


class GrpcServer(Protocol):
    stopped: threading.Event
    """After `stop`, it is set once the last connection has closed."""

    def __init__(self, options: Sequence[tuple[str, int]]) -> None: ...

    def listen(self, address: str, credentials: grpc.ServerCredentials | None) -> int:
        """The port, or 0 if it cannot be had."""

    def start(self, accept: Callable[[ServerCall], None]) -> None:
        """Neither `accept` nor a completion may wait."""

    def run_blocking(self, job: Job, expected_seconds: float) -> None:
        """For a completion that has work which may wait."""

    def stop(self) -> None:
        """Take no more calls."""

    def cancel_calls(self) -> None: ...


def server_type() -> type[GrpcServer]:
    """Chosen by one call whose answer is known."""
    if not fast_paths.enabled().completion_queue:
        return PublicServer
    try:
        _check(CoreServer([]))
    except Exception as error:  # a private interface may change in any way
        log.warning(
            "requests over gRPC will be slower: the completion queue of grpcio %s does not work (%r), "
            "so its public server is used",
            grpc.__version__,
            error,
        )
        return PublicServer
    return CoreServer


def _check(server: GrpcServer) -> None:
    address, word = f"unix-abstract:clinfer-{secrets.token_hex(16)}", secrets.token_hex(16)

    def answer(call: ServerCall) -> None:
        given = dict(call.metadata).get("word", "").encode()
        call.receive(lambda message: call.finish(given + (message or b"")))

    server.listen(address, None)
    server.start(answer)
    try:
        with grpc.insecure_channel(address) as channel:
            start: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary("/Check/Echo")
            reply = start(b"!", _CHECK_SECONDS, (("word", word),))
    finally:
        server.stop()
    if reply != f"{word}!".encode() or not server.stopped.wait(_CHECK_SECONDS):
        raise RuntimeError("it gave a wrong reply, or did not stop")
