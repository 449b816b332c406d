"""Front ends in processes of their own. `CLINFER_WORKERS=2 make test` runs the other tests on them too."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from numpy.testing import assert_array_equal

import clinfer
from clinfer.v1 import runtime_pb2 as pb
from clinfer.v1.runtime_pb2_grpc import RuntimeStub
from clinfer_server.serving.front_end.arena import MAPPED_BYTES
from clinfer_server.serving.front_end.count import default_count
from tests.servers import ServerProcess, run_script, wait_until
from tests.serving import test_grpc
from tests.serving.models import FOR_EVER, X, Y, relu
from tests.serving.test_grpc import values
from tests.serving.test_lifecycle import CPU, refusal

OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]


def relu_request(x=X, **fields):
    return test_grpc.relu_request(x, network="relu", **fields)


def counter_request(steps):
    request = test_grpc.counter_request(steps)
    request.network = "counter"
    return request


@pytest.fixture(scope="module")
def server(model_folder):
    with ServerProcess(model_folder, *CPU, "--workers", 2) as server:
        yield server
        assert server.stop() == 0, server.log
        assert "Traceback" not in server.log, server.log


def callers_of(front_end):
    return {each.raddr for each in front_end.net_connections() if each.status == psutil.CONN_ESTABLISHED}


@contextmanager
def stubs(server):
    """Each front end, and a stub whose connection it has."""
    found = {}
    with ExitStack() as channels:
        for _ in range(200):  # the system picks by a hash
            before = {front_end: callers_of(front_end) for front_end in server.front_ends()}
            stub = RuntimeStub(channels.enter_context(grpc.insecure_channel(server.address, OPTIONS)))
            stub.GetServerInfo(pb.GetServerInfoRequest())
            found |= {each: stub for each, callers in before.items() if callers_of(each) - callers}
            if len(found) == 2:
                break
        assert len(found) == 2
        yield list(found.items())


def held(server):
    return server.metric("clinfer_running_requests") + server.metric("clinfer_queued_requests")


def arenas(server):
    """The bytes that each of the engine's arenas takes up."""
    sizes = {}
    for link in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with suppress(OSError):  # it has been closed
            if "front-end-arena" in str(link.readlink()):
                sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return list(sizes.values())


