"""Past a limit comes a clear refusal, from a server with little memory, which then serves on."""

import struct
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from pathlib import Path

import grpc
import numpy as np
import onnx
import psutil
import pytest
from numpy.testing import assert_array_equal

import clinfer
from clinfer.v1 import runtime_pb2 as pb
from clinfer.v1.runtime_pb2_grpc import RuntimeStub
from clinfer_server.graph import limits
from clinfer_server.runtime import Engine, Settings
from clinfer_server.runtime.memory.regions import map_memfd
from clinfer_server.serving.grpc.uploads import Uploads
from clinfer_server.thread_pool import ThreadPool
from tests.runtime.models import COUNT, parse, scale, shared
from tests.servers import run_script, wait_until
from tests.serving.models import X, Y, relu
from tests.serving.test_local_socket import connected, reply

pytestmark = pytest.mark.timeout(60)

HEADER, MEGABYTE = pb.ModelUpload(header={}), pb.ModelUpload(chunk=bytes(1 << 20))
OWN = [("grpc.use_local_subchannel_pool", 1)]


@pytest.fixture
def client(capped):
    with capped.connect() as client:
        yield client
        assert_array_equal(client.network("relu").run({"x": X})["y"], Y)


def too_many_nodes():
    """Protobuf joins repeated fields when messages are concatenated."""
    one = onnx.ModelProto(graph={"node": [onnx.helper.make_node("Relu", ["x"], ["y"])]})
    model = onnx.load_from_string(parse("g (float x) => (float y) { y = Relu(x) }"))
    model.MergeFromString(one.SerializeToString() * limits.MAX_NODES)
    return model.SerializeToString()


def too_deep():
    body = "y0 = Identity(x)"
    for depth in range(limits.MAX_NESTING + 1):
        body = (
            f"y{depth + 1} = If(c) <then_branch = t () => (float y{depth}) {{ {body} }},"
            f"else_branch = e () => (float z{depth}) {{ z{depth} = Neg(x) }}>"
        )
    return parse(f"g (bool c, float x) => (float y{depth + 1}) {{ {body} }}")


def naming_a_file():
    model = onnx.load_from_string(parse("g (uint8[4] x) => (uint8[4] y) { y = Add(x, w) }"))
    weights = model.graph.initializer.add(name="w", dims=[4], data_type=onnx.TensorProto.UINT8)
    weights.data_location = weights.EXTERNAL
    weights.external_data.add(key="location", value="pyproject.toml")  # in the server's working folder
    return model.SerializeToString()


def filled(count):
    return parse(f"g (float x) => (float[N] y) <int64[1] n = {{{count}}}> {{ y = Expand(x, n) }}")


MODELS = {
    "200,000 nodes": too_many_nodes,
    "deeper than the limit": too_deep,
    "external": naming_a_file,
    "cycle": lambda: parse("g (float x) => (float y) { y = Add(x, z) z = Neg(y) }"),
    "truncated|cut short|damaged": lambda: relu().to_onnx()[:-9],
    "4,294,967,296 elements": lambda: parse("g (float[99999,99999] x) => (float[N,M] y) { y = Neg(x) }"),
    "may have 4294967296": lambda: filled(2**31),
    "memory": lambda: filled(2**29),
}


@pytest.mark.parametrize("words", MODELS)
def test_a_model(client, words):
    with pytest.raises(clinfer.Error, match=words) as refusal:
        client.load_network(MODELS[words]())
    assert not isinstance(refusal.value, clinfer.InternalError)


def test_the_size_of_an_upload(stub):
    with pytest.raises(grpc.RpcError, match="may have 2147483647 bytes"):
        list(stub.LoadNetwork(iter([pb.ModelUpload(header={"name": "n", "size": 2**31})])))


def test_shapes_to_compile_and_names(client):
    with pytest.raises(clinfer.ResourceExhaustedError, match="64 sets of shapes"):
        client.load_network(relu(), shapes=[{"x": (size,)} for size in range(65)])
    with pytest.raises(clinfer.InvalidArgumentError, match="1 to 200"):
        client.load_network(relu(), name="n" * 201)


def test_a_request_that_needs_more_memory_than_there_is(caller):
    network = caller.load_network(parse("g (float x, int64[1] n) => (float[N] y) { y = Expand(x, n) }"))
    for count in (2**29, 2**50):
        with pytest.raises(clinfer.ResourceExhaustedError):
            network.run({"x": 7, "n": [count]})
    assert network.run({"x": 7, "n": [2]})["y"].tolist() == [7, 7]


