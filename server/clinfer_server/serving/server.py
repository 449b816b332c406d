"""A server's life: listen, become ready, drain."""

import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from time import monotonic
from typing import Any

from grpc_reflection.v1alpha import reflection, reflection_pb2

from clinfer import __version__
from clinfer.descriptions import NetworkOptions
from clinfer.errors import InvalidArgumentError, UnavailableError
from clinfer.v1 import runtime_pb2 as pb
from clinfer_server.runtime import Engine
from clinfer_server.serving import auth, native
from clinfer_server.serving.engine_submitter import EngineSubmitter
from clinfer_server.serving.front_end.front_end import FrontEnd, FrontEndSettings, HttpSettings
from clinfer_server.serving.front_end.port import Host, listen, reserve
from clinfer_server.serving.front_end.supervisor import Supervisor
from clinfer_server.serving.grpc import health
from clinfer_server.serving.grpc.control import ControlMethods
from clinfer_server.serving.grpc.servers import server_type
from clinfer_server.serving.grpc.service import RuntimeService
from clinfer_server.serving.grpc.stream_keys import CancelledKeys
from clinfer_server.serving.handler import WorkloadHandler
from clinfer_server.serving.http.browsers import BrowserPolicy, name_of
from clinfer_server.serving.imports import Importer
from clinfer_server.serving.local import listener
from clinfer_server.serving.local.event_loop import EventLoop
from clinfer_server.serving.local.service import LocalService
from clinfer_server.serving.metrics.collector import make_registry
from clinfer_server.serving.metrics.endpoint import serve_metrics
from clinfer_server.serving.metrics.request_log import RequestLog
from clinfer_server.serving.models.repository import Repository
from clinfer_server.serving.models.watcher import Watcher
from clinfer_server.serving.oip import inference
from clinfer_server.serving.oip.regions import Regions
from clinfer_server.serving.oip.resolver import Resolver
from clinfer_server.serving.oip.service import InferenceService
from clinfer_server.serving.settings import ServerSettings
from clinfer_server.serving.tls import load_tls
from clinfer_server.serving.workload import Submitter

_SERVICES = (native.DESCRIPTOR.full_name, inference.DESCRIPTOR.full_name)
_REFLECTION: Any = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]


class Server:
    """It starts to listen when it is made; health says NOT_SERVING until `mark_ready`."""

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
        browsers = _browser_policy(host, settings)
        pem = load_tls(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
        bracketed = f"[{host}]" if host.version == 6 else str(host)
        self._drain_seconds = settings.drain_seconds
        with ExitStack() as undo:
            port = _number(undo.enter_context(_bind(reserve, host, settings.port, "--port")))
            http = None
            if settings.http_port is not None:
                held = undo.enter_context(_bind(reserve, host, settings.http_port, "--http-port"))
                http = HttpSettings(host, _number(held), browsers)
            self._ports = undo.pop_all()
            """Reserved for the front ends."""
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
        self.watcher = Watcher(self.repository)
        self._started = started = threading.Event()
        self._health = health.Health(_SERVICES)
        self._cancelled_keys = CancelledKeys()
        loop = EventLoop(engine.threads, engine.is_idle)
        self._local_service = LocalService(engine, loop, info.instance, handlers, importer, tokens.caller)
        regions = Regions(settings.named_shm, port, engine.settings.max_imports, http.port if http else None)
        submitter: Submitter = EngineSubmitter(
            engine, log, Resolver(self.repository, regions), self._cancelled_keys
        )
        self._traces = None
        if settings.otlp_endpoint:
            from clinfer_server.serving.metrics.traces import TracingSubmitter

            submitter = self._traces = TracingSubmitter(submitter, settings.otlp_endpoint)
        self._runtime = RuntimeService(
            engine, info, importer, self.repository, engine.threads, self._cancel_streams, started
        )
        control = self._control_methods(
            engine, self._runtime, InferenceService(engine, self.repository, regions, log, started)
        )

        with ExitStack() as undo:
            undo.callback(self._ports.close)
            self._local = listener.LocalListener(
                self.socket_path, settings.socket_group, self._local_service.start
            )
            undo.callback(self._local.stop)
            scraped = undo.enter_context(_bind(listen, host, settings.metrics_port, "--metrics-port"))
            shared = FrontEndSettings(
                self.address, server_type(), tokens, pem, settings.workers, http, bool(self._traces)
            )
            self._front_ends: Supervisor | FrontEnd
            if settings.workers:
                self._front_ends = Supervisor(shared, submitter, control.serve, engine, loop)
            else:
                self._ports.close()
                self._front_ends = FrontEnd(shared, submitter, control.serve)
            undo.pop_all()
        supervisor = self._front_ends if isinstance(self._front_ends, Supervisor) else None
        registry = make_registry(engine, info, log, supervisor)
        self._metrics = serve_metrics(scraped, registry, tokens.caller, pem, browsers)
        site = f"{'https' if pem else 'http'}://{bracketed}"
        self.metrics_url = f"{site}:{_number(scraped)}/metrics"
        self.http_url = f"{site}:{http.port}" if http else None

    def mark_ready(self) -> None:
        self._front_ends.wait_until_listening()
        self._started.set()
        self._health.start()

    def drain(self) -> bool:
        """Refuse new requests and answer those in progress. False if some ran out of time."""
        deadline = monotonic() + self._drain_seconds
        self._health.stop()
        self._runtime.stop()
        self._front_ends.drain()
        self._ports.close()  # a successor may start while this server drains
        self._started.set()  # lets go of the calls that wait for the first networks
        self._local_service.draining = True
        self._local.stop()
        finished = all(
            [self._local.wait(deadline), self._front_ends.wait(deadline), self.watcher.stop(deadline)]
        )
        self._metrics.stop()
        finished = finished and monotonic() < deadline
        if self._traces:
            self._traces.close()
        return finished

    def _cancel_streams(self, keys: list[str]) -> None:
        self._cancelled_keys.add(keys)
        self._front_ends.cancel_streams(keys)

    def _control_methods(
        self, engine: Engine, runtime: RuntimeService, open_inference: InferenceService
    ) -> ControlMethods:
        control = ControlMethods(engine.threads)
        control.add(native.DESCRIPTOR, runtime)
        control.add(inference.DESCRIPTOR, open_inference)
        control.add(health.DESCRIPTOR, self._health)
        names = [*_SERVICES, health.DESCRIPTOR.full_name, _REFLECTION.full_name]
        control.add(_REFLECTION, reflection.ReflectionServicer(names))
        return control


def _bind(bind: Callable[[Host, int], socket.socket], host: Host, port: int, option: str) -> socket.socket:
    try:
        return bind(host, port)
    except OSError:
        address = f"[{host}]:{port}" if host.version == 6 else f"{host}:{port}"
        raise UnavailableError(
            f"cannot listen on {address}: it is in use, or not this machine's; choose another {option}"
        ) from None


def _number(sock: socket.socket) -> int:
    return int(sock.getsockname()[1])


def _browser_policy(host: Host, settings: ServerSettings) -> BrowserPolicy:
    """A page has no token. A server that is open to other machines is called by names that it cannot know."""
    names = (settings.host, socket.gethostname(), *settings.allowed_hosts)
    checks_host = settings.allowed_hosts or (host.is_loopback and not settings.token)
    return BrowserPolicy(
        frozenset(map(name_of, names)) if checks_host else None,
        frozenset(origin.lower() for origin in settings.allowed_origins),
    )
