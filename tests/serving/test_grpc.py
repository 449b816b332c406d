"""The protocol as a client with only the generated stubs sees it."""

import subprocess
import sys
from itertools import islice
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from numpy.testing import assert_array_equal

from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import messages
from tests.runtime.models import parse
from tests.serving import models
from tests.serving.models import FOR_EVER, X, Y


def relu_request(x=X, *, id=0, network="serving-relu", **changes):
    tensor = {"name": "x", "dtype": pb.DATA_TYPE_FLOAT32, "shape": x.shape, "data": x.tobytes()} | changes
    return pb.WorkloadRequest(network=network, inputs=[tensor], id=id)


def counter_request(steps, **fields):
    tensor = pb.Tensor(name="steps", dtype=pb.DATA_TYPE_INT64, data=np.int64(steps).tobytes())
    return pb.WorkloadRequest(network="serving-counter", inputs=[tensor], **fields)


def values(reply):
    return np.frombuffer(reply.outputs[0].data, "float32")


def failure(call, *arguments):
    with pytest.raises(grpc.RpcError) as caught:
        list(call(*arguments))
    return caught.value.code(), caught.value.details()


def test_the_stubs_are_fresh():
    subprocess.run([sys.executable, Path(__file__).parents[2] / "proto/generate.py", "--check"], check=True)


def test_health_and_reflection(channel):
    for service in ("", "clinfer.v1.Runtime"):
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == reply.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"clinfer.v1.Runtime", "grpc.health.v1.Health"} <= set(database.get_services())
    assert len(database.FindFileContainingSymbol("clinfer.v1.Runtime").service[0].method) == 18


@pytest.mark.parametrize("size", [4, 2_000_000])
def test_unary_and_stream_give_whole_messages(stub, size):
    x = np.resize(X, size)
    for reply in (stub.EnqueueWorkload(relu_request(x)), *stub.StreamWorkloads(iter([relu_request(x)]))):
        assert (reply.outputs[0].name, reply.outputs[0].shape) == ("y", [size])
        assert_array_equal(values(reply), np.resize(Y, size))


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({"network": "nowhere"}, StatusCode.NOT_FOUND, "nowhere"),
        ({"data": bytes(15)}, StatusCode.INVALID_ARGUMENT, "needs 16 bytes, got 15"),
        ({"shape": [-2, -2]}, StatusCode.INVALID_ARGUMENT, "cannot have the shape"),
        ({"shape": [0, 2**62, 2**62], "data": b""}, StatusCode.INVALID_ARGUMENT, "cannot have the shape"),
        ({"shape": [1] * 99 + [4]}, StatusCode.INVALID_ARGUMENT, "cannot have the shape"),
        ({"dtype": 0}, StatusCode.INVALID_ARGUMENT, "needs a dtype"),
        ({"dtype": 99}, StatusCode.INVALID_ARGUMENT, "got 99"),
        ({"data": None, "import_id": "0" * 32}, StatusCode.NOT_FOUND, "import the memory again"),
        ({"name": "é" * 50_000}, StatusCode.INVALID_ARGUMENT, "expected one of ['x']"),
    ],
)
def test_a_bad_request_gets_its_status_and_spares_the_stream(stub, changes, code, words):
    status, details = failure(stub.EnqueueWorkload, relu_request(**changes))
    assert status == code
    assert words in details
    replies = {
        r.id: r for r in stub.StreamWorkloads(iter([relu_request(id=1, **changes), relu_request(id=2)]))
    }
    assert (replies[1].error.code, replies[1].error.message) == (code.value[0], details)
    assert_array_equal(values(replies[2]), Y)


@pytest.mark.parametrize(
    "method", list(pb.DESCRIPTOR.services_by_name["Runtime"].methods), ids=lambda m: m.name
)
def test_bytes_that_are_not_protobuf(channel, method):
    call = channel.stream_stream(f"/clinfer.v1.Runtime/{method.name}")
    assert failure(call, iter([b"\xff\xff\xff"]))[0] == StatusCode.INVALID_ARGUMENT


def test_requests_without_ids_are_answered_in_order(stub):
    replies = stub.StreamWorkloads(relu_request(X * number) for number in range(50))
    assert_array_equal([values(reply) for reply in replies], [Y * number for number in range(50)])


def test_requests_with_ids_overtake_a_slow_one(stub):
    slow = counter_request(FOR_EVER, id=1000), counter_request(FOR_EVER, id=1001, timeout_us=50_000)
    call = stub.StreamWorkloads(
        iter([*slow, *(relu_request(X * n, id=n) for n in range(1, 101))]), timeout=60
    )
    by_id = {reply.id: reply for reply in islice(call, 101)}
    assert call.cancel()
    assert by_id.pop(1001).error.kind == "DeadlineExceededError"
    assert {n: values(reply)[1] for n, reply in by_id.items()} == {n: 2 * n for n in range(1, 101)}


def test_an_upload_must_agree_with_its_header(stub):
    header = pb.ModelUpload(header={"name": "upload"})
    chunk = pb.ModelUpload(chunk=models.relu().to_onnx())
    huge, longer = (pb.ModelUpload(header={"name": "upload", "size": size}) for size in (2**31, 2**20))
    assert failure(stub.LoadNetwork, iter([huge]))[0] == StatusCode.RESOURCE_EXHAUSTED
    for parts in ([], [chunk], [header, chunk, header], [longer, chunk]):
        status, details = failure(stub.LoadNetwork, iter(parts))
        assert (status, "header" in details) == (StatusCode.INVALID_ARGUMENT, True)


@pytest.mark.parametrize(
    ("memory", "code", "words"),
    [
        ({}, StatusCode.INVALID_ARGUMENT, "got neither"),
        ({"descriptor": 0}, StatusCode.INVALID_ARGUMENT, "only on the local socket"),
        ({"segment": "/clinfer-test"}, StatusCode.PERMISSION_DENIED, "--named-shm"),
    ],
)
def test_imports_that_grpc_cannot_make(stub, memory, code, words):
    tensor = pb.SharedTensor(name="x", dtype=pb.DATA_TYPE_FLOAT32, shape=[4], **memory)
    status, details = failure(stub.ImportInputs, pb.ImportRequest(network="serving-relu", tensors=[tensor]))
    assert (status, words in details) == (code, True)


def test_an_id_from_the_local_socket_works_in_a_unary_call(stub, client):
    frame = client.shared_tensor((4,), "float32")
    frame.array[...] = X
    imported = client.network("serving-relu").import_inputs({"x": frame})["x"]
    assert_array_equal(values(stub.EnqueueWorkload(relu_request(data=None, import_id=imported.id))), Y)


@pytest.mark.parametrize(("open_sizes", "is_fixed"), [(False, True), (True, False)])
def test_an_output_that_an_input_sizes_is_open_only_on_request(client, stub, open_sizes, is_fixed):
    client.load_network(parse("g (float[4] x, int64[1] k) => (float[n] y) { y, i = TopK(x, k) }"), name="top")
    reply = stub.GetNetwork(pb.GetNetworkRequest(network="top", shapes={}, open_sizes=open_sizes))
    assert messages.network_from_proto(reply).outputs[0].is_fixed == is_fixed