def test_a_frame_that_needs_more_memory_than_there_is(capped, client):
    with connected(capped) as sock:
        sock.sendall(struct.pack("<II", 2**31 - 1, 5))
        assert pb.Error.FromString(reply(sock)[1]).kind == "ResourceExhaustedError"


def test_made_up_names_become_no_labels(capped, stub):
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        stub.EnqueueWorkload(pb.WorkloadRequest(network="made-up"))
    assert "made-up" not in capped.scrape()


def test_one_clients_imports(capped, client):
    graph, names = clinfer.Graph(), [f"x{number}" for number in range(64)]
    graph.output("y", graph.op("Sum", *(graph.input(name, (1,)) for name in names)))
    network = client.load_network(graph)
    tensors = dict.fromkeys(names, client.shared_tensor((1,), "float32"))
    for _ in range(Settings.max_imports // len(names)):
        network.import_inputs(tensors)
    with pytest.raises(clinfer.ResourceExhaustedError, match="4096 imports"):
        network.import_inputs(tensors)
    with capped.connect() as other:
        assert other.network("relu").bind({"x": (1,)}).run()["y"] == 0


BIND = """
import sys, clinfer
print(clinfer.connect(sys.argv[1]).network("relu").bind({"x": (1,)}).run()["y"])
"""


def test_no_process_takes_all_the_mappings(capped, client):
    graph, names = clinfer.Graph(), [f"x{number}" for number in range(128)]
    graph.output("y", graph.op("Sum", *(graph.input(name, (1,)) for name in names)))
    client.load_network(graph, name="wide")

    def fill():
        for _ in range(32768 // Settings.max_imports + 1):
            other = crowd.enter_context(capped.connect())
            tensors = dict.fromkeys(names, other.shared_tensor((1,), "float32"))
            for _ in range(Settings.max_imports // len(names)):
                other.network("wide").import_inputs(tensors)

    with ExitStack() as crowd:
        with pytest.raises(clinfer.ResourceExhaustedError, match=r"32,768 parts.*has its share"):
            fill()
        assert run_script(BIND, capped.address) == ["[0.]"]
    wait_until(lambda: "memfd:clinfer" not in Path(f"/proc/{capped.process.pid}/maps").read_text())
    assert client.network("relu").bind({"x": (1,)}).run()["y"] == 0


def look_up(mebibytes):
    table, graph = np.arange(mebibytes << 18, dtype="int32").reshape(-1, 256), clinfer.Graph()
    graph.output("y", graph.op("Gather", table, graph.input("row", (), "int64")))
    return table, graph


def test_device_memory_is_shared_by_all_networks_and_comes_back(start_server):
    table, graph = look_up(mebibytes=12)
    server = start_server("--max-device-memory", 20, "--backends", "opencl")
    with server.connect() as client:
        first, small = client.load_network(graph, name="first"), client.load_network(scale())
        large = shared(client, np.ones((2048, 1024), "float32"), offset=4)  # not aligned, so it is copied
        for attempt in (
            lambda: client.load_network(graph, name="second"),
            lambda: small.run({"x": large}),
        ):
            with pytest.raises(clinfer.ResourceExhaustedError, match=r"of the 20,971,520 allowed.*unload"):
                attempt()
        assert_array_equal(first.run({"row": 7})["y"], table[7])
        assert small.run({"x": [[21]]})["y"] == 42
        first.unload()
        assert small.run({"x": large})["y"].min() == 2
        wait_until(lambda: not server.metric("clinfer_specialising"), 50)  # which would keep its memory
        small.unload()
        assert_array_equal(client.load_network(graph, name="second").run({"row": 9})["y"], table[9])


def test_one_large_request_starves_no_other_network(start_server):
    table, graph = look_up(mebibytes=16)
    server = start_server("--max-device-memory", 32, "--backends", "opencl")
    with server.connect() as client:
        first, second = (client.load_network(scale(), name=name) for name in ("first", "second"))
        large = shared(client, np.ones((3072, 1024), "float32"), offset=4)  # 12 MiB, copied each way
        result = shared(client, large.array, offset=4)
        for network in (first, second, first):
            result.array[...] = 0
            network.run({"x": large}, {"y": result})
            assert (result.array == 2).all()
        assert_array_equal(client.load_network(graph).run({"row": 7})["y"], table[7])
        assert first.run({"x": [[21]]})["y"] == 42


def test_loads_wait_their_turn_and_one_too_many_is_refused():
    model = relu().to_onnx()
    started, go_on = threading.Semaphore(0), threading.Event()

    def stall(*_):
        started.release()
        assert go_on.wait(30)

    with (
        closing(Engine(Settings(concurrent_loads=2, load_queue_depth=1))) as engine,
        ThreadPoolExecutor(4) as pool,
    ):
        loads = [pool.submit(engine.load, str(n), model, progress=stall) for n in range(4)]
        (refused,), admitted = wait(loads, 30, FIRST_COMPLETED)
        assert [started.acquire(timeout=seconds) for seconds in (30, 30, 0.2)] == [True, True, False]
        with pytest.raises(clinfer.ResourceExhaustedError, match="3 loads are running or waiting"):
            engine.validate("n", model)
        go_on.set()
        assert isinstance(refused.exception(), clinfer.ResourceExhaustedError)
        assert sorted(load.result().name for load in admitted) == [n.name for n in engine.networks()]


def test_uploads_count_only_what_has_come_and_only_while_it_is_held():
    uploads = Uploads(ThreadPool(), 3 << 20)

    def receive(megabytes):
        return uploads.receive(iter([HEADER, *[MEGABYTE] * megabytes]), pytest.fail)

    with receive(2), pytest.raises(clinfer.ResourceExhaustedError, match="may total 3,145,728"), receive(2):
        pass
    with receive(3) as (_, model, _):
        assert len(model) == 3 << 20


def test_an_upload_that_falls_silent_is_ended_but_not_one_that_is_being_loaded(monkeypatch):
    monkeypatch.setattr("clinfer_server.serving.grpc.uploads.SILENCE_SECONDS", 0.2)
    uploads, ended = Uploads(ThreadPool()), threading.Event()
    with uploads.receive(iter([HEADER, MEGABYTE]), ended.set):
        assert not ended.wait(0.6)

    def stalling():
        yield from (HEADER, MEGABYTE)
        assert ended.wait(20)
        raise grpc.RpcError

    with pytest.raises(grpc.RpcError), uploads.receive(stalling(), ended.set):
        pass


def test_a_cancelled_load_does_not_undo_the_next_one():
    gone = threading.Event()

    def give_up_and_load_another(*_):
        if not gone.is_set():
            gone.set()
            engine.load("n", scale().to_onnx())

    with closing(Engine()) as engine:
        with pytest.raises(clinfer.CancelledError):
            engine.load("n", relu().to_onnx(), progress=give_up_and_load_another, cancelled=gone.is_set)
        assert engine.describe("n").inputs[0].shape == ("rows", "columns")


def test_reloads_that_time_out_leave_no_thread_waiting(start_server, tmp_path):
    (tmp_path / "count.onnx").write_bytes(COUNT)
    server = start_server(tmp_path, "--backends", "cpu")
    threads = psutil.Process(server.process.pid).num_threads
    with server.connect() as client, grpc.insecure_channel(server.address) as channel:
        endless = client.network("count").submit({"iterations": 2**62, "x": 0})
        wait_until(lambda: server.metric("clinfer_running_requests"))
        before, reload = threads(), RuntimeStub(channel).ReloadNetwork
        calls = [reload.future(pb.ReloadNetworkRequest(network="count"), timeout=2) for _ in range(40)]
        assert {call.code() for call in calls} == {grpc.StatusCode.DEADLINE_EXCEEDED}
        wait_until(lambda: threads() < before + 10)
        assert not endless.done()
        server.close()


def test_idle_streams_leave_a_capped_server_its_memory(capped):
    done = threading.Event()
    with ExitStack() as stack:
        stack.callback(done.set)
        stubs = [
            RuntimeStub(stack.enter_context(grpc.insecure_channel(capped.address, OWN))) for _ in range(4)
        ]
        streams = [stub.StreamWorkloads(iter(done.wait, True)) for stub in stubs * 100]
        wait_until(lambda: sum(stream.done() for stream in streams) > 300)
        with capped.connect(transport="grpc") as client:
            assert_array_equal(client.network("relu").run({"x": X})["y"], Y)


def test_sparse_memory_cannot_use_up_the_address_space():
    try:
        memory, regions = clinfer.SharedMemory(64 << 30), []
    except clinfer.ResourceExhaustedError:
        pytest.skip("this system does not map sparse memory")
    with pytest.raises(clinfer.ResourceExhaustedError, match="clear some imports"):
        regions.extend(map_memfd(memory.fileno(), 0, memory.size) for _ in range(257))
    regions.clear()
    assert map_memfd(memory.fileno(), 0, memory.size).size == memory.size
