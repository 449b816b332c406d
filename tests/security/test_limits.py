"""Past a limit comes a clear refusal, from a server with little memory, which then serves on."""

import struct

import grpc
import onnx
import pytest
from numpy.testing import assert_array_equal

import clinfer
from clinfer.v1 import runtime_pb2 as pb
from clinfer_server.graph import limits
from clinfer_server.runtime import Settings, map_memfd
from tests.runtime.models import parse
from tests.serving.models import X, Y, relu
from tests.serving.test_local_socket import connected, reply

pytestmark = pytest.mark.timeout(60)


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


def test_sparse_memory_cannot_use_up_the_address_space():
    try:
        memory, regions = clinfer.SharedMemory(64 << 30), []
    except clinfer.ResourceExhaustedError:
        pytest.skip("this system does not map sparse memory")
    with pytest.raises(clinfer.ResourceExhaustedError, match="clear some imports"):
        regions.extend(map_memfd(memory.fileno()) for _ in range(257))
    regions.clear()
    assert map_memfd(memory.fileno()).size == memory.size
