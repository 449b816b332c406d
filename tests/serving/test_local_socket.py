"""The local socket, spoken to as docs/protocol.md describes it."""

import os
import socket
import stat
import struct
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
import psutil
import pytest
from numpy.testing import assert_array_equal

import clinfer
from clinfer.remote import socket_connection
from clinfer.v1 import runtime_pb2 as pb
from clinfer.v1.runtime_pb2_grpc import RuntimeStub
from clinfer_server.serving.local.listener import default_path
from tests.servers import environment, wait_until
from tests.serving.models import X, Y

EXAMPLES = Path(__file__).parents[2] / "examples"
TENSOR = {"name": "x", "dtype": pb.DATA_TYPE_FLOAT32, "shape": [4]}
REQUEST = pb.WorkloadRequest(network="relu", inputs=[TENSOR | {"data": X.tobytes()}]).SerializeToString()


@contextmanager
def connected(server):
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(str(server.socket))
        assert sock.recv(24, socket.MSG_WAITALL)[:8] == b"clinfer1"
        yield sock


def frame(method, body):
    return struct.pack("<II", len(body), method) + body


def reply(sock):
    size, status = struct.unpack("<II", sock.recv(8, socket.MSG_WAITALL))
    return status, sock.recv(size, socket.MSG_WAITALL) if size else b""


def test_the_socket_is_private(private):
    assert stat.S_IMODE(private.socket.stat().st_mode) == 0o600


def test_the_default_folder_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    path = default_path("127.0.0.1", 8001)
    assert path == tmp_path / "clinfer/127.0.0.1-8001.sock"
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700


def test_the_client_finds_the_socket_by_itself(private):
    for transport, used in (("auto", "local"), ("grpc", "stream")):
        before = private.metric("clinfer_requests_total", transport=used)
        with private.connect(transport=transport) as client:
            client.network("relu").run({"x": X})
        assert private.metric("clinfer_requests_total", transport=used) == before + 1


@pytest.mark.parametrize("disabled", ["", "spinning"])
def test_a_connection_that_polls_for_a_gpu_gets_replies_errors_and_hangups(private, monkeypatch, disabled):
    spins = []
    monkeypatch.setenv("CLINFER_DISABLE", disabled)
    monkeypatch.setattr(os, "sched_yield", lambda: spins.append(None))
    monkeypatch.setattr(socket_connection, "POLLED_SECONDS", 60)
    monkeypatch.setattr(socket_connection, "_EARLY_SECONDS", 60)
    monkeypatch.setattr(socket_connection, "_LONG_SECONDS", 60)
    with grpc.insecure_channel(private.address) as channel:
        info = RuntimeStub(channel).GetServerInfo(pb.GetServerInfoRequest())
    assert bool(info.device_kind) == bool(info.device)
    info.device_kind = "gpu"
    with closing(socket_connection.SocketConnection(info, None, 20)) as connection:
        for _ in range(50):
            assert (
                pb.WorkloadResponse.FromString(connection.exchange([REQUEST])).outputs[0].data == Y.tobytes()
            )
        assert bool(spins) == (not disabled)
        with pytest.raises(clinfer.NotFoundError):
            connection.exchange([pb.WorkloadRequest(network="missing").SerializeToString()])
        connection.interrupt()
        with pytest.raises(OSError, match="Broken pipe"):
            connection.exchange([REQUEST])


def test_a_stalled_sender_holds_up_no_one_and_may_go_on(private):
    message = frame(5, REQUEST)
    with connected(private) as slow, private.connect() as client:
        for part in (message[:3], message[3:11], message[11:]):
            assert_array_equal(client.network("relu").run({"x": X})["y"], Y)
            slow.sendall(part)
        status, body = reply(slow)
    assert (status, pb.WorkloadResponse.FromString(body).outputs[0].data) == (0, Y.tobytes())


