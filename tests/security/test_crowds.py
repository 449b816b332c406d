"""Every limit on calls and connections, reached by a caller that stalls. It holds up no one."""

import resource
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import chain
from urllib.parse import urlsplit

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import clinfer
from clinfer.remote.segregated_call import SegregatedStream
from clinfer.remote.stream_connection import StreamConnection
from clinfer.v1 import runtime_pb2 as pb
from clinfer.v1.runtime_pb2_grpc import RuntimeStub
from clinfer_server.runtime import Settings
from clinfer_server.serving.admission import AdmissionControl, Permit
from clinfer_server.serving.grpc.streams import MAX_IN_FLIGHT
from clinfer_server.serving.settings import GREETING_SECONDS, MAX_CALLS, MAX_CONNECTIONS, MAX_HEALTH_CALLS
from tests.servers import ServerProcess, environment, run_script, wait_until
from tests.serving.models import X, Y, relu
from tests.serving.test_local_socket import REQUEST, TENSOR, connected, frame, reply

pytestmark = pytest.mark.timeout(90)

HEALTH = "/grpc.health.v1.Health/"
SERVING = health_pb2.HealthCheckResponse.SERVING
DATA, HEADERS, SETTINGS, WINDOW_SIZE = 0, 1, 4, 4
END_STREAM, END_HEADERS = 1, 4


@pytest.fixture(scope="module", autouse=True)
def _many_descriptors():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@pytest.fixture(scope="module")
def server():
    """Each front end has these limits, so it has at most one."""
    workers = min(int(environment()["CLINFER_WORKERS"]), 1)
    with ServerProcess("--backends", "cpu", "--workers", workers) as server:
        with server.connect() as client:
            client.load_network(relu(), name="relu")
        yield server
        assert server.stop() == 0, server.log
        assert "Traceback" not in server.log, server.log


@pytest.fixture(scope="module", autouse=True)
def silent():
    """Connections that say nothing. They are made first, so that their time runs out during other tests."""
    with ServerProcess("--backends", "cpu", env={"CLINFER_TOKEN": "secret"}) as server, ExitStack() as stack:
        ports = server.port, urlsplit(server.metrics_url).port
        socks = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for port in ports]
        yield [*socks, stack.enter_context(connected(server))]


def own_channel(server):
    return grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)])


def assert_serves_others(server):
    with own_channel(server) as channel:
        health, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
        assert health.Check(request, timeout=20).status == SERVING
        assert next(health.Watch(request, timeout=20)).status == SERVING
    with server.connect(transport="grpc") as client:
        assert_array_equal(client.network("relu").run({"x": X}, timeout=20)["y"], Y)


def threads(server):
    return psutil.Process(server.process.pid).num_threads()


def http2_frame(kind, flags, stream, body):
    return len(body).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + body


@contextmanager
def deaf_connection(server):
    """HTTP/2 with a window of 0, so it is sent no message. Gives a function that starts a call."""

    def call(method, *messages, last=False):
        fields = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "test"}
        fields |= {"content-type": "application/grpc", "te": "trailers"}
        block = "".join(f"\0{chr(len(name))}{name}{chr(len(text))}{text}" for name, text in fields.items())
        stream = next(streams)
        sock.sendall(http2_frame(HEADERS, END_HEADERS, stream, block.encode()))
        for message in messages:
            sock.sendall(http2_frame(DATA, 0, stream, struct.pack(">BI", 0, len(message)) + message))
        if last:
            sock.sendall(http2_frame(DATA, END_STREAM, stream, b""))

    with socket.create_connection(("127.0.0.1", server.port), 20) as sock:
        streams = iter(range(1, 1 << 20, 2))
        sock.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        sock.sendall(http2_frame(SETTINGS, 0, 0, struct.pack(">HI", WINDOW_SIZE, 0)))
        sock.recv(1)
        sock.sendall(http2_frame(SETTINGS, 1, 0, b""))
        yield call


def test_a_caller_with_every_stream_is_refused_and_others_are_not(server):
    before = threads(server)
    with own_channel(server) as channel, ExitStack() as crowd:
        for _ in range(MAX_CALLS):
            crowd.enter_context(closing(StreamConnection(SegregatedStream, channel, ()))).exchange([REQUEST])
        with pytest.raises(grpc.RpcError, match=r"(?s)RESOURCE_EXHAUSTED.*limit of 1024 calls"):
            RuntimeStub(channel).GetServerInfo(pb.GetServerInfoRequest())
        assert_serves_others(server)
        wait_until(lambda: threads(server) <= before + 8)  # an open stream has none


