"""grpc.health.v1, which needs no token, so a stranger must not be able to hold threads with it."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2

from clinfer.wire.fields import parse
from clinfer_server.serving.failures import abort

MAX_STALLED = 64
"""Calls whose request has not come. The oldest is cancelled to make room."""


class Health(health.HealthServicer):
    def __init__(self) -> None:
        super().__init__()
        self._stalled: list[grpc.ServicerContext] = []
        self._stalled_lock = threading.Lock()
        self._watchers: set[Callable[..., None]] = set()

    def enter_graceful_shutdown(self) -> None:
        """Watchers hear NOT_SERVING, and are let go: the drain would wait for them to hang up."""
        super().enter_graceful_shutdown()
        for send in self._watchers.copy():
            send(None)

    def add_to(self, server: grpc.Server) -> None:
        """As methods that take a stream: for a single request, gRPC itself would wait for ever."""

        def check(requests: Iterator[bytes], context: grpc.ServicerContext) -> Any:
            return self.Check(self._request(requests, context), context)

        def watch(
            requests: Iterator[bytes], context: grpc.ServicerContext, send: Callable[..., None]
        ) -> None:
            self.Watch(self._request(requests, context), context, send)
            self._watchers.add(send)
            if not context.add_callback(lambda: self._watchers.discard(send)):
                self._watchers.discard(send)

        watch.experimental_non_blocking = True  # type: ignore[attr-defined]
        write = health_pb2.HealthCheckResponse.SerializeToString
        handlers: dict[str, Any] = {
            "Check": grpc.stream_unary_rpc_method_handler(check, response_serializer=write),
            "Watch": grpc.stream_stream_rpc_method_handler(watch, response_serializer=write),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(health.SERVICE_NAME, handlers)])

    def _request(
        self, requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> health_pb2.HealthCheckRequest:
        with self._stalled_lock:
            self._stalled.append(context)
            if len(self._stalled) > MAX_STALLED:
                self._stalled.pop(0).cancel()
        try:
            return parse(health_pb2.HealthCheckRequest, next(requests, b""))
        except Exception as exception:
            abort(context, exception)
        finally:
            with self._stalled_lock:
                if context in self._stalled:
                    self._stalled.remove(context)
