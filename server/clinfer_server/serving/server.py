"""A server's life: listen, become ready, drain."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from time import monotonic

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from clinfer.errors import InvalidArgumentError, UnavailableError
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire.fields import MAX_MESSAGE_BYTES
from clinfer_server.runtime import Engine
from clinfer_server.serving import access, local_listener, service
from clinfer_server.serving.imports import Importer
from clinfer_server.serving.local_service import LocalService
from clinfer_server.serving.metrics import make_registry
from clinfer_server.serving.metrics_endpoint import MetricsEndpoint
from clinfer_server.serving.request_log import RequestLog
from clinfer_server.serving.rpc import add_service
from clinfer_server.serving.settings import MAX_CONNECTIONS, ServerSettings
from clinfer_server.serving.workloads import WorkloadHandler

_GRPC_OPTIONS = [
    ("grpc.so_reuseport", 0),  # by default a second server would silently share the port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]
_SERVICES = (service.DESCRIPTOR.full_name,)


class Server:
    """It listens from the moment it is made; health says NOT_SERVING until `mark_ready`."""

    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        host = access.resolve(settings.host)
        if not (host.is_loopback or settings.token or settings.insecure):
            raise InvalidArgumentError(
                f"other machines can reach {settings.host}: set a token in CLINFER_TOKEN, "
                "or pass --insecure to let anyone in"
            )
        token = access.Token(settings.token) if settings.token else None
        bracketed = f"[{host}]" if host.version == 6 else str(host)
        self._drain_seconds = settings.drain_seconds
        self._grpc = grpc.server(
            ThreadPoolExecutor(MAX_CONNECTIONS, "clinfer-grpc"),
            interceptors=[access.TokenInterceptor(token)] if token else None,
            options=_GRPC_OPTIONS,
            maximum_concurrent_rpcs=MAX_CONNECTIONS,
        )
        port = self._bind(f"{bracketed}:{settings.port}")
        self.address = f"{bracketed}:{port}"
        self.socket_path = (settings.socket or local_listener.default_path(str(host), port)).absolute()
        info = pb.ServerInfo(
            version=version("clinfer"),
            device=engine.device.name if engine.device else "",
            backends=engine.backends,
            socket_path=str(self.socket_path),
            instance=secrets.token_bytes(16),
        )

        log = RequestLog()
        handlers = partial(WorkloadHandler, engine, log)
        importer = Importer(engine, settings.named_shm)
        self._service = service.RuntimeService(engine, info, handlers, importer, log)
        self._local_service = LocalService(engine, info.instance, handlers, importer, token)
        self._health = health.HealthServicer()
        self._set_health(serving=False)
        add_service(self._grpc, service.DESCRIPTOR, self._service, service.RAW_METHODS)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        reflection.enable_server_reflection(
            [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc
        )

        with ExitStack() as undo:
            self._local = local_listener.LocalListener(
                self.socket_path, settings.socket_group, self._local_service.serve
            )
            undo.callback(self._local.stop)
            try:
                self._metrics = MetricsEndpoint(
                    str(host), settings.metrics_port, make_registry(engine, info, log), token
                )
            except OSError as error:
                raise UnavailableError(
                    f"cannot serve metrics on {bracketed}:{settings.metrics_port}: {error.strerror}; "
                    "choose another --metrics-port"
                ) from None
            undo.pop_all()
        self.metrics_url = f"http://{bracketed}:{self._metrics.server_port}/metrics"
        self._grpc.start()

    def mark_ready(self) -> None:
        self._service.started.set()
        self._set_health(serving=True)

    def drain(self) -> bool:
        """Refuse new requests and answer those in progress. False if some ran out of time."""
        deadline = monotonic() + self._drain_seconds
        self._health.enter_graceful_shutdown()
        stopped = self._grpc.stop(self._drain_seconds)
        self._service.drain()
        self._local_service.draining = True
        self._local.stop()
        finished = self._local.wait(deadline) and stopped.wait(deadline - monotonic())
        self._metrics.stop()
        return finished and monotonic() < deadline

    def _bind(self, address: str) -> int:
        try:
            return self._grpc.add_insecure_port(address)
        except RuntimeError:
            raise UnavailableError(
                f"cannot listen on {address}: it is in use, or not this machine's; choose another --port"
            ) from None

    def _set_health(self, *, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in (health.OVERALL_HEALTH, *_SERVICES):
            self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)
