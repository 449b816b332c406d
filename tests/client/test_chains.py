"""`Graph.call`: models as layers of one network."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clinfer
from clinfer.building import tflite_file
from clinfer_server.formats import read_model
from clinfer_server.formats.reader import open_model
from tests.digits import IMAGES, LABELS, MODEL
from tests.formats.tflite_models import T, single, with_signatures
from tests.onnx_text import parse

X = np.float32([[1, -2, 3], [-4, 5, -6]])
WEIGHTS = np.random.default_rng(0).standard_normal((3, 3), np.float32)
DENSE = parse("g (float[n, 3] x) => (float[n, 3] y) { [product] y = MatMul(x, w) }", 11, w=WEIGHTS)
SIGNED = with_signatures()


def calling(model, shape=("rows", 3), times=1, **keywords):
    graph = clinfer.Graph()
    y = graph.input("x", shape)
    for _ in range(times):
        y = graph.call(model, {"x": y}, **keywords)["y"]
    graph.output("y", y)
    return graph


def run(client, graph, x=X, **options):
    net = client.load_network(graph, **{"backends": ["cpu"], **options})
    try:
        return net.run({"x": x})["y"]
    finally:
        net.unload()


def test_a_saved_chain_is_served_from_its_file(start_server, tmp_path):
    graph = clinfer.Graph()
    pixels = graph.op("Cast", graph.input("frame", ("batch", 1, 16, 16), "uint8"), to=np.float32) / 255
    [logits] = graph.call(MODEL, {"image": graph.pool(pixels, "average", 2)}).values()
    graph.output("digit", graph.op("ArgMax", logits, axis=1, keepdims=0))
    (tmp_path / "reader.onnx").write_bytes(graph.to_onnx())
    frames = np.uint8(IMAGES[:8] * 255).repeat(2, 2).repeat(2, 3)
    with start_server(tmp_path / "reader.onnx", "--backends=opencl").connect() as client:
        net = client.network("reader")
        assert net.run({"frame": frames})["digit"].tolist() == LABELS[:8].tolist()
        assert net.info.batch_axes == {"frame": 0, "digit": 0}


def test_layers_and_models_of_both_formats_fuse(client):
    graph = clinfer.Graph()
    squares = graph.call(SIGNED, {"x": graph.input("x", (4,)) + 1}, signature="square")["y"]
    clip = parse("g (float[n] x) => (float[n] y) { y = Clip<max=9.0>(x) }", 9).SerializeToString()
    graph.output("y", -graph.call(clip, {"x": squares})["y"])
    net = client.load_network(graph, backends=["opencl"])
    assert net.run({"x": [0, 1, 2, 3]})["y"].tolist() == [-1, -4, -9, -9]
    assert len(net.placement) == 1
    net.unload()


def test_a_model_that_is_called_twice_is_held_once(client):
    graph = calling(DENSE.SerializeToString(), times=2)
    np.testing.assert_allclose(run(client, graph), X @ WEIGHTS @ WEIGHTS, rtol=1e-5)
    assert graph.to_onnx().count(WEIGHTS.tobytes()) == len(read_model(graph.to_onnx()).constants) == 1


@pytest.mark.parametrize("opset", [9, 23])
def test_subgraphs_and_functions_are_inlined_for_each_call(client, opset):
    model = parse(
        """g (float[n, 3] x) => (float[n, 3] y) {
             y = Loop<body = body (int64 i, bool c, float[n, 3] s) => (bool d, float[n, 3] t) {
               d = Identity(c); t = custom.Step(s, x) }>(trips, yes, x) }
           <domain: "custom", opset_import: ["": 12]>
           Step (a, b) => (r) { m = ReduceSum<axes=[1]>(b); r = Add(a, m) }""",
        12,
        trips=2,
        yes=True,
    ).SerializeToString()
    graph = clinfer.Graph(opset=opset)
    once = graph.call(model, {"x": graph.op("Clip", graph.input("x", (2, 3)))})["y"]
    graph.output("y", graph.call(model, {"x": once})["y"])
    first = X + 2 * X.sum(1, keepdims=True)
    assert run(client, graph).tolist() == (first + 2 * first.sum(1, keepdims=True)).tolist()


def test_a_chain_is_a_layer_and_hints_name_its_nodes(client):
    inner = clinfer.Graph()
    product = inner.call(DENSE.SerializeToString(), {"x": inner.input("x", (2, 3))}, name="dense")["y"]
    inner.output("y", inner.relu(product, name="last", backend="reference"))
    inner.output("unused", inner.tanh(product, backend="cpu"))
    outer = calling(inner, name="inner")
    info = client.validate_network(outer, backends=["cpu", "reference"], hints={"inner/dense/product": "cpu"})
    backends = {node: step.backend for step in info.placement for node in step.nodes}
    assert (backends["inner/dense/product"], backends["inner/last"]) == ("cpu", "reference")
    assert info.inputs[0].shape == (2, 3)


def test_results_have_the_declared_types_and_the_arguments_sizes():
    graph = clinfer.Graph()
    y = graph.call(DENSE.SerializeToString(), {"x": graph.input("x", ("rows", None))})["y"]
    assert (y.dtype, y.shape) == (np.float32, ("rows", 3))
    assert graph.call(DENSE.SerializeToString(), {"x": [[1, 2, 3]]})["y"].shape == (1, 3)


def test_a_quantised_result_keeps_its_scale(client):
    model = single("QUANTIZE", [T(X, fed=True)], [T(dtype=np.int8, shape=(2, 3), scale=0.5, zero_point=3)])
    graph = clinfer.Graph()
    y = graph.call(model.serialize(), {"t0": graph.input("x", (2, 3))})["t1"]
    graph.output("y", y)
    assert (y.quantization.scale, y.quantization.zero_point) == ((0.5,), (3,))
    assert client.validate_network(graph, backends=["cpu"]).outputs[0].quantization == y.quantization
    assert run(client, graph).tolist() == (2 * X + 3).tolist()


def test_the_client_and_the_server_agree_on_a_tflite_files_names():
    model = single("ADD", [T(X, fed=True), T(X, fed=True, open_axes=(0,))], [T(shape=(2, 3))])
    for tensor in model.graph.tensors:
        tensor.name = ""
    for contents in (model.serialize(), SIGNED):
        graph, metadata = open_model(contents, None)(None)
        inputs, outputs = tflite_file.inputs_and_outputs(contents, "")
        assert inputs == [metadata.annotate("input", graph.tensors[name]) for name in graph.inputs]
        assert tuple(each.name for each in outputs) == graph.outputs


@pytest.mark.parametrize("backend", ["opencl", "cpu"])
def test_sizes_that_the_model_fixes_are_checked_for_each_request(client, backend):
    """Unchecked, the model would flatten the 3x2 input and answer."""
    flatten = parse("g (float[2, 3] x) => (float[6] y) { y = Reshape(x, flat) }", flat=[6])
    graph = clinfer.Graph()
    x = graph.relu(graph.input("x", ("rows", "columns")))
    graph.output("y", graph.call(flatten.SerializeToString(), {"x": x}, name="flatten")["y"])
    net = client.load_network(graph, backends=[backend])
    assert net.run({"x": X})["y"].tolist() == [1, 0, 3, 0, 5, 0]
    with pytest.raises(clinfer.InvalidArgumentError, match=r"flatten/x must be \[2, 3\]"):
        net.run({"x": X.T})
    net.unload()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r"takes the inputs \['x'\], but is given \[\]"),
        ({"x": X, "z": X}, r"is given \['x', 'z'\]"),
        ({"x": X.T}, r"'x' is float32 \[n, 3\].*float32 \[3, 2\]"),
        ({"x": X[0]}, r"which is float32 \[3\]"),
    ],
)
def test_wrong_arguments_are_refused_at_the_call(inputs, message):
    with pytest.raises(clinfer.InvalidModelError, match=message):
        clinfer.Graph().call(DENSE.SerializeToString(), inputs)


def test_other_mistakes_name_their_cause(tmp_path):
    graph = clinfer.Graph()
    with pytest.raises(clinfer.NotFoundError, match=r"absent\.onnx"):
        graph.call(tmp_path / "absent.onnx", {})
    with pytest.raises(clinfer.InvalidModelError, match="not an ONNX or TFLite model"):
        graph.call(b"version https://git-lfs", {})
    with pytest.raises(clinfer.InvalidModelError, match="damaged"):
        graph.call(calling(DENSE.SerializeToString()).to_onnx().replace(b"rows", b"\x80ows"), {"x": X})
    with pytest.raises(clinfer.InvalidModelError, match="which is uint8"):
        graph.call(SIGNED, {"x": graph.input("x", (2,), "uint8")})
    with pytest.raises(clinfer.InvalidArgumentError, match="no signature 'cube'"):
        graph.call(SIGNED, {}, signature="cube")
    with pytest.raises(KeyError, match=r"only \['t1', 'y'\]"):
        graph.call(SIGNED, {"x": [1, 2]})["z"]


@pytest.fixture
def split(tmp_path):
    model = onnx.load_from_string(DENSE.SerializeToString())
    onnx.save(model, tmp_path / "split.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    return tmp_path / "split.onnx"


def test_external_weights_are_copied_into_the_chain(client, split):
    graph = calling(split)
    split.with_name("w.bin").unlink()
    np.testing.assert_allclose(run(client, graph), X @ WEIGHTS, rtol=1e-5)
    with pytest.raises(clinfer.ExternalWeightsError, match=r"w\.bin"):
        calling(split.read_bytes())


def test_a_model_in_a_chain_never_names_a_file(client, split):
    """Not even one that lies beside the chain's own."""
    chain = onnx.load_from_string(calling(split, name="dense").to_onnx())
    [held] = chain.graph.initializer
    held.CopyFrom(onnx.numpy_helper.from_array(np.fromfile(split, np.uint8), held.name))
    onnx.save(chain, saved := split.with_name("chain.onnx"))
    for load in (read_model, client.load_network):
        with pytest.raises(clinfer.InvalidModelError, match=r"in 'dense': .*w\.bin.*cannot use"):
            load(saved)


def test_nesting_has_a_limit():
    graph = DENSE.SerializeToString()
    for _ in range(17):
        graph = calling(graph)
    with pytest.raises(clinfer.ResourceExhaustedError, match="deeper than"):
        read_model(graph.to_onnx())


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_file_is_read_or_refused(data):
    intact = data.draw(st.sampled_from([SIGNED, calling(DENSE.SerializeToString()).to_onnx()]))
    damaged = bytearray(intact)
    damaged[data.draw(st.integers(0, len(intact) - 1))] = data.draw(st.integers(0, 255))
    try:
        graph = read_model(calling(bytes(damaged), (2,) if intact is SIGNED else (2, 3)).to_onnx())
    except (clinfer.Error, KeyError) as error:
        assert isinstance(error, clinfer.Error) or "has no output 'y'" in str(error)  # noqa: PT017
    else:
        assert graph.outputs == ("y",)
