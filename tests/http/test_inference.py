"""Inference over HTTP, as curl and a browser send it. tests/oip has Triton's client."""

import gzip
import json
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_array_equal

from clinfer.errors import InternalError
from clinfer_server.serving.http.infer import Inference
from clinfer_server.serving.http.requests import MAX_JSON_BYTES
from tests.http.calls import JSON_LENGTH, binary_request, call, connect, counting, receive, request, send
from tests.http.conftest import ECHOED
from tests.servers import wait_until
from tests.serving.models import FOR_EVER, X, Y

RELU = "/v2/models/relu/infer"
COUNTER = "/v2/models/counter/infer"


def test_json_in_and_out_is_counted(served):
    before = served.metric("clinfer_requests_total", network="relu", transport="http", status="OK")
    answer = call(served, RELU, request(X.tolist(), id="é1"))
    output = {"name": "y", "datatype": "FP32", "shape": [4], "data": Y.tolist()}
    assert answer.json == {"id": "é1", "model_name": "relu", "model_version": "1", "outputs": [output]}
    assert answer.headers["Content-Type"] == "application/json"
    after = served.metric("clinfer_requests_total", network="relu", transport="http", status="OK")
    assert after == before + 1


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from(ECHOED).flatmap(lambda t: arrays(t, array_shapes(min_dims=2, max_dims=2))), st.booleans()
)
def test_every_value_comes_back_from_json_exactly(served, x, is_nested):
    datatype = x.dtype.name.upper().replace("FLOAT", "FP")
    body = request((x if is_nested else x.ravel()).tolist(), datatype, x.shape)
    (output,) = call(served, f"/v2/models/echo-{x.dtype}/infer", body).json["outputs"]
    assert None not in output["data"]
    assert_array_equal(np.array(output["data"], x.dtype).reshape(output["shape"]), x, strict=True)


def test_nan_and_infinity_are_written_as_triton_writes_them(served):
    body = request([math.nan, -math.inf, 0.5], shape=[1, 3])
    assert b'"data":[NaN,-Infinity,0.5]' in call(served, "/v2/models/echo-float32/infer", body).body


@pytest.mark.parametrize("count", [0, 3, 100_000, 3_000_000])
def test_binary_tensors_of_any_size(served, count):
    x = np.random.default_rng(count).standard_normal(count, np.float32)
    answer = call(served, RELU, *binary_request(x.tobytes()))
    assert answer.json["outputs"][0]["parameters"] == {"binary_data_size": x.nbytes}
    assert_array_equal(np.frombuffer(answer.binary, np.float32), np.maximum(x, 0))


def test_a_body_with_no_json_is_the_one_input(served):
    raw = {JSON_LENGTH: "0"}
    assert call(served, RELU, X.tobytes(), raw).binary == Y.tobytes()
    answer = call(served, "/v2/models/echo-int8/infer", b"abc", raw)
    assert (answer.json["outputs"][0]["shape"], answer.binary) == ([1, 3], b"abc")
    assert "needs 4 bytes, got 5" in call(served, RELU, b"12345", raw).json["error"]
    assert call(served, "/v2/models/absent/infer", b"1234", raw).status == 404