@pytest.mark.parametrize(
    ("method", "messages", "limit"),
    [
        ("/clinfer.v1.Runtime/EnqueueWorkload", (), MAX_CALLS),
        ("/clinfer.v1.Runtime/LoadNetwork", (pb.ModelUpload(header={}).SerializeToString(),), MAX_CALLS),
        (HEALTH + "Check", (), MAX_HEALTH_CALLS),
        (HEALTH + "Watch", (b"",), MAX_HEALTH_CALLS),
    ],
    ids=["no request", "half an upload", "no health request", "health is not read"],
)
def test_calls_that_stall_on_many_connections(server, method, messages, limit):
    """The caller with one call more than the others loses one, which shows that the limit was reached."""
    with ThreadPoolExecutor(9) as readers, ExitStack() as crowd:
        stall = threading.Event()
        crowd.callback(stall.set)
        start = crowd.enter_context(own_channel(server)).stream_stream(method)
        most = [readers.submit(list, start(chain(messages, iter(stall.wait, True)))) for _ in range(9)]
        for _ in range(limit // 8 + 4):
            call = crowd.enter_context(deaf_connection(server))
            for _ in range(8):
                call(method, *messages)
        wait_until(lambda: any(call.done() for call in most))
        assert_serves_others(server)
        with server.connect() as client:
            client.load_network(relu(), name="relu")


def test_a_stream_that_is_not_read_holds_no_thread_and_is_read_no_further(start_server):
    server = start_server("--backends", "cpu")
    with server.connect() as client, deaf_connection(server) as call:
        client.load_network(relu(), name="relu")
        before, inputs = threads(server), [TENSOR | {"data": X.tobytes()}]
        request = pb.WorkloadRequest(network="relu", id=1, inputs=inputs).SerializeToString()
        call("/clinfer.v1.Runtime/StreamWorkloads", *[request] * 2 * MAX_IN_FLIGHT)
        answered = partial(server.metric, "clinfer_requests_total", transport="stream")
        wait_until(lambda: answered() == MAX_IN_FLIGHT and threads(server) <= before + 8)
        assert answered() == MAX_IN_FLIGHT
        assert_serves_others(server)


def test_loads_whose_progress_is_not_read_hold_no_permit(start_server):
    server, count = start_server(), Settings.concurrent_loads + 1
    with deaf_connection(server) as call:
        for number in range(count):
            parts = pb.ModelUpload(header={"name": str(number)}), pb.ModelUpload(chunk=relu().to_onnx())
            call("/clinfer.v1.Runtime/LoadNetwork", *(part.SerializeToString() for part in parts), last=True)
        wait_until(lambda: server.metric("clinfer_networks") == count, 30)


def test_grpc_connections(server):
    def greeting():
        sock = crowd.enter_context(socket.create_connection(("127.0.0.1", server.port), 20))
        with suppress(ConnectionResetError):
            return sock.recv(1)

    with server.connect(transport="grpc") as client, ExitStack() as crowd:
        admitted = sum(bool(greeting()) for _ in range(MAX_CONNECTIONS))
        assert MAX_CONNECTIONS - 8 < admitted < MAX_CONNECTIONS
        assert_array_equal(client.network("relu").run({"x": X})["y"], Y)
    wait_until(lambda: psutil.Process(server.process.pid).num_fds() < 100)
    assert_serves_others(server)


BINDING = """
import sys, clinfer
print(clinfer.connect(sys.argv[1]).network("relu").bind({"x": (1,)}).run()["y"])
"""


def test_a_process_with_every_local_connection_is_refused_and_others_are_not(server):
    with server.connect() as client, ExitStack() as crowd:
        io = client.network("relu").bind({"x": (4,)})
        socks = [crowd.enter_context(connected(server)) for _ in range(MAX_CALLS - 2)]
        with server.connect() as late:
            assert_array_equal(late.network("relu").run({"x": X})["y"], Y)  # over gRPC
            with pytest.raises(clinfer.UnsupportedError, match="limit of connections"):
                late.network("relu").bind({"x": (4,)})
        assert run_script(BINDING, server.address) == ["[0.]"]
        assert socks[0].recv(1) == b""
        socks[-1].sendall(frame(5, REQUEST))
        assert reply(socks[-1])[0] == 0
        io.inputs["x"][...] = X  # the connection that owns these imports was older than any that was ended
        assert_array_equal(io.run()["y"], Y)


def test_a_server_that_is_out_of_threads_serves_again_later(start_server):
    """Stacks count against a cap on memory, and the server only allows for one that it starts with.

    Half a stack is left over for the heap, without which gRPC aborts.
    """
    stack = 128 << 20
    capped = start_server("--backends", "cpu", wrapper=["prlimit", f"--stack={stack}"])
    cap = psutil.Process(capped.process.pid).memory_info().data + 60 * stack + stack // 2
    resource.prlimit(capped.process.pid, resource.RLIMIT_DATA, (cap, cap))
    with own_channel(capped) as channel:
        with ExitStack() as crowd:
            call = crowd.enter_context(deaf_connection(capped))
            for _ in range(MAX_CALLS // 2):
                call("/clinfer.v1.Runtime/LoadNetwork")
            waiting = RuntimeStub(channel).GetServerInfo.future(pb.GetServerInfoRequest())
            wait_until(lambda: "a job waits for another to end" in capped.log)
        assert waiting.result(20).backends
    wait_until(lambda: threads(capped) < 50)
    with capped.connect() as client:
        assert client.load_network(relu()).bind({"x": (1,)}).run()["y"] == 0


def test_a_connection_that_never_speaks_is_closed(silent):
    for sock in silent:
        sock.settimeout(3 * GREETING_SECONDS)
        with suppress(ConnectionResetError):
            while sock.recv(4096):  # or TimeoutError
                pass


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 3)), max_size=40))
def test_a_permit_is_only_ever_taken_from_a_caller_that_holds_no_fewer(callers):
    admission, held = AdmissionControl(8, "things"), []

    def end(number):
        victim = next(entry for entry in held if entry[0] == number)
        groups = [group for _, (group, _) in held]
        assert len(held) == 9
        assert groups.count(victim[1][0]) >= groups.count(held[-1][1][0])
        held.remove(victim)

    for number, caller in enumerate(callers):
        held.append((number, caller))
        try:
            admission.acquire(Permit(caller[0], caller, partial(end, number)))
        except clinfer.ResourceExhaustedError:
            held.pop()
            assert [each for _, each in held].count(caller) >= 4
        assert len(held) == min(number + 1, 8)
