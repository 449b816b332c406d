"""Triton's own client, unchanged, against a real server."""

import asyncio
import queue
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
import yaml
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from tests.oip import models
from tests.oip.models import X, inline
from tests.servers import COMMAND, environment

PAIR = [inline("a", X), inline("b", 3 * X)]


@pytest.fixture(scope="module")
def channel(served):
    with grpc.insecure_channel(served.address) as channel:
        yield channel


@pytest.fixture(scope="module")
def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


def test_every_field_is_tritons(channel):
    ours = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
    methods = ours.FindServiceByName("inference.GRPCInferenceService").methods

    def compare(message, theirs):
        assert message.full_name.replace("clinfer.triton.", "inference.") == theirs.full_name
        for field in message.fields:
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.type, field.is_repeated) == (
                other.number,
                other.type,
                other.is_repeated,
            )
            if field.enum_type:
                assert {value.name: value.number for value in field.enum_type.values} == {
                    value.name: value.number for value in other.enum_type.values
                }
            if field.message_type:
                compare(field.message_type, other.message_type)

    assert methods
    for method in methods:
        theirs = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name[method.name]
        compare(method.input_type, theirs.input_type)
        compare(method.output_type, theirs.output_type)


def test_clinfer_and_tritonclient_share_a_process():
    program = (
        "import tritonclient.grpc, clinfer, clinfer_server as s; clinfer.connect, clinfer.aio, s.Runtime"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_health_and_descriptions(triton_client):
    assert triton_client.is_server_live()
    assert triton_client.is_server_ready()
    asked = [("pair", ""), ("pair", "3"), ("pair", "1"), ("absent", "")]
    assert [triton_client.is_model_ready(*each) for each in asked] == [True, True, False, False]
    assert "statistics" in triton_client.get_server_metadata().extensions
    metadata = triton_client.get_model_metadata("pair")
    assert metadata.versions == ["3"]
    assert [(t.name, t.datatype, t.shape) for t in metadata.inputs] == [(n, "FP32", [-1]) for n in "ab"]
    config = triton_client.get_model_config("echo-BYTES", as_json=True)["config"]
    assert config["output"] == [{"name": "y", "data_type": "TYPE_STRING", "dims": ["-1", "-1"]}]


def test_all_outputs_or_the_chosen_ones(triton_client):
    result = triton_client.infer("pair", PAIR, request_id="seven")
    assert (result.get_response().id, result.get_response().model_version) == ("seven", "3")
    np.testing.assert_array_equal(result.as_numpy("sum"), 4 * X)
    result = triton_client.infer("pair", PAIR, outputs=[triton.InferRequestedOutput("difference")])
    np.testing.assert_array_equal(result.as_numpy("difference"), -2 * X)
    assert result.as_numpy("sum") is None


def test_a_tensor_past_the_default_limit_of_grpc(triton_client):
    big = np.arange(3 << 20, dtype=np.int32).reshape(3, -1)
    np.testing.assert_array_equal(triton_client.infer("echo-INT32", [inline("x", big)]).as_numpy("y"), big)


def typed_field(dtype):
    if dtype.kind in "iu":
        return f"{'u' * (dtype.kind == 'u')}int{'64' * (dtype.itemsize == 8)}_contents"
    return {"bool": "bool_contents", "float32": "fp32_contents", "float64": "fp64_contents"}.get(dtype.name)


@pytest.mark.parametrize("datatype", [name for name in models.TYPES if name != "BYTES"])
@settings(max_examples=10)
@given(data=st.data())
def test_numbers_come_back_raw_or_typed(stub, datatype, data):
    dtype = np.dtype(triton_to_np_dtype(datatype))
    array = data.draw(hnp.arrays(dtype, hnp.array_shapes(min_dims=2, max_dims=2, min_side=0)))
    tensor = {"name": "x", "datatype": datatype, "shape": array.shape}
    ways = [{"inputs": [tensor], "raw_input_contents": [array.tobytes()]}]
    if field := typed_field(dtype):
        ways.append({"inputs": [tensor | {"contents": {field: array.ravel().tolist()}}]})
    for way in ways:
        reply = stub.ModelInfer(service_pb2.ModelInferRequest(model_name=f"echo-{datatype}", **way))
        np.testing.assert_array_equal(triton.InferResult(reply).as_numpy("y"), array, strict=True)


def test_strings_come_back_raw_or_typed(stub, triton_client):
    texts = [b"", "naïve".encode(), b"two words"]
    result = triton_client.infer("echo-BYTES", [inline("x", np.array([texts], object))])
    assert result.as_numpy("y").tolist() == [texts]
    tensor = {"name": "x", "datatype": "BYTES", "shape": [1, 3], "contents": {"bytes_contents": texts}}
    reply = stub.ModelInfer(service_pb2.ModelInferRequest(model_name="echo-BYTES", inputs=[tensor]))
    assert triton.InferResult(reply).as_numpy("y").tolist() == [texts]


@pytest.mark.parametrize(
    ("datatype", "change", "raw", "message"),
    [
        ("INT8", {}, [b"abc"], "needs 2 bytes, got 3"),
        ("INT8", {}, [b"ab", b"ab"], "for the 1 inline inputs, got 2"),
        ("INT8", {}, [], "expected 2 elements in int_contents, got none"),
        ("INT8", {"contents": {"fp32_contents": [1, 2]}}, [], "got {'fp32_contents': 2}"),
        ("INT8", {"contents": {"int_contents": [1, 300]}}, [], "300 out of bounds for int8"),
        ("INT8", {"contents": {"int_contents": [1, 2]}}, [b"ab"], "given twice"),
        ("INT8", {"datatype": "UINT8"}, [b"ab"], "expected type int8, got uint8"),
        ("INT8", {"datatype": "int8"}, [b"ab"], "expected a datatype among"),
        ("INT8", {"shape": [-1, -2]}, [b"ab"], "cannot have the shape"),
        ("INT8", {"shape": [2]}, [b"ab"], "expected shape"),
        ("INT8", {"name": "z"}, [b"ab"], "has no input 'z'"),
        ("FP16", {}, [], "in raw_input_contents"),
        ("BYTES", {}, [b"\1\0\0\0a\7\0\0\0b"], "are not 2 strings"),
        ("BYTES", {"shape": [1, 1 << 40]}, [b"\0\0\0\0"], "are not 1099511627776 strings"),
        ("BYTES", {"contents": {"bytes_contents": [b"a", b"\xff"]}}, [], "UTF-8"),
    ],
)
def test_a_bad_tensor_is_explained(stub, datatype, change, raw, message):
    tensor = {"name": "x", "datatype": datatype, "shape": [1, 2]} | change
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(
            service_pb2.ModelInferRequest(
                model_name=f"echo-{datatype}", inputs=[tensor], raw_input_contents=raw
            )
        )
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert message in caught.value.details()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_name": "absent"}, "NOT_FOUND.*no network 'absent'"),
        ({"model_version": "2"}, "NOT_FOUND.*version 3, not '2'"),
        ({"inputs": PAIR[:1]}, "INVALID_ARGUMENT.*'b' is missing"),
        ({"outputs": [triton.InferRequestedOutput("z")]}, "INVALID_ARGUMENT.*no output 'z'"),
        (
            {"outputs": [triton.InferRequestedOutput("sum", class_count=-2)]},
            "INVALID_ARGUMENT.*count above 0",
        ),
        ({"timeout": 1}, "DEADLINE_EXCEEDED"),
    ],
)
def test_a_bad_request_is_explained(triton_client, options, message):
    with pytest.raises(InferenceServerException, match=message):
        triton_client.infer(**{"model_name": "pair", "inputs": PAIR} | options)


