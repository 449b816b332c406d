"""grpc.health.v1.

grpcio's own servicer sends to watchers under its one lock, so a watcher that did not read would stop it.
"""

import threading
from collections.abc import Collection, Iterator
from typing import Any

from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from clinfer.errors import NotFoundError
from clinfer_server.serving.grpc.call import ServerCall

DESCRIPTOR: Any = health_pb2.DESCRIPTOR.services_by_name["Health"]


class Health:
    """NOT_SERVING, then SERVING from `start` until `stop`."""

    def __init__(self, services: Collection[str]) -> None:
        self._services = ("", *services)
        self._started = self._stopped = False
        self._watchers: set[threading.Event] = set()

    def start(self) -> None:
        self._started = True
        self._wake_watchers()

    def stop(self) -> None:
        """Watchers are told, and let go: the drain would wait for them to hang up."""
        self._stopped = True
        self._wake_watchers()

    def Check(self, request: HealthCheckRequest, _: ServerCall) -> HealthCheckResponse:
        if request.service not in self._services:
            raise NotFoundError(f"expected a service among {list(self._services)}, got another")
        return self._status(request.service)

    def Watch(self, request: HealthCheckRequest, call: ServerCall) -> Iterator[HealthCheckResponse]:
        changed, told = threading.Event(), None
        call.on_end(changed.set)
        self._watchers.add(changed)
        try:
            while not call.has_ended():
                is_last = self._stopped
                if (status := self._status(request.service)) != told:
                    yield (told := status)
                if is_last:
                    return
                changed.wait()
                changed.clear()
        finally:
            self._watchers.remove(changed)

    def _status(self, service: str) -> HealthCheckResponse:
        if service not in self._services:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self._started and not self._stopped else "NOT_SERVING")

    def _wake_watchers(self) -> None:
        for changed in self._watchers.copy():
            changed.set()
