"""A gRPC server on grpcio's public API, for when its private layer does not work. Each call has threads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import grpc

from clinfer.errors import Error
from clinfer.wire import status
from clinfer_server.serving.grpc.call import ServerCall, deadline_in
from clinfer_server.serving.leader_followers import Job
from clinfer_server.thread_pool import ThreadPool


class PublicServer(grpc.GenericRpcHandler):
    def __init__(self, options: Sequence[tuple[str, int]]) -> None:
        self._threads = ThreadPool()
        self._server = grpc.server(self._threads, [self], options=options)  # type: ignore[arg-type]
        self.stopped = threading.Event()

    def listen(self, address: str, credentials: grpc.ServerCredentials | None) -> int:
        with suppress(RuntimeError):
            if credentials:
                return self._server.add_secure_port(address, credentials)
            return self._server.add_insecure_port(address)
        return 0

    def start(self, accept: Callable[[ServerCall], None]) -> None:
        self._accept = accept
        self._server.start()

    def run_blocking(self, job: Job, expected_seconds: float) -> None:
        """A completion has a thread of its own."""
        job()

    def stop(self) -> None:
        self.stopped = self._server.stop(threading.TIMEOUT_MAX)

    def cancel_calls(self) -> None:
        self._server.stop(0)

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        """To gRPC every method takes a stream. Otherwise it would wait for the request before we can act."""

        def serve(requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            call = _PublicCall(handler_call_details.method, requests, context, self._threads)
            self._accept(call)
            return call.replies()

        return grpc.stream_stream_rpc_method_handler(serve)


class _PublicCall(ServerCall):
    def __init__(
        self, method: str, requests: Iterator[bytes], context: grpc.ServicerContext, threads: ThreadPool
    ) -> None:
        metadata: Any = context.invocation_metadata()
        super().__init__(method, context.peer(), metadata, deadline_in(context.time_remaining()))
        self._requests, self._context, self._threads = requests, context, threads
        self._outbox: SimpleQueue[tuple[bytes, Callable[[], object]] | None] = SimpleQueue()
        self.on_end(lambda: self._outbox.put(None))
        if not context.add_callback(self.mark_ended):
            self.mark_ended()

    def replies(self) -> Iterator[bytes]:
        while item := self._outbox.get():
            yield item[0]
            item[1]()
            del item  # an idle stream holds no tensors

    def has_ended(self) -> bool:
        return not self._context.is_active() or super().has_ended()

    def receive(self, on_message: Callable[[bytes | None], object]) -> None:
        def wait() -> None:
            with suppress(grpc.RpcError):  # the caller has gone
                on_message(next(self._requests, None))

        self._threads.submit(wait)

    def send(self, message: bytes, on_sent: Callable[[], object]) -> None:
        self._outbox.put((message, on_sent))

    def finish(self, outcome: bytes | Error | None = None) -> None:
        if isinstance(outcome, bytes):
            self.send(outcome, lambda: None)
        elif outcome:
            error = status.to_proto(outcome)
            self._context.set_trailing_metadata(((status.KIND_KEY, error.kind),))
            self._context.set_code(status.code_of(outcome))
            self._context.set_details(error.message)
        self._outbox.put(None)

    def cancel(self, error: Error | None = None) -> None:
        """The public API cannot say why."""
        self._context.cancel()
        self.mark_ended()
