"""A server's life: listen, become ready, drain."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from time import monotonic

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection

from clinfer.descriptions import NetworkOptions
from clinfer.errors import InvalidArgumentError, UnavailableError
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire.fields import MAX_MESSAGE_BYTES
from clinfer_server.runtime import Engine
from clinfer_server.serving import access, local_listener, service
from clinfer_server.serving.health import Health
from clinfer_server.serving.imports import Importer
from clinfer_server.serving.local_service import LocalService
from clinfer_server.serving.metrics import make_registry
from clinfer_server.serving.metrics_endpoint import MetricsEndpoint
from clinfer_server.serving.oip import service as oip
from clinfer_server.serving.oip.regions import Regions
from clinfer_server.serving.repository import Repository
from clinfer_server.serving.request_log import RequestLog
from clinfer_server.serving.rpc import add_service
from clinfer_server.serving.settings import GREETING_SECONDS, MAX_CONNECTIONS, ServerSettings
from clinfer_server.serving.tls import Tls, load_tls
from clinfer_server.serving.workloads import WorkloadHandler

_GRPC_OPTIONS = [
    ("grpc.so_reuseport", 0),  # by default a second server would silently share the port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_allowed_incoming_connections", 4 * MAX_CONNECTIONS),
    ("grpc.server_handshake_timeout_ms", GREETING_SECONDS * 1000),
    # By default a caller whose machine has vanished would keep its calls' threads for two hours.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
_SERVICES = (service.DESCRIPTOR.full_name, oip.DESCRIPTOR.full_name)


class Server:
    """It listens from the moment it is made; health says NOT_SERVING until `mark_ready`."""

    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        host = access.resolve(settings.host)
        if not (host.is_loopback or settings.token or settings.insecure):
            raise InvalidArgumentError(
                f"other machines can reach {settings.host}: set a token in CLINFER_TOKEN, "
                "or pass --insecure to let anyone in"
            )
        if settings.socket_group and not settings.socket:
            raise InvalidArgumentError(
                "the default socket's folder is private: --socket-group needs a --socket elsewhere"
            )
        admin = access.Token(settings.admin_token) if settings.admin_token else None
        token = (
            access.Token(settings.token, settings.admin_token or settings.token) if settings.token else None
        )
        tls = load_tls(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
        bracketed = f"[{host}]" if host.version == 6 else str(host)
        self._drain_seconds = settings.drain_seconds
        self._grpc = grpc.server(
            ThreadPoolExecutor(MAX_CONNECTIONS, "clinfer-grpc"),
            interceptors=[access.TokenInterceptor(token, admin)] if token or admin else None,
            options=_GRPC_OPTIONS,
            maximum_concurrent_rpcs=MAX_CONNECTIONS,
        )
        port = self._bind(f"{bracketed}:{settings.port}", tls)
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
        defaults = NetworkOptions(max_batch=settings.max_batch)
        self.repository = Repository(engine, settings.paths, settings.config, defaults)
        self._service = service.RuntimeService(engine, info, handlers, importer, self.repository, log)
        regions = Regions(settings.named_shm, port, engine.settings.max_imports)
        self._oip = oip.InferenceService(engine, self.repository, regions, log, self._service.started)
        self._local_service = LocalService(engine, info.instance, handlers, importer, token)
        self._health = Health()
        self._set_health(serving=False)
        add_service(self._grpc, service.DESCRIPTOR, self._service, service.RAW_METHODS)
        add_service(self._grpc, oip.DESCRIPTOR, self._oip, oip.RAW_METHODS)
        self._health.add_to(self._grpc)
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
                    str(host), settings.metrics_port, make_registry(engine, info, log), token, tls
                )
            except OSError as error:
                raise UnavailableError(
                    f"cannot serve metrics on {bracketed}:{settings.metrics_port}: {error.strerror}; "
                    "choose another --metrics-port"
                ) from None
            undo.pop_all()
        self.metrics_url = f"{'https' if tls else 'http'}://{bracketed}:{self._metrics.server_port}/metrics"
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
        self._oip.streams.drain()
        self._local_service.draining = True
        self._local.stop()
        finished = self._local.wait(deadline) and stopped.wait(deadline - monotonic())
        self._metrics.stop()
        return finished and monotonic() < deadline

    def _bind(self, address: str, tls: Tls | None) -> int:
        try:
            if tls:
                return self._grpc.add_secure_port(address, tls.grpc)
            return self._grpc.add_insecure_port(address)
        except RuntimeError:
            raise UnavailableError(
                f"cannot listen on {address}: it is in use, or not this machine's; choose another --port"
            ) from None

    def _set_health(self, *, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in (health.OVERALL_HEALTH, *_SERVICES):
            self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)