@pytest.mark.parametrize(
    ("datatype", "expected"),
    [
        ("FP32", [[b"10.000000:2", b"5.000000:1"], [b"7.000000:0", b"7.000000:3"]]),
        ("UINT8", [[b"10:2", b"5:1"], [b"7:0", b"7:3"]]),
    ],
)
def test_the_top_classes_of_each_row(triton_client, datatype, expected):
    scores = np.array([[1, 5, 10, 0], [7, 0, 2, 7]], triton_to_np_dtype(datatype))
    wanted = [triton.InferRequestedOutput("y", class_count=2)]
    result = triton_client.infer(f"echo-{datatype}", [inline("x", scores)], outputs=wanted)
    assert result.as_numpy("y").tolist() == expected


def test_a_stream_keeps_its_order_and_outlives_a_failure(triton_client):
    replies = queue.Queue()
    triton_client.start_stream(lambda result, error: replies.put(error or result))
    for n in range(20):
        triton_client.async_stream_infer("absent" if n == 5 else "pair", [inline("a", X + n), PAIR[1]])
    for n in range(20):
        reply = replies.get(timeout=30)
        if n == 5:
            assert "no network 'absent'" in reply.message()
        else:
            np.testing.assert_array_equal(reply.as_numpy("sum"), 4 * X + n)
            assert reply.get_response().parameters["triton_final_response"].bool_param


