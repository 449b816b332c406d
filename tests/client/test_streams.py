"""The client over gRPC, with grpcio's private layer as it is, and with that layer changed."""

import threading

import grpc
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clinfer
from clinfer.remote import streams
from clinfer.remote.segregated_call import SegregatedStream
from tests.servers import ServerProcess, wait_until
from tests.serving.models import FOR_EVER, X, Y, counter, relu


@pytest.fixture(scope="module")
def private():
    with ServerProcess("--backends", "cpu") as process, process.connect() as client:
        client.load_network(relu(), name="relu")
        client.load_network(counter(), name="counter")
        yield process


@pytest.fixture(autouse=True)
def unchosen(monkeypatch):
    monkeypatch.setattr(streams, "_chosen", None)


@pytest.fixture(params=[SegregatedStream, streams.PublicStream])
def client(request, private, monkeypatch, caplog):
    is_broken = request.param is streams.PublicStream
    if is_broken:
        monkeypatch.setattr("clinfer.remote.segregated_call.import_module", lambda _: grpc)  # as if it moved
    with private.connect(transport="grpc") as connected, private.connect(transport="grpc"):
        assert streams._chosen is request.param
        yield connected
    assert sum("public streams" in record.message for record in caplog.get_records("setup")) == is_broken
    assert not caplog.get_records("call")


def test_small_and_fragmented_requests_and_errors(client):
    net, large = client.network("relu"), np.tile(X, 1 << 18)
    assert_array_equal(net.run({"x": X})["y"], Y)
    with pytest.raises(clinfer.InvalidArgumentError, match="expected shape"):
        net.run({"x": [X]})
    assert_array_equal(net.run({"x": large})["y"], np.tile(Y, 1 << 18))


@pytest.mark.parametrize("repeats", [1, 1 << 21], ids=["waiting for the reply", "stuck sending"])
def test_a_deadline_holds_when_the_server_is_silent(client, private, repeats):
    net = client.network("relu")
    with private.frozen(), pytest.raises(clinfer.DeadlineExceededError):
        net.run({"x": np.tile(X, repeats)}, timeout=0.1)
    assert_array_equal(net.run({"x": X})["y"], Y)


def test_cancelling_stops_the_run(client, private):
    net = client.network("counter")
    future = net.submit({"steps": FOR_EVER})
    wait_until(lambda: private.metric("clinfer_running_requests"))
    assert future.cancel()
    wait_until(lambda: not private.metric("clinfer_running_requests"))
    assert net.run({"steps": 3})["count"] == 3


def test_closing_ends_a_request_and_leaves_no_thread(client, private):
    before = set(threading.enumerate())
    with private.connect(transport="grpc") as other:
        future = other.network("counter").submit({"steps": FOR_EVER})
        wait_until(lambda: private.metric("clinfer_running_requests"))
    with pytest.raises(clinfer.UnavailableError, match="closed"):
        future.result(20)
    wait_until(lambda: set(threading.enumerate()) <= before)
    wait_until(lambda: not private.metric("clinfer_running_requests"))


def test_a_silent_server_is_not_taken_for_a_broken_grpcio(private):
    def check_server():
        raise clinfer.UnavailableError("no answer")

    with grpc.insecure_channel(private.address) as channel:
        with private.frozen(), pytest.raises(clinfer.UnavailableError):
            streams.stream_type(channel, (), 0.05, check_server)
        assert streams.stream_type(channel, (), 20, check_server) is SegregatedStream