def test_tensors_of_every_size_come_back_right_and_are_counted_once(server):
    """In the message, in the arena, in an arena that is full, and larger than the arena."""
    sizes = [0, 4, 5000, 150_000] * 8 + [MAPPED_BYTES // 12] * 4 + [MAPPED_BYTES // 4 + 1]
    inputs = [np.arange(size, dtype="float32") - number for number, size in enumerate(sizes)]
    before = server.metric("clinfer_requests_total", transport="unary", status="OK")
    with stubs(server) as found:
        for _, stub in found:
            replies = [stub.EnqueueWorkload.future(relu_request(x)) for x in inputs]
            for x, reply in zip(inputs, replies, strict=True):
                assert_array_equal(values(reply.result()), np.maximum(x, 0))
    assert server.metric("clinfer_requests_total", transport="unary", status="OK") == before + 2 * len(sizes)
    wait_until(lambda: 0 < min(arenas(server)) <= max(arenas(server)) <= MAPPED_BYTES)


def test_the_control_methods_reach_the_one_engine(server):
    weights = np.arange(1 << 20, dtype="float32")  # several chunks
    graph = clinfer.Graph()
    graph.output("y", graph.op("Gather", weights, graph.input("at", (), "int64")))
    with server.connect(transport="grpc") as client, stubs(server) as found:
        assert client.load_network(graph, name="table").run({"at": 777_777})["y"] == 777_777
        for _, stub in found:
            assert stub.GetNetwork(pb.GetNetworkRequest(network="table")).name == "table"
        with pytest.raises(clinfer.InvalidModelError):
            client.load_network(b"\x08\x09" * 9, name="broken")
    with server.connect() as client:  # an id from the local socket works in every front end
        frame = client.shared_tensor((4,), "float32")
        frame.array[...] = X
        request = relu_request(
            data=None, import_id=client.network("relu").import_inputs({"x": frame})["x"].id
        )
        with stubs(server) as found:
            for _, stub in found:
                assert_array_equal(values(stub.EnqueueWorkload(request)), Y)


def test_a_stream_is_cancelled_through_another_front_end(server):
    stall = threading.Event()
    with stubs(server) as ((_, one), (_, other)), ExitStack() as stack:
        stack.callback(stall.set)
        idle, busy = (
            one.StreamWorkloads(chain([first], iter(stall.wait, True)), metadata=[("clinfer-stream", "key")])
            for first in (relu_request(), counter_request(FOR_EVER))
        )
        assert_array_equal(values(next(idle)), Y)
        wait_until(lambda: held(server))
        other.CancelStreams(pb.CancelStreamsRequest(keys=["key"]))
        late = one.StreamWorkloads(iter([relu_request()]), metadata=[("clinfer-stream", "key")])
        assert [stream.code() for stream in (idle, busy, late)] == [grpc.StatusCode.CANCELLED] * 3
        wait_until(lambda: not held(server))


def wait_for_successor(server, survivor):
    wait_until(
        lambda: [each.net_connections() for each in server.front_ends() if each != survivor] not in ([], [[]])
    )


def test_a_front_end_that_dies_is_replaced_and_costs_only_its_own_calls(server):
    with stubs(server) as ((victim, lost), (survivor, kept)):
        endless = lost.EnqueueWorkload.future(counter_request(FOR_EVER))
        wait_until(lambda: held(server))
        behind = kept.EnqueueWorkload.future(counter_request(7))
        wait_until(lambda: held(server) == 2)
        victim.kill()
        assert endless.code() == grpc.StatusCode.UNAVAILABLE
        assert np.frombuffer(behind.result(30).outputs[0].data, "int64") == 7
    wait_for_successor(server, survivor)
    with stubs(server) as found:
        for _, stub in found:
            assert_array_equal(values(stub.EnqueueWorkload(relu_request())), Y)
    assert f"front end {victim.pid} ended with status -9" in server.log
    wait_until(lambda: len(arenas(server)) == 4)


def test_what_a_dead_front_end_left_unread_writes_no_shared_memory(server):
    """Its caller may have had a later result there already, through another front end."""
    with server.connect() as client, stubs(server) as ((victim, lost), (survivor, kept)):
        y = client.shared_tensor((4,), "float32")
        y.array[...] = 7
        outputs = client.network("relu").import_outputs({"y": y})
        request = relu_request()
        request.outputs["y"] = outputs["y"].id
        with server.frozen():
            call = lost.EnqueueWorkload.future(request)
            for _ in range(3):  # the front end alone answers these, so it has caught up
                assert not list(lost.StreamWorkloads(iter([])))
            victim.kill()
            assert call.code() == grpc.StatusCode.UNAVAILABLE
            wait_until(lambda: is_gone(victim))
        wait_for_successor(server, survivor)
        assert_array_equal(values(kept.EnqueueWorkload(relu_request())), Y)
        assert_array_equal(y.array, [7] * 4)


def test_a_front_end_leaves_sigterm_to_the_engine(server):
    """Or it would stop listening, and then not be replaced for as long as one of its calls went on."""
    front_ends = set(server.front_ends())
    for each in front_ends:
        each.terminate()
    for _ in range(2):
        with stubs(server) as found:
            assert {each for each, _ in found} == front_ends


@pytest.mark.parametrize("workers", [0, 2])
def test_a_second_server_cannot_share_the_port(server, workers):
    assert "another --port" in refusal("--port", server.port, "--workers", workers)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_front_ends_end_with_a_killed_engine_and_drain_with_a_stopped_one(start_server, model_folder):
    first = start_server(*CPU, "--workers", 2)
    with stubs(first) as found:
        first.process.kill()
        wait_until(lambda: all(is_gone(front_end) for front_end, _ in found))

    server = start_server(model_folder, *CPU, "--workers", 2, "--port", first.port, "--drain-seconds", 120)
    with stubs(server) as ((one, stub), (other, waiting)), grpc.insecure_channel(server.address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(health).status == health_pb2.HealthCheckResponse.SERVING
        endless = stub.EnqueueWorkload.future(counter_request(FOR_EVER))
        wait_until(lambda: held(server))
        behind = waiting.EnqueueWorkload.future(counter_request(7))
        wait_until(lambda: held(server) == 2)
        for process in (server.process, other):  # as systemd does
            process.terminate()
        assert next(health).status == health_pb2.HealthCheckResponse.NOT_SERVING
        endless.cancel()
        assert np.frombuffer(behind.result(30).outputs[0].data, "int64") == 7
    assert server.process.wait(60) == 0
    assert server.log.endswith("stopped\n")
    assert is_gone(one)
    assert is_gone(other)


def test_the_device_reads_fresh_tensors_from_an_arena_that_it_has_imported(start_server):
    server = start_server("--backends", "opencl", "--workers", 1)
    with server.connect(transport="grpc") as client, ThreadPoolExecutor(4) as threads:
        network = client.load_network(relu())
        inputs = [np.arange(300_000, dtype="float32") - 1000 * number for number in range(24)]
        for x, outputs in zip(inputs, threads.map(lambda x: network.run({"x": x}), inputs), strict=True):
            assert_array_equal(outputs["y"], np.maximum(x, 0))


def test_a_front_end_imports_no_runtime():
    code = "import sys, clinfer_server.serving.front_end.process; print(*sys.modules, sep='\\n')"
    modules = set(run_script(code))
    assert "grpc" in modules
    assert not modules & {"onnx", "onnxruntime", "pyopencl", "clinfer_server.runtime"}


def test_the_default_follows_the_cores_that_the_server_may_use():
    assert [default_count(cores, "gpu") for cores in (1, 4, 6, 16, 128)] == [0, 0, 3, 8, 8]
    assert default_count(16, "cpu") == default_count(16, None) == 0
