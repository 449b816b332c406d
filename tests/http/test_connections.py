"""Ports, what is not HTTP, and the drain."""

import socket
import subprocess
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from tests.http.calls import binary_request, call, connect, receive, send
from tests.servers import COMMAND, environment, wait_until
from tests.serving.models import X, Y, relu


def address_of(server):
    return "127.0.0.1", urlsplit(server.http_url).port


def test_a_second_server_is_refused_the_port(served):
    ports = ["--port=0", "--metrics-port=0", f"--http-port={address_of(served)[1]}"]
    command = [*COMMAND, "serve", "--backends=cpu", "--workers=1", *ports]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=60)
    assert done.returncode != 0
    assert "--http-port" in done.stderr


@pytest.mark.parametrize(
    "sent", [b"\x16\x03\x01\x00\r\n\r\n", b"GET /v2 HTTP/1.1\r\nA: " + b"a" * 20_000], ids=len
)
def test_what_is_not_http_is_refused_quietly(served, sent):
    with socket.create_connection(address_of(served), 30) as sock:
        sock.sendall(sent)
        assert b" 400 " in sock.recv(100)
    assert call(served, "/v2/health/ready").json == {"ready": True}
    assert "ERROR" not in served.log


def test_a_body_that_breaks_off_is_no_fault_of_the_servers(served):
    start = b"POST /v2/models/relu/infer HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\n"
    for header, rest in ((b"Content-Length: 99", b"{"), (b"Transfer-Encoding: chunked", b"1\r\n{\r\nzz\r\n")):
        with socket.create_connection(address_of(served), 30) as sock:
            sock.sendall(start + header + b"\r\n\r\n")
            assert b" 100 " in sock.recv(100)
            sock.sendall(rest)
    assert call(served, "/v2/health/ready").status == 200
    assert "ERROR" not in served.log


@pytest.mark.parametrize("workers", [0, 1])
def test_a_drain_answers_a_request_that_is_still_arriving(start_server, workers):
    server = start_server("--backends", "cpu", "--http-port", 0, "--workers", workers)
    with server.connect() as client:
        client.load_network(relu(), name="relu")
    body, headers = binary_request(X.tobytes())
    with closing(connect(server.http_url)) as busy, closing(connect(server.http_url)) as idle:
        headers |= {"Content-Length": str(len(body)), "Expect": "100-continue"}
        send(busy, "/v2/models/relu/infer", b"", headers)
        assert busy.sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 100"
        send(idle, "/v2")
        assert receive(idle).status == 200
        server.process.terminate()
        assert idle.sock.recv(1) == b""
        with socket.socket() as newcomer:
            wait_until(lambda: newcomer.connect_ex(address_of(server)))
        busy.send(body)
        answer = receive(busy)
        assert answer.binary == Y.tobytes()
        assert answer.headers["Connection"] == "close"
    assert server.process.wait(20) == 0
    assert server.log.endswith("stopped\n"), server.log
