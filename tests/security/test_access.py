"""TLS, the admin token, the socket's group, and what a caller with no token can hold."""

import os
import socket
import ssl
import stat
import struct
import subprocess
import threading
import urllib.parse
import urllib.request
from contextlib import ExitStack, suppress

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse
from numpy.testing import assert_array_equal

import clinfer
from clinfer.v1 import runtime_pb2 as pb
from clinfer_server.runtime import Engine, Settings
from clinfer_server.serving.metrics.endpoint import MAX_SCRAPERS
from clinfer_server.serving.server import Server
from clinfer_server.serving.settings import ServerSettings
from tests.http.calls import call, request
from tests.servers import COMMAND, ServerProcess, environment, wait_until
from tests.serving.models import X, Y, relu
from tests.serving.test_local_socket import connected, reply

USER, ADMIN = "user-secret", "admin-secret"
GROUP = 4242 if os.geteuid() == 0 else [os.getegid(), *os.getgroups()][-1]


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A folder of self-signed certificates, NAME.crt, with their keys."""
    folder = tmp_path_factory.mktemp("tls")
    for name in ("server", "client", "stranger"):
        command = (
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} "
            f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def credentials(pem, identity="client", trusted="server"):
    own = [(pem / f"{identity}.{kind}").read_bytes() for kind in ("key", "crt")] if identity else []
    return grpc.ssl_channel_credentials((pem / f"{trusted}.crt").read_bytes(), *own)


def tls_options(pem):
    return "--backends", "cpu", "--tls-cert", pem / "server.crt", "--tls-key", pem / "server.key"


@pytest.fixture(scope="module")
def guarded(pem):
    arguments = (*tls_options(pem), "--tls-client-ca", pem / "client.crt", "--socket-group", GROUP)
    tokens = {"CLINFER_TOKEN": USER, "CLINFER_ADMIN_TOKEN": ADMIN}
    with ServerProcess(*arguments, "--workers", 2, "--http-port", 0, env=tokens) as server:
        with server.connect(token=ADMIN, tls=credentials(pem)) as client:
            client.load_network(relu(), name="relu")
        yield server
        assert server.stop() == 0
        assert not any(word in server.log for word in ("Traceback", "secret")), server.log


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("token", [USER, ADMIN])
def test_either_token_runs_networks_over_mutual_tls(guarded, pem, transport, token):
    with guarded.connect(token=token, tls=credentials(pem), transport=transport) as client:
        assert_array_equal(client.network("relu").run({"x": X})["y"], Y)
        assert client.network("relu").bind({"x": (1,)}).run()["y"] == 0


def test_a_wrong_certificate_at_either_end_stops_the_call(guarded, pem):
    for tls in (
        None,
        credentials(pem, None),
        credentials(pem, "stranger"),
        credentials(pem, trusted="stranger"),
    ):
        with pytest.raises(clinfer.UnavailableError):
            guarded.connect(token=ADMIN, tls=tls)


def test_only_the_admin_token_loads_and_unloads(guarded, pem):
    with guarded.connect(token=USER, tls=credentials(pem)) as client:
        for action in (
            client.load_network,
            client.validate_network,
            lambda _: client.network("relu").unload(),
        ):
            with pytest.raises(clinfer.PermissionDeniedError, match="admin token"):
                action(relu())
        assert [network.name for network in client.networks()] == ["relu"]


def test_tls_without_client_certificates_and_an_admin_token_alone(start_server, pem, monkeypatch):
    server = start_server(*tls_options(pem), env={"CLINFER_ADMIN_TOKEN": ADMIN})
    monkeypatch.setenv("CLINFER_TLS_CA", str(pem / "server.crt"))
    with server.connect(token=ADMIN) as admin, server.connect(transport="grpc") as anyone:
        admin.load_network(relu(), name="relu")
        assert_array_equal(anyone.network("relu").run({"x": X})["y"], Y)
        with pytest.raises(clinfer.PermissionDeniedError):
            anyone.network("relu").unload()


def test_commands_take_certificates_from_the_environment(guarded, pem):
    files = {"CA": "server.crt", "CLIENT_CERT": "client.crt", "CLIENT_KEY": "client.key"}
    env = environment(**{f"CLINFER_TLS_{name}": str(pem / file) for name, file in files.items()})
    assert subprocess.check_output([*COMMAND, "health", "--address", guarded.address], env=env) == b"ready\n"


def https(pem, identity="client"):
    context = ssl.create_default_context(cafile=pem / "server.crt")
    if identity:
        context.load_cert_chain(pem / f"{identity}.crt", pem / f"{identity}.key")
    return context


def test_http_has_the_same_tls_and_tokens(guarded, pem):
    def status(path, body=None, token=None, identity="client"):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return call(guarded, path, body, headers, tls=https(pem, identity)).status

    infer = "/v2/models/relu/infer", request(X.tolist())
    assert [status(*infer, token) for token in (USER, ADMIN, "wrong", "\xff", None)] == [
        200,
        200,
        401,
        401,
        401,
    ]
    assert [status(path) for path in ("/v2/health/live", "/v2/health/ready")] == [200, 200]
    assert [status(path) for path in ("/v2", "/v2/models/relu/ready", "/v1/models")] == [401, 401, 401]
    assert [status(path, {}) for path in ("/v1/embeddings", "/v1/rerank")] == [401, 401]
    assert [status(f"/v2/repository/models/relu/{verb}", {}, USER) for verb in ("load", "unload")] == [
        403,
        403,
    ]
    assert status("/v2/repository/models/absent/unload", {}, ADMIN) == 404
    for identity in (None, "stranger"):
        with pytest.raises(OSError, match=r"CERTIFICATE_REQUIRED|UNKNOWN_CA|reset|EOF|closed|pipe"):
            status("/v2/health/live", identity=identity)


def test_failed_handshakes_leave_no_descriptors(guarded):
    def descriptors():
        return sum(front_end.num_fds() for front_end in guarded.front_ends())

    before = descriptors()
    for sent in (b"GET / HTTP/1.1\r\n\r\n", b"") * 50:
        with socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(guarded.http_url).port), 5) as sock:
            sock.sendall(sent)
            sock.shutdown(socket.SHUT_WR)
            with suppress(ConnectionResetError):
                sock.recv(1)
    wait_until(lambda: descriptors() <= before, 5)


def scrape(server, pem, identity="client"):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=https(pem, identity))
    request = urllib.request.Request(server.metrics_url, headers={"Authorization": f"Bearer {USER}"})
    with urllib.request.build_opener(*handlers).open(request, timeout=30) as answer:
        return answer.read().decode()


def test_metrics_have_the_same_tls_and_outlast_silent_callers(guarded, pem):
    with pytest.raises(OSError, match=r"CERTIFICATE_REQUIRED|reset|EOF|closed|pipe"):
        scrape(guarded, pem, identity=None)
    address = "127.0.0.1", urllib.parse.urlsplit(guarded.metrics_url).port
    with ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(address, 5)) for _ in range(MAX_SCRAPERS)]
        assert "clinfer_networks 1.0" in scrape(guarded, pem)
        assert silent[0].recv(1) == b""


def test_health_reads_the_request_only_of_a_caller_with_a_token(guarded, pem):
    over, unknown = threading.Event(), health_pb2.HealthCheckRequest(service="other")
    with grpc.secure_channel(guarded.address, credentials(pem)) as channel:
        health, token = health_pb2_grpc.HealthStub(channel), [("authorization", f"Bearer {USER}")]
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health.Check(unknown, metadata=token)
        assert next(health.Watch(unknown, metadata=token)).status == HealthCheckResponse.SERVICE_UNKNOWN
        answer = channel.stream_unary("/grpc.health.v1.Health/Check").future(
            iter(over.wait, True), timeout=20
        )
        try:
            assert HealthCheckResponse.FromString(answer.result()).status == HealthCheckResponse.SERVING
        finally:
            over.set()


@pytest.mark.parametrize("token", [USER + "\r", USER + " ", "sécret"])
def test_the_client_says_what_is_wrong_with_a_token(guarded, pem, token):
    with pytest.raises(clinfer.InvalidArgumentError, match="no space or line break"):
        guarded.connect(token=token, tls=credentials(pem))


def test_a_caller_with_no_token_cannot_send_a_large_frame(guarded):
    with connected(guarded) as sock:
        sock.sendall(struct.pack("<II", 1 << 30, 1))
        assert "may hold 4000 bytes" in pb.Error.FromString(reply(sock)[1]).message
        assert sock.recv(1) == b""


def test_a_group_is_let_in_to_the_socket(guarded):
    status = guarded.socket.stat()
    assert (stat.S_IMODE(status.st_mode), status.st_gid) == (0o660, GROUP)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tls_cert": "server.crt"}, "both --tls-cert and --tls-key"),
        ({"tls_client_ca": "client.crt"}, "both --tls-cert and --tls-key"),
        ({"tls_cert": "server.crt", "tls_key": "client.key"}, "cannot set up TLS"),
        ({"tls_cert": "missing.crt", "tls_key": "server.key"}, "missing.crt"),
        ({"socket_group": "0"}, "needs a --socket"),
        ({"socket_group": "no such group", "socket": "socket"}, "there is no group"),
        ({"admin_token": "two\nlines"}, "printable ASCII"),
    ],
)
def test_settings_that_cannot_work_are_refused(pem, settings, words):
    paths = {name: pem / value for name, value in settings.items() if name == "socket" or "tls" in name}
    with pytest.raises(clinfer.InvalidArgumentError, match=words):
        Server(Engine(Settings(backends=["cpu"])), ServerSettings(port=0, metrics_port=0, **settings | paths))
