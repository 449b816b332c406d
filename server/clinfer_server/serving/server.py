"""A server's life: listen, become ready, drain."""

import secrets
import threading
from contextlib import ExitStack
from functools import partial
from time import monotonic
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from clinfer import __version__
from clinfer.descriptions import NetworkOptions
from clinfer.errors import InvalidArgumentError, UnavailableError
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire.fields import MAX_MESSAGE_BYTES
from clinfer_server.runtime import Engine
from clinfer_server.serving import auth
from clinfer_server.serving.admission import AdmissionControl
from clinfer_server.serving.grpc import health, service
from clinfer_server.serving.grpc.interceptor import Interceptor
from clinfer_server.serving.grpc.streams import Streams
from clinfer_server.serving.handler import WorkloadHandler
from clinfer_server.serving.imports import Importer
from clinfer_server.serving.local import listener
from clinfer_server.serving.local.event_loop import EventLoop
from clinfer_server.serving.local.service import LocalService
from clinfer_server.serving.metrics.collector import make_registry
from clinfer_server.serving.metrics.endpoint import MetricsEndpoint
from clinfer_server.serving.metrics.request_log import RequestLog
from clinfer_server.serving.models.repository import Repository
from clinfer_server.serving.oip import service as oip
from clinfer_server.serving.oip.regions import Regions
from clinfer_server.serving.settings import (
    GREETING_SECONDS,
    MAX_CALLS,
    MAX_CONNECTIONS,
    MAX_HEALTH_CALLS,
    ServerSettings,
)
from clinfer_server.serving.tls import Tls, load_tls

_GRPC_OPTIONS = [
    ("grpc.so_reuseport", 0),  # by default a second server would silently share the port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_allowed_incoming_connections", MAX_CONNECTIONS),
    ("grpc.server_handshake_timeout_ms", GREETING_SECONDS * 1000),
    # By default a caller whose machine has vanished would keep its calls' threads for two hours.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    # By default a caller that pings more often than every five minutes is thrown out.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]
_MOST_THREADS = 2 * MAX_CALLS + MAX_HEALTH_CALLS
"""A call that was evicted, or that is being refused, has a thread for a moment too."""
_SERVICES = (service.DESCRIPTOR.full_name, oip.DESCRIPTOR.full_name)
_REFLECTION: Any = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]


class Server:
    """It listens from the moment it is made; health says NOT_SERVING until `mark_ready`."""

    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        host = auth.resolve(settings.host)
        if not (host.is_loopback or settings.token or settings.insecure):
            raise InvalidArgumentError(
                f"other machines can reach {settings.host}: set a token in CLINFER_TOKEN, "
                "or pass --insecure to let anyone in"
            )
        if settings.socket_group and not settings.socket:
            raise InvalidArgumentError(
                "the default socket's folder is private: --socket-group needs a --socket elsewhere"
            )
        tokens = auth.Tokens(settings.token, settings.admin_token)
        tls = load_tls(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
        bracketed = f"[{host}]" if host.version == 6 else str(host)
        self._drain_seconds = settings.drain_seconds
        threads = engine.threads
        self._grpc = grpc.server(threads, options=_GRPC_OPTIONS, maximum_concurrent_rpcs=_MOST_THREADS)  # type: ignore[arg-type]
        port = self._bind(f"{bracketed}:{settings.port}", tls)
        self.address = f"{bracketed}:{port}"
        self.socket_path = (settings.socket or listener.default_path(str(host), port)).absolute()
        info = pb.ServerInfo(
            version=__version__,
            device=engine.device.name if engine.device else "",
            device_kind=engine.device.kind if engine.device else "",
            backends=engine.backends,
            socket_path=str(self.socket_path),
            instance=secrets.token_bytes(16),
        )

        log = RequestLog(engine)
        handlers = partial(WorkloadHandler, engine, log)
        importer = Importer(engine, settings.named_shm)
        defaults = NetworkOptions(max_batch=settings.max_batch)
        self.repository = Repository(engine, log, settings.paths, settings.named, settings.config, defaults)
        self._streams = streams = Streams(threads)
        self._started = started = threading.Event()
        self._health = health.Health(_SERVICES)
        self._local_service = LocalService(
            engine, EventLoop(threads), info.instance, handlers, importer, tokens.caller
        )
        regions = Regions(settings.named_shm, port, engine.settings.max_imports)
        self._add_services(
            tokens,
            service.RuntimeService(
                engine, info, handlers, importer, self.repository, threads, streams, started
            ),
            oip.InferenceService(engine, self.repository, regions, log, streams, started),
        )

        with ExitStack() as undo:
            self._local = listener.LocalListener(
                self.socket_path, settings.socket_group, self._local_service.start
            )
            undo.callback(self._local.stop)
            try:
                self._metrics = MetricsEndpoint(
                    str(host), settings.metrics_port, make_registry(engine, info, log), tokens.caller, tls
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
        self._started.set()
        self._health.start()

    def drain(self) -> bool:
        """Refuse new requests and answer those in progress. False if some ran out of time."""
        deadline = monotonic() + self._drain_seconds
        self._health.stop()
        stopped = self._grpc.stop(self._drain_seconds)
        self._started.set()  # lets go of the calls that wait for the first networks
        self._streams.drain()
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

    def _add_services(
        self, tokens: auth.Tokens, runtime: service.RuntimeService, inference: oip.InferenceService
    ) -> None:
        authenticated = Interceptor(self._grpc, tokens, AdmissionControl(MAX_CALLS, "calls in progress"))
        authenticated.add(service.DESCRIPTOR, runtime, service.RAW_METHODS)
        authenticated.add(oip.DESCRIPTOR, inference, oip.RAW_METHODS)
        names = [*_SERVICES, health.DESCRIPTOR.full_name, _REFLECTION.full_name]
        authenticated.add(_REFLECTION, reflection.ReflectionServicer(names))
        public = Interceptor(
            self._grpc, tokens, AdmissionControl(MAX_HEALTH_CALLS, "health calls"), public=True
        )
        public.add(health.DESCRIPTOR, self._health)
