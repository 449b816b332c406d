"""Strings as inputs and outputs, on every transport."""

import asyncio

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clinfer
import clinfer.aio
from clinfer import strings
from clinfer.v1 import runtime_pb2 as pb
from clinfer.v1.runtime_pb2_grpc import RuntimeStub
from clinfer.wire import workloads
from clinfer_server import Runtime
from tests.onnx_text import parse

TEXTS = ["plain", "", "naïve 中文 🙂", "a\0b", "last\0\0", "two\nlines"]
SUFFIXED = parse(
    "g (string[N] text, float[N] x) => (string[N] longer, float[N] y)"
    "{ longer = StringConcat(text, end); y = Neg(x) }",
    end=np.array("!\0", object),
).SerializeToString()
LABELLED = parse(
    "g (int64[2] index) => (string[2] label, int64[2] y) { label = Gather(labels, index); y = Neg(index) }",
    labels=np.array(TEXTS, object),
).SerializeToString()


def feed(texts):
    return {"text": texts, "x": np.ones(len(texts), np.float32)}


def assert_kept_whole(net):
    for texts in (TEXTS, TEXTS[::-1], [], ["long" * 400_000, "é"]):
        outputs = net.run(feed(texts))
        assert list(outputs) == ["longer", "y"]
        assert outputs["longer"].tolist() == [f"{text}!\0" for text in texts]
        assert outputs["y"].tolist() == [-1] * len(texts)


def test_strings_are_kept_whole(each_client):
    net = each_client.load_network(SUFFIXED)
    assert (net.inputs[0].dtype, net.outputs[0].dtype) == (object, object)
    assert_kept_whole(net)


def test_through_a_front_end(start_server):
    with start_server("--workers", "1", "--backends", "cpu").connect(transport="grpc") as client:
        assert_kept_whole(client.load_network(SUFFIXED))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_in_process(backend):
    with Runtime(backends=[backend]) as runtime:
        assert_kept_whole(runtime.load_network(SUFFIXED))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_case_changes_keep_accents_and_need_no_installed_locale(client, backend):
    node = 'StringNormalizer<case_change_action="LOWER", stopwords=["the"]>'
    model = parse(f"g (string[N] x) => (string[M] y) {{ y = {node}(x) }}").SerializeToString()
    net = client.load_network(model, backends=[backend])
    assert net.run({"x": ["TRÈS Bon", "The", "", "the end"]})["y"].tolist() == ["très bon", "", "the end"]


def test_asyncio(each_client):
    async def run():
        net = await clinfer.aio.Client(each_client).load_network(SUFFIXED)
        return await asyncio.gather(*(net.run(feed([text])) for text in TEXTS))

    assert [each["longer"][0] for each in asyncio.run(run())] == [f"{text}!\0" for text in TEXTS]


@pytest.mark.parametrize(
    "texts",
    [("é", "b"), ["é".encode(), b"b"], *(np.array(["é", "b"], kind) for kind in (str, object, "T"))],
)
def test_any_kind_of_string_is_taken(client, texts):
    assert client.load_network(SUFFIXED).run(feed(texts))["longer"].tolist() == ["é!\0", "b!\0"]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a", None], "element 1 is a NoneType"),
        ([b"\xff"], "UTF-8"),
        (["\ud800"], "UTF-8"),
        (np.ones(1, np.float32), "expected type string, got float32"),
    ],
)
def test_what_is_not_text_is_refused(client, texts, message):
    with pytest.raises(clinfer.InvalidArgumentError, match=message):
        client.load_network(SUFFIXED).run(feed(texts))


def test_a_request_has_limits(client, monkeypatch):
    net = client.load_network(SUFFIXED)
    with pytest.raises(clinfer.ResourceExhaustedError, match="1,048,576 strings"):
        net.run(feed([""] * (strings.MAX_STRINGS + 1)))
    monkeypatch.setattr(strings, "MAX_STRING_BYTES", 4)
    with Runtime(backends=["cpu"]) as runtime:
        net = runtime.load_network(SUFFIXED)
        assert net.run(feed(["é", "é"]))["longer"].shape == (2,)
        with pytest.raises(clinfer.ResourceExhaustedError, match="got 2 of 5"):
            net.run(feed(["é", "é!"]))


def test_shared_memory_holds_no_strings(client):
    with pytest.raises(clinfer.InvalidArgumentError, match=r"'text' holds strings.*use run"):
        client.load_network(SUFFIXED).bind({"text": (1,)})
    with pytest.raises(clinfer.InvalidArgumentError, match="send strings inline"):
        client.shared_tensor((1,), str)
    with client.load_network(LABELLED).bind() as io:
        io.inputs["index"][...] = [4, 2]
        assert io.run()["label"].tolist() == [TEXTS[4], TEXTS[2]]
        assert list(io.output_imports) == ["y"]


@pytest.mark.parametrize("data", [b"", b"\1\0\0", b"\5\0\0\0abc", b"\1\0\0\0ab"])
def test_lengths_must_add_up(server, client, data):
    text = pb.Tensor(name="text", dtype=pb.DATA_TYPE_STRING, shape=[1], data=data)
    request = pb.WorkloadRequest(network=client.load_network(SUFFIXED).name, inputs=[text])
    with (
        grpc.insecure_channel(server.address) as channel,
        pytest.raises(grpc.RpcError, match="not 1 strings"),
    ):
        RuntimeStub(channel).EnqueueWorkload(request)


_READER = workloads.Reader(bytes)


@given(st.lists(st.text(max_size=3), max_size=3))
def test_any_text_survives_a_remembered_layout(texts):
    message = b"".join(workloads.encode(b"", {"text": np.array(texts, object), "x": np.arange(2)}))
    tensors = _READER.layout(message).tensors(message)
    assert (tensors["text"].tolist(), tensors["x"].tolist()) == (texts, [0, 1])