@pytest.mark.parametrize(("method", "body"), [(99, b""), (5, b"\xff"), (2, b"\xff"), (4, b"\xff")])
def test_a_bad_body_fails_alone(private, method, body):
    with connected(private) as sock:
        sock.sendall(frame(method, body))
        status, error = reply(sock)
        assert (status, pb.Error.FromString(error).kind) == (3, "InvalidArgumentError")
        sock.sendall(frame(5, REQUEST))
        assert reply(sock)[0] == 0


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (struct.pack("<II", 2**32 - 1, 5), "may hold 2147483647 bytes"),
        (frame(5, REQUEST) * 2, "before the last"),
    ],
    ids=["too long", "two at once"],
)
def test_bad_framing_is_explained_and_ends_the_connection(private, message, words):
    with connected(private) as sock:
        sock.sendall(message)
        assert words in pb.Error.FromString(reply(sock)[1]).message
        assert sock.recv(1) == b""


def test_refused_descriptors_are_closed(private):
    request = pb.ImportRequest(network="relu", tensors=[TENSOR | {"descriptor": 0}]).SerializeToString()
    with connected(private) as sock, os.fdopen(os.memfd_create("unsealed")) as unsealed:
        before = psutil.Process(private.process.pid).num_fds()
        for _ in range(5):
            socket.send_fds(sock, [frame(2, request)], [unsealed.fileno()] * 10)
            assert "not sealed" in pb.Error.FromString(reply(sock)[1]).message
        wait_until(lambda: psutil.Process(private.process.pid).num_fds() <= before)


BUSY_CLIENT = """
import sys, clinfer
io = clinfer.connect(sys.argv[1]).network("relu").bind({"x": (1 << 20,)})
print(flush=True)
for _ in range(100_000):
    io.run()
"""


def test_a_killed_client_leaves_nothing_and_disturbs_no_one(private):
    def mappings():
        return Path(f"/proc/{private.process.pid}/maps").read_text().count("memfd:clinfer")

    with private.connect() as client:
        io = client.network("relu").bind({"x": (4,)})
        own = mappings()
        with subprocess.Popen(
            [sys.executable, "-c", BUSY_CLIENT, private.address], stdout=subprocess.PIPE
        ) as other:
            other.stdout.readline()
            with_other = mappings()
            other.kill()
        assert with_other > own
        wait_until(lambda: mappings() == own and private.metric("clinfer_imports") == 2)
        io.inputs["x"][...] = X
        assert_array_equal(io.run()["y"], Y)


@pytest.mark.parametrize("stranger", [False, True], ids=["no socket", "another server's"])
def test_without_the_socket_inline_works_and_imports_say_what_to_share(private, server, stranger):
    hidden = private.socket.rename(private.socket.with_name("hidden"))
    try:
        if stranger:
            private.socket.symlink_to(server.socket)
        with private.connect() as client:
            net = client.network("relu")
            frame, scores = (client.shared_tensor((4,), "float32") for _ in range(2))
            frame.array[...] = X
            net.run({"x": frame}, {"y": scores})
            assert_array_equal(scores.array, Y)
            with pytest.raises(clinfer.UnsupportedError, match="mount the socket's folder"):
                net.bind({"x": (4,)})
    finally:
        hidden.replace(private.socket)


def test_the_c_example(private, tmp_path):
    program = tmp_path / "local_client"
    subprocess.run(
        ["cc", "-Wall", "-Wextra", "-Werror", "-o", program, EXAMPLES / "local_client.c"], check=True
    )

    def run(*arguments):
        return subprocess.run([program, private.socket, *arguments], capture_output=True, text=True, env={})

    assert run("relu", "x", "y", "-1", "2.5", "3").stdout.split() == ["0", "2.5", "3"]
    assert "status 5: there is no network 'nowhere'" in run("nowhere", "x", "y", "1").stderr


def test_the_camera_example(server):
    command = [sys.executable, EXAMPLES / "camera_ring.py", server.address]
    lines = subprocess.check_output(command, text=True, env=environment()).splitlines()
    assert lines == [f"frame {number}: the spot is in column {50 * number}" for number in range(12)]
