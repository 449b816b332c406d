"""When a connection's thread stays awake for the next request."""

import socket
import threading
from time import monotonic

import pytest

from clinfer_server.serving import lingering


@pytest.fixture
def ends(monkeypatch):
    monkeypatch.setattr(lingering, "SECONDS", 60)
    client, server = socket.socketpair()
    with client, server:
        yield client, server.fileno()


@pytest.mark.parametrize("ending", ["a request", "another connection"])
def test_it_lingers_only_for_a_lone_client_in_a_loop(ends, ending):
    client, descriptor = ends
    shared = lingering.Lingering()
    shared.after_reply(descriptor, monotonic())  # its first request
    shared.after_reply(descriptor, monotonic() + 61)  # one after a pause
    thread = threading.Thread(target=shared.after_reply, args=(descriptor, monotonic()))
    thread.start()
    thread.join(0.05)
    assert thread.is_alive()
    if ending == "a request":
        client.send(b"x")
    else:
        shared.after_reply(client.fileno(), monotonic())
    thread.join(20)
    assert not thread.is_alive()
