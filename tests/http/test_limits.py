"""Callers that stall, against a server in this process whose limits are lowered."""

import socket
from contextlib import ExitStack, closing
from functools import partial
from http.client import IncompleteRead
from urllib.parse import urlsplit

import pytest

import clinfer
from clinfer_server.runtime import Engine, Settings
from clinfer_server.serving.front_end import front_end
from clinfer_server.serving.grpc.held_bytes import HeldBytes
from clinfer_server.serving.http import listener
from clinfer_server.serving.server import Server
from clinfer_server.serving.settings import ServerSettings
from tests.http.calls import binary_request, call, connect, receive, send
from tests.serving.models import relu

RELU = "/v2/models/relu/infer"
HELD_BYTES, CONNECTIONS = 48 << 20, 8


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    engine = Engine(Settings(backends=["cpu"]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(front_end, "HeldBytes", partial(HeldBytes, HELD_BYTES))
        patch.setattr(front_end, "MAX_CONNECTIONS", CONNECTIONS)
        path = tmp_path_factory.mktemp("s") / "s"
        server = Server(engine, ServerSettings(port=0, metrics_port=0, http_port=0, socket=path))
    assert [call(server, f"/v2/health/{kind}").status for kind in ("live", "ready")] == [200, 400]
    server.mark_ready()
    with clinfer.connect(server.address) as client:
        client.load_network(relu(), name="relu")
    yield server
    assert server.drain()
    engine.close()


def silent(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.http_url).port), 30)


def test_a_connection_that_sends_no_request_is_closed(small, monkeypatch):
    monkeypatch.setattr(listener, "GREETING_SECONDS", 0.5)
    with closing(connect(small.http_url)) as used:
        send(used, "/v2")
        assert receive(used).status == 200
        with silent(small) as sock:
            sock.sendall(b"GET /v2 HT")
            assert sock.recv(1) == b""
        send(used, "/v2")
        assert receive(used).status == 200


def test_a_newcomer_takes_the_place_of_the_connection_that_was_silent_longest(small, monkeypatch):
    monkeypatch.setattr(listener, "GREETING_SECONDS", 300)
    with ExitStack() as stack:
        first, *_ = [stack.enter_context(silent(small)) for _ in range(CONNECTIONS)]
        assert call(small, "/v2").status == 200
        assert first.recv(1) == b""


def test_a_caller_that_does_not_read_loses_its_reply_to_one_that_does(small):
    with closing(connect(small.http_url)) as stalled:
        send(stalled, RELU, *binary_request(bytes(40 << 20)))
        reply = stalled.getresponse()
        assert call(small, RELU, *binary_request(bytes(16 << 20))).binary == bytes(16 << 20)
        with pytest.raises((IncompleteRead, ConnectionResetError)):
            reply.read()


def test_a_body_counts_while_it_arrives(small):
    with closing(connect(small.http_url)) as connection:
        body, headers = binary_request(bytes(HELD_BYTES))
        send(connection, RELU, body, headers | {"Content-Length": str(1 << 30)})
        answer = receive(connection)
    assert answer.status == 429
    assert "this connection holds the most" in answer.json["error"]
    assert call(small, RELU, *binary_request(bytes(40 << 20))).status == 200
