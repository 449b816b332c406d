"""A gRPC server on the completion queue of grpcio's private layer.

grpcio's public server gives each call a thread, and hands every message between that thread and the one that
polls the queue. Here the polling thread acts on each event itself, and any thread can start a reply.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from clinfer.errors import Error
from clinfer.wire import status
from clinfer_server.serving.grpc.call import ServerCall, deadline_in
from clinfer_server.serving.leader_followers import Job, LeaderFollowers

log = logging.getLogger(__name__)

_core: Any = getattr(getattr(grpc, "_cython", None), "cygrpc", None)
"""If it has moved, that shows when a server is made, which `server_type` allows for."""
_NO_FLAGS = 0
_AWAITED_CALLS = 8
"""gRPC hands over a new call only when it was asked for one. Asking ahead spares it a wait."""


class CoreServer:
    def __init__(self, options: Sequence[tuple[str, int]]) -> None:
        self._queue = _core.CompletionQueue()
        self._server = _core.Server(tuple(options), False)
        self._server.register_completion_queue(self._queue)
        self._threads = LeaderFollowers(self._handle_event, "clinfer-grpc-loop")
        self._lock = threading.Lock()
        self._stopping = False
        self.stopped = threading.Event()

    def listen(self, address: str, credentials: grpc.ServerCredentials | None) -> int:
        secure = [credentials._credentials] if credentials else []  # type: ignore[attr-defined]
        return int(self._server.add_http2_port(address.encode(), *secure))

    def start(self, accept: Callable[[ServerCall], None]) -> None:
        """`accept` and all completions are called on the polling thread, one at a time and in order."""
        self._accept = accept
        self._server.start()
        for _ in range(_AWAITED_CALLS):
            self._await_call()
        self._threads.start()

    def run_blocking(self, job: Job, expected_seconds: float) -> None:
        self._threads.run_blocking(job, expected_seconds)

    def stop(self) -> None:
        with self._lock:
            self._stopping = True
            self._server.shutdown(self._queue, self._on_stopped)

    def cancel_calls(self) -> None:
        with self._lock:
            self._server.cancel_all_calls()

    def _handle_event(self) -> None:
        event = self._queue.poll()
        event.tag(event)

    def _await_call(self) -> None:
        with self._lock:
            if not self._stopping:
                self._server.request_call(self._queue, self._queue, self._on_call)

    def _on_call(self, event: Any) -> None:
        self._await_call()
        if event.success:
            self._accept(_CoreCall(event))

    def _on_stopped(self, _: object) -> None:
        with self._lock:
            self._server.destroy()
        self._threads.stop()
        self.stopped.set()


class _CoreCall(ServerCall):
    def __init__(self, event: Any) -> None:
        call, details = event.call, event.call_details
        method, deadline = (
            details.method.decode(errors="replace"),
            deadline_in(details.deadline - time.time()),
        )
        super().__init__(method, call.peer().decode(), event.invocation_metadata, deadline)
        self._call = call
        """Dropped at the end: the server cannot stop while anything refers to it."""
        self._headers = [_core.SendInitialMetadataOperation(None, _NO_FLAGS)]
        """Until they have gone with the first reply."""
        self._start([_core.ReceiveCloseOnServerOperation(_NO_FLAGS)], self._on_close)

    def receive(self, on_message: Callable[[bytes | None], object]) -> None:
        operation = _core.ReceiveMessageOperation(_NO_FLAGS)
        self._start([operation], lambda _: on_message(operation.message()))

    def send(self, message: bytes, on_sent: Callable[[], object]) -> None:
        operations, self._headers = self._headers, []
        self._start([*operations, _core.SendMessageOperation(message, _NO_FLAGS)], lambda _: on_sent())

    def finish(self, outcome: bytes | Error | None = None) -> None:
        operations, self._headers = self._headers, []
        trailers, code, details = None, 0, ""
        if isinstance(outcome, bytes):
            operations.append(_core.SendMessageOperation(outcome, _NO_FLAGS))
        elif outcome:
            error = status.to_proto(outcome)
            trailers, code, details = ((status.KIND_KEY, error.kind),), error.code, error.message
        operations.append(_core.SendStatusFromServerOperation(trailers, code, details, _NO_FLAGS))
        self._start(operations, _ignore)

    def cancel(self, error: Error | None = None) -> None:
        if call := self._call:
            if error:
                described = status.to_proto(error)
                call.cancel(described.code, described.message)
            else:
                call.cancel()
        self.mark_ended()  # gRPC would say so only a moment later

    def _start(self, operations: list[object], on_done: Callable[[Any], object]) -> None:
        if (call := self._call) and (fault := call.start_server_batch(operations, on_done)):
            log.error("gRPC refused an operation of %s, with code %d", self.method, fault)
            self.cancel()

    def _on_close(self, _: object) -> None:
        self._call = None
        self.mark_ended()


def _ignore(_: object) -> None:
    pass
