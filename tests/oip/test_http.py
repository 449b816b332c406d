"""Triton's HTTP client, unchanged."""

import asyncio
import json
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
import tritonclient.http as http
from numpy.testing import assert_array_equal
from tritonclient.http import aio
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from tests.oip.models import TYPES, X, parse


@pytest.fixture
def http_client(served):
    with http.InferenceServerClient(served.http_url.removeprefix("http://"), concurrency=3) as client:
        yield client


def pair_inputs(binary=(True, True)):
    return [
        http.InferInput(name, x.shape, "FP32").set_data_from_numpy(x, is_binary)
        for name, x, is_binary in zip("ab", (X, 2 * X), binary, strict=True)
    ]


@pytest.mark.parametrize("datatype", TYPES)
def test_every_datatype_in_binary_and_in_json(http_client, datatype):
    if datatype == "BYTES":
        x = np.array([[b"", "żółw".encode(), b"a\0"]], object)
    else:
        x = np.array([[0, 1, 2], [3, 4, 5]]).astype(triton_to_np_dtype(datatype))
    for is_binary in (True, False):
        given = http.InferInput("x", x.shape, datatype).set_data_from_numpy(
            x, is_binary or datatype == "FP16"
        )
        wanted = http.InferRequestedOutput("y", is_binary)
        y = http_client.infer(f"echo-{datatype}", [given], outputs=[wanted]).as_numpy("y")
        if datatype == "BYTES" and not is_binary:
            y = np.frompyfunc(str.encode, 1, 1)(y)
        assert_array_equal(y, x, strict=True)


def test_binary_and_json_mix_in_a_request(http_client):
    outputs = [http.InferRequestedOutput("difference", False), http.InferRequestedOutput("sum")]
    result = http_client.infer("pair", pair_inputs((False, True)), "3", outputs, request_id="7")
    assert_array_equal(result.as_numpy("sum"), 3 * X)
    assert result.get_output("difference")["data"] == (-X).tolist()
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("7", "3")


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(http_client, algorithm):
    options = {f"{way}_compression_algorithm": algorithm for way in ("request", "response")}
    assert_array_equal(http_client.infer("pair", pair_inputs(), **options).as_numpy("sum"), 3 * X)


def test_the_asyncio_client(served):
    async def call():
        async with aio.InferenceServerClient(served.http_url.removeprefix("http://")) as client:
            await client.load_model("echo-INT8")
            assert await client.get_model_repository_index()
            return await client.infer("pair", pair_inputs())

    assert_array_equal(asyncio.run(call()).as_numpy("sum"), 3 * X)


def test_a_sequence_goes_on_over_any_connection(served):
    model = parse(
        """sums (float[1, 4] x, float[1, 4] past) => (float[1, 4] y, float[1, 4] now) {
        y = Add(x, past)
        now = Identity(y)
    }"""
    )
    inputs = [http.InferInput("x", [1, 4], "FP32").set_data_from_numpy(X[None])]
    with served.connect() as client:
        network = client.load_network(model, name="sums", state={"past": "now"}, backends=["cpu"])
        for step in (1, 2, 3):
            with http.InferenceServerClient(served.http_url.removeprefix("http://")) as each:
                result = each.infer(
                    "sums", inputs, sequence_id=2**63 + 1, sequence_start=step == 1, sequence_end=step == 3
                )
            assert_array_equal(result.as_numpy("y"), step * X[None])
        network.unload()


def test_classes(http_client):
    outputs = [http.InferRequestedOutput("sum", class_count=2)]
    result = http_client.infer("pair", pair_inputs(), outputs=outputs)
    assert result.as_numpy("sum").tolist() == [b"12.000000:3", b"6.000000:1"]


def test_descriptions_are_those_of_grpc(http_client, triton_client):
    assert http_client.is_server_live()
    assert http_client.is_server_ready()
    assert http_client.is_model_ready("pair", "3")
    assert not http_client.is_model_ready("pair", "2")
    assert http_client.get_server_metadata() == triton_client.get_server_metadata(as_json=True)
    assert http_client.get_model_metadata("pair")["inputs"][0] == {
        "name": "a",
        "datatype": "FP32",
        "shape": [-1],
    }
    config = http_client.get_model_config("pair")
    assert (config["max_batch_size"], config["input"][0]["data_type"]) == (0, "TYPE_FP32")
    assert config["input"][0]["dims"] == [-1]
    http_client.infer("pair", pair_inputs())
    (ours,), (theirs,) = (
        http_client.get_inference_statistics("pair")["model_stats"],
        triton_client.get_inference_statistics("pair").model_stats,
    )
    assert ours["inference_stats"]["success"]["count"] == theirs.inference_stats.success.count > 0
    assert len(http_client.get_inference_statistics()["model_stats"]) > len(TYPES)


def test_the_repository(http_client):
    def state():
        return {model["name"]: model["state"] for model in http_client.get_model_repository_index()}[
            "echo-BOOL"
        ]

    http_client.unload_model("echo-BOOL")
    assert state() == "UNAVAILABLE"
    with pytest.raises(InferenceServerException, match=r"501.*'config'"):
        http_client.load_model("echo-BOOL", config=json.dumps({"max_batch_size": 1}))
    http_client.load_model("echo-BOOL")
    assert state() == "READY"
    with pytest.raises(InferenceServerException, match=r"404.*absent"):
        http_client.load_model("absent")


def test_a_process_has_its_regions_on_every_connection_and_on_grpc(http_client, triton_client):
    block = SharedMemory(create=True, size=4096)
    try:
        block.buf[:16] = X.tobytes()
        http_client.unregister_cuda_shared_memory()
        http_client.register_system_shared_memory("data", block.name, 64)
        described = {"name": "data", "key": block.name, "offset": 0, "byte_size": 64}
        assert http_client.get_system_shared_memory_status() == [described]
        assert list(triton_client.get_system_shared_memory_status().regions) == ["data"]
        inputs = [http.InferInput(name, [4], "FP32").set_shared_memory("data", 16) for name in "ab"]
        output = http.InferRequestedOutput("sum")
        output.set_shared_memory("data", 16, 32)
        for pending in [http_client.async_infer("pair", inputs, outputs=[output]) for _ in range(3)]:
            assert pending.get_result().get_output("sum") == {"name": "sum", "datatype": "FP32", "shape": [4]}
        assert bytes(block.buf[32:48]) == (2 * X).tobytes()
        http_client.unregister_system_shared_memory("data")
        assert http_client.get_system_shared_memory_status() == []
    finally:
        block.close()
        block.unlink()