def test_a_file_as_notepad_saves_it(served):
    body = json.dumps(request(X.tolist()), indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    assert call(served, RELU, body).json["outputs"][0]["data"] == Y.tolist()


def test_a_body_may_be_chunked_or_compressed(served):
    body, headers = binary_request(X.tobytes())
    assert call(served, RELU, iter([body[:9], body[9:]]), headers).binary == Y.tobytes()
    headers["Content-Encoding"] = "gzip"
    assert call(served, RELU, gzip.compress(body), headers).binary == Y.tobytes()
    assert call(served, RELU, body, headers).status == 400


def test_many_callers_each_get_their_own_answers(served):
    def caller(seed):
        with closing(connect(served.http_url)) as connection:
            for x in np.random.default_rng(seed).standard_normal((10, 10 ** (seed % 6)), np.float32):
                send(connection, RELU, *binary_request(x.tobytes()))
                assert receive(connection).binary == np.maximum(x, 0).tobytes()

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(caller, range(12)))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "Invalid JSON"),
        (b"\xff{", "Invalid JSON"),
        ("{}".encode("utf-16"), "in UTF-8"),
        (b"[" * 100_000, "Invalid JSON"),
        ({}, "inputs: Field required"),
        (request([1], shape=["1"]), "inputs.0.shape.0"),
        (request([1], shape=[-1]), "cannot have the shape"),
        (request([1], shape=[2**70]), "inputs.0.shape.0"),
        (request([1], shape=[2**40]), "expected 1099511627776 elements, got 1"),
        (request([1], "FLOAT"), "expected a datatype among"),
        (request(["1"]), "expected numbers, got '1'"),
        (request([None]), "expected numbers, got None"),
        (request([1.5], "INT8"), "expected whole numbers, got 1.5"),
        (request([128], "INT8"), "out of its range"),
        (request([1e39]), "out of its range"),
        (request([[1, 2], [3]], shape=[3]), "rows differ in length"),
        (request([1], name="z"), "'z'"),
        (request(None, shape=[1]), "needs exactly one of data"),
        (request([1], parameters={"timeout": "soon"}), "'timeout'"),
        (request([1], parameters={"binary_data_output": 1}), "true or false"),
        (request([1], outputs=[{"name": "z"}]), "'z'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_request_is_told_its_fault(served, body, words):
    answer = call(served, RELU, body)
    assert answer.status == 400
    assert words in answer.json["error"]


def test_binary_sizes_must_agree(served):
    body, headers = binary_request(X.tobytes())
    for faulty, words in [
        ((body + b"!", headers), "add up to 16, but 17 bytes follow"),
        (binary_request(X.tobytes(), -16), "must be a count"),
        ((body, {JSON_LENGTH: "9999"}), "but the body has"),
        ((body, {JSON_LENGTH: "-1"}), "must be a count"),
    ]:
        answer = call(served, RELU, *faulty)
        assert answer.status == 400
        assert words in answer.json["error"]


_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["x", "FP32", "BYTES", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)
_KEYS = ["binary_data_size", "binary_data", "shared_memory_region", "classification", "timeout"]
_FIELDS = dict.fromkeys(["name", "datatype", "shape", "data"], _VALUES)
_CHANGES = st.fixed_dictionaries(
    {}, optional=_FIELDS | {"parameters": st.dictionaries(st.sampled_from(_KEYS), _VALUES, max_size=2)}
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(_CHANGES, _CHANGES)
def test_no_json_is_an_internal_error(to_input, to_output):
    body = {"inputs": [request([1])["inputs"][0] | to_input], "outputs": [{"name": "y"} | to_output]}
    workload, _ = Inference("relu", "", None).read(json.dumps(body).encode())
    assert not isinstance(workload.error, InternalError)


def test_an_oversized_body_is_refused_before_it_is_sent(served):
    answer = call(served, RELU, b"", {"Content-Length": str(MAX_JSON_BYTES + 1)})
    assert answer.status == 413
    assert "send binary tensors" in answer.json["error"]
    assert answer.headers["Connection"] == "close"


def test_the_limit_counts_a_body_decompressed(served):
    body = gzip.compress(b" " * (2 << 20))
    assert call(served, "/v2/repository/index", body, {"Content-Encoding": "gzip"}).status == 413


def test_what_does_not_exist(served):
    assert call(served, "/v2/models/absent/infer", request([1])).status == 404
    assert call(served, "/v2/models/relu/versions/9/infer", request([1])).status == 404
    assert call(served, "/v2/models/absent/ready").status == 400
    assert call(served, "/nothing%0Ahere").json == {"error": "this server has nothing at '/nothing%0Ahere'"}
    for odd in ("%ff", "%00", "%ed%a0%80", "a%2Fb", "%7B%7D", "a" * 5000):
        assert call(served, f"/v2/models/{odd}/infer", request([1])).status == 404
        assert call(served, f"/v2/models/{odd}").status == call(served, f"/v1/models/{odd}").status == 404
    assert call(served, RELU)[::2] == (405, b'{"error":"/v2/models/relu/infer takes POST, got GET"}')
    assert call(served, "/v2/repository/models/relu/unload").status == 405


def test_a_request_ends_with_its_timeout_or_its_connection(served):
    assert call(served, COUNTER, counting(FOR_EVER, parameters={"timeout": 50_000})).status == 504
    with closing(connect(served.http_url)) as connection:
        send(connection, COUNTER, counting(FOR_EVER))
        wait_until(lambda: served.metric("clinfer_running_requests", network="counter"))
        assert call(served, RELU, request(X.tolist())).status == 200
    wait_until(lambda: served.metric("clinfer_requests_total", transport="http", status="CANCELLED"))
    assert call(served, COUNTER, counting(3)).json["outputs"][0]["data"] == [3]
