"""Starting, stopping and restarting, and who gets in."""

import ctypes
import re
import signal
import socket
import subprocess
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from numpy.testing import assert_array_equal

import clinfer
from clinfer.v1 import runtime_pb2 as pb
from tests.servers import COMMAND, environment, wait_until
from tests.serving.models import FOR_EVER, X, Y
from tests.serving.test_given_up import held
from tests.serving.test_local_socket import REQUEST, connected, frame, reply

CPU = ("--backends", "cpu")


def refusal(*arguments):
    command = [*COMMAND, "serve", *CPU, "--port", "0", "--metrics-port", "0", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment())
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


def test_a_second_server_on_the_same_port_or_socket_exits(private, tmp_path):
    metrics_port = private.metrics_url.split(":")[2].removesuffix("/metrics")
    assert "another --port" in refusal("--port", private.port)
    assert "another --metrics-port" in refusal("--metrics-port", metrics_port)
    assert "another --socket" in refusal("--socket", private.socket)
    with private.connect() as client:
        assert client.network("relu").bind({"x": (1,)}).run()["y"] == 0


def test_a_file_at_the_socket_path_is_kept(private):
    notes = private.socket.with_name("notes")
    notes.write_text("mine")
    assert "another --socket" in refusal("--socket", notes)
    assert notes.read_text() == "mine"


def test_an_open_address_needs_a_token():
    assert "--insecure" in refusal("--host", "0.0.0.0")


def test_a_broken_model_is_named(tmp_path):
    (tmp_path / "broken.onnx").write_text("<html></html>")
    assert f"cannot load {tmp_path}/broken.onnx" in refusal(tmp_path)


def test_no_server():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*reserved.getsockname())
        for wait in (0, 0.1):
            with pytest.raises(clinfer.UnavailableError, match=address):
                clinfer.connect(address, wait=wait)


@contextmanager
def workers_stopped(server):
    """No run on the cpu backend ends until the block does."""
    children = psutil.Process(server.process.pid).children(recursive=True)
    workers = [child for child in children if child.name() == "clinfer-worker"]
    try:
        for worker in workers:
            worker.suspend()
        wait_until(lambda: all(worker.status() == psutil.STATUS_STOPPED for worker in workers))
        yield
    finally:
        for worker in workers:
            worker.resume()


def test_sigterm_finishes_requests_and_exits_cleanly(start_server, model_folder):
    server = start_server(model_folder, *CPU, "--drain-seconds", "120")
    with (
        server.connect() as local,
        server.connect(transport="grpc") as remote,
        server.connect(transport="grpc") as idle,
    ):
        idle.network("relu").run({"x": X})
        bindings = [client.network("counter").bind() for client in (local, remote)]
        for io in bindings:
            io.inputs["steps"][...] = 100_000
        with workers_stopped(server):
            futures = [io.submit() for io in bindings]
            wait_until(lambda: held(server) == 2)
            server.process.terminate()
            wait_until(lambda: not server.socket.exists())
        assert server.process.wait(60) == 0  # so the idle stream was not waited for
        assert [future.result()["count"] for future in futures] == [100_000] * 2
        with pytest.raises(clinfer.UnavailableError):
            idle.network("relu")
    assert server.log.endswith("stopped\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_server_whichever_thread_takes_it(start_server, number):
    server = start_server(*CPU, wrapper=["env", "--default-signal=INT"])  # a background job ignores it
    process = psutil.Process(server.process.pid)
    wait_until(lambda: process.status() == psutil.STATUS_SLEEPING)
    for thread in process.threads():
        blocked = re.search(r"SigBlk:\s(\w+)", Path(f"/proc/{thread.id}/status").read_text())[1]
        if thread.id != process.pid and not int(blocked, 16):
            break
    assert ctypes.CDLL(None).tgkill(process.pid, thread.id, number) == 0
    assert server.process.wait(60) == 0
    assert server.log.endswith("stopped\n")


def test_draining_has_a_limit(start_server, model_folder):
    server = start_server(model_folder, *CPU, "--drain-seconds", "0.1")
    with server.connect() as client, ThreadPoolExecutor() as threads:
        endless = threads.submit(client.network("counter").run, {"steps": FOR_EVER})
        wait_until(lambda: server.metric("clinfer_running_requests"))
        assert server.stop() == 0
        assert isinstance(endless.exception(), clinfer.UnavailableError)
    assert "still running" in server.log


def test_clients_survive_a_crash_and_old_imports_are_refused(start_server, model_folder):
    first = start_server(model_folder, *CPU)
    with first.connect() as local, first.connect(transport="grpc") as remote:
        nets = [client.network("relu") for client in (local, remote)]
        stale = [net.bind({"x": (4,)}) for net in nets]
        first.process.kill()
        first.process.wait()
        start_server(model_folder, *CPU, "--port", first.port, "--socket", first.socket)
        for net, old in zip(nets, stale, strict=True):
            io = net.bind({"x": (4,)})
            io.inputs["x"][...] = X
            assert_array_equal(io.run()["y"], Y)
            assert_array_equal(net.run({"x": X})["y"], Y)
            with pytest.raises(clinfer.NotFoundError, match="import the memory again"):
                old.run()


def test_a_token_guards_all_but_health(start_server, model_folder):
    server = start_server(model_folder, *CPU, env={"CLINFER_TOKEN": "open sesame"})
    for token in (None, "open", "open sesame!"):
        with pytest.raises(clinfer.UnauthenticatedError, match="CLINFER_TOKEN"):
            server.connect(token=token)
    for transport in ("auto", "grpc"):
        with server.connect(token="open sesame", transport=transport) as client:
            assert client.network("relu").bind({"x": (1,)}).run()["y"] == 0

    with grpc.insecure_channel(server.address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
        for method in pb.DESCRIPTOR.services_by_name["Runtime"].methods:
            call = channel.stream_stream(f"/clinfer.v1.Runtime/{method.name}")(iter([b""]))
            assert call.code() == grpc.StatusCode.UNAUTHENTICATED
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            ProtoReflectionDescriptorDatabase(channel).get_services()

    for opening in (frame(5, REQUEST), frame(1, b"open")):
        with connected(server) as sock:
            sock.sendall(opening)
            assert (reply(sock)[0], sock.recv(1)) == (16, b"")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        server.scrape()
    assert "clinfer_networks 2.0" in server.scrape({"Authorization": "Bearer open sesame"})
    assert "sesame" not in server.log