def test_asyncio(served):
    async def requests():
        for _ in range(3):
            yield {"model_name": "pair", "inputs": PAIR}

    async def main():
        async with triton_aio.InferenceServerClient(served.address) as client:
            results = await asyncio.gather(*(client.infer("pair", PAIR) for _ in range(8)))
            return results + [result async for result, _ in client.stream_infer(requests())]

    np.testing.assert_array_equal([result.as_numpy("sum") for result in asyncio.run(main())], [4 * X] * 11)


def test_statistics_and_metrics_count_requests(served, triton_client):
    def counts():
        [model] = triton_client.get_inference_statistics("pair").model_stats
        metrics = (
            served.metric("clinfer_requests_total", network="pair", transport="oip", status=status)
            for status in ("OK", "INVALID_ARGUMENT")
        )
        stats = model.inference_stats
        assert stats.compute_input.count == stats.compute_infer.count == stats.compute_output.count
        return np.array([model.execution_count, stats.success.count, stats.fail.count, *metrics])

    before = counts()
    for _ in range(3):
        triton_client.infer("pair", PAIR)
    with pytest.raises(InferenceServerException):
        triton_client.infer("pair", PAIR[:1])
    assert (counts() - before).tolist() == [3, 3, 1, 3, 1]


def test_the_kserve_runtime_speaks_its_protocol_behind_its_token(start_server, tmp_path):
    runtime, _ = yaml.safe_load_all((Path(__file__).parents[2] / "deploy/kubernetes/kserve.yaml").read_text())
    command, models_folder, *_ = runtime["spec"]["containers"][0]["args"]
    assert (runtime["spec"]["protocolVersions"], command, models_folder) == (
        ["grpc-v2"],
        "serve",
        "/mnt/models",
    )
    models.write(tmp_path / "pair/1/model.onnx", models.pair())
    tokens = {"CLINFER_TOKEN": "user", "CLINFER_ADMIN_TOKEN": "admin"}
    server = start_server(tmp_path, "--backends", "cpu", env=tokens)
    user, admin = ({"authorization": f"Bearer {token}"} for token in tokens.values())
    with triton.InferenceServerClient(server.address) as client:
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            client.infer("pair", PAIR)
        with pytest.raises(InferenceServerException, match="PERMISSION_DENIED"):
            client.unload_model("pair", headers=user)
        client.load_model("pair", headers=admin)
        reload = [*COMMAND, "reload", "pair", "--address", server.address]
        assert (
            b"admin token"
            in subprocess.run(reload, capture_output=True, env=environment(CLINFER_TOKEN="user")).stderr
        )
        replies = queue.Queue()
        client.start_stream(lambda result, error: replies.put(error or result), headers=user)
        client.async_stream_infer("pair", PAIR)
        np.testing.assert_array_equal(replies.get(timeout=30).as_numpy("sum"), 4 * X)
        assert server.stop() == 0
        assert "still running" not in server.log  # the idle stream did not hold the drain up
