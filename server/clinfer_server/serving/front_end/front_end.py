"""A front end: it answers gRPC and HTTP, and gives the engine only what has been authenticated and read."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from clinfer.errors import UnavailableError
from clinfer.wire import fragments
from clinfer.wire.fields import MAX_MESSAGE_BYTES
from clinfer_server.serving import native
from clinfer_server.serving.auth import Tokens
from clinfer_server.serving.front_end import port
from clinfer_server.serving.grpc.held_bytes import HeldBytes
from clinfer_server.serving.grpc.interceptor import Interceptor, Serve, ServeControl
from clinfer_server.serving.grpc.servers import GrpcServer
from clinfer_server.serving.grpc.streams import MAX_READ_AHEAD, Streams
from clinfer_server.serving.grpc.workloads import UnaryWorkload, Workloads
from clinfer_server.serving.http.browsers import BrowserPolicy
from clinfer_server.serving.oip import inference
from clinfer_server.serving.settings import GREETING_SECONDS, MAX_CONNECTIONS
from clinfer_server.serving.tls import Pem
from clinfer_server.serving.workload import Submitter

if TYPE_CHECKING:
    from clinfer_server.serving.http.listener import Listener

_GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_allowed_incoming_connections", MAX_CONNECTIONS),
    ("grpc.server_handshake_timeout_ms", GREETING_SECONDS * 1000),
    # By default a caller whose machine has vanished would keep its calls for two hours.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    # By default a caller that pings more often than every five minutes is thrown out.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]


class HttpSettings(NamedTuple):
    host: port.Host
    port: int
    browsers: BrowserPolicy


@dataclass(frozen=True)
class FrontEndSettings:
    address: str
    server_type: type[GrpcServer]
    tokens: Tokens
    pem: Pem | None
    processes: int
    """How many share the ports, which are reserved for them. With 0, the one front end has them alone."""
    http: HttpSettings | None = None
    is_traced: bool = False


class FrontEnd:
    """It listens from the moment it is made."""

    def __init__(self, settings: FrontEndSettings, submitter: Submitter, serve_control: ServeControl) -> None:
        fragments.keep_freed_memory()
        server = settings.server_type([*_GRPC_OPTIONS, ("grpc.so_reuseport", int(settings.processes > 0))])
        workloads = Workloads(submitter, HeldBytes(), server.run_blocking, settings.is_traced)
        self._streams = streams = Streams(workloads, MAX_READ_AHEAD // (settings.processes or 1))
        own, open_inference = (f"/{each.DESCRIPTOR.full_name}/" for each in (native, inference))
        methods: dict[str, Serve] = {
            own + "EnqueueWorkload": partial(UnaryWorkload, workloads, native.RequestReader(), "unary"),
            own + "StreamWorkloads": lambda call: streams.serve(native.RequestReader(), "stream", call),
            open_inference + "ModelInfer": partial(UnaryWorkload, workloads, inference.read_request, "oip"),
            # Triton's clients may leave ids out and rely on the order.
            open_inference + "ModelStreamInfer": partial(
                streams.serve, inference.read_request, "oip_stream", ordered=True
            ),
        }
        if not server.listen(settings.address, settings.pem.credentials() if settings.pem else None):
            raise UnavailableError(f"gRPC cannot listen on {settings.address}")
        server.start(Interceptor(settings.tokens, methods, serve_control))
        self._servers: list[GrpcServer | Listener] = [server]
        if settings.http:
            self._servers.append(_serve_http(settings, settings.http, workloads, serve_control))

    def wait_until_listening(self) -> None:
        """It is already."""

    def cancel_streams(self, keys: Collection[str]) -> None:
        self._streams.cancel(keys)

    def drain(self) -> None:
        """Refuse new calls, and end each stream once what it has sent is answered."""
        for server in self._servers:
            server.stop()
        self._streams.drain()

    def wait(self, deadline: float | None) -> bool:
        """After `drain`: whether every call ended in time. Any other is cancelled."""
        late = [each for each in self._servers if not each.stopped.wait(deadline and deadline - monotonic())]
        for server in late:
            server.cancel_calls()
        return not late


def _serve_http(
    settings: FrontEndSettings, http: HttpSettings, workloads: Workloads, serve_control: ServeControl
) -> "Listener":
    """A front end without HTTP is spared the time and memory of these imports."""
    from clinfer_server.serving.http.api import Api
    from clinfer_server.serving.http.listener import Listener

    try:
        sock = port.listen(http.host, http.port, is_shared=settings.processes > 0)
    except OSError as error:
        raise UnavailableError(f"HTTP cannot listen on port {http.port}: {error.strerror}") from None
    listener = Listener(sock, settings.pem, MAX_CONNECTIONS, "clinfer-http-loop")
    workloads = replace(workloads, run_blocking=listener.run_blocking)
    listener.start(Api(settings.tokens, http.browsers, workloads, serve_control).handle)
    return listener
