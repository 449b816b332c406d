"""Reading ONNX files: what is tidied up, where weights may be, and what each bad file is told."""

import gzip
import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from clinfer.errors import Error, InvalidModelError, NotFoundError, ResourceExhaustedError, UnsupportedError
from clinfer_server.formats import read_model
from clinfer_server.graph import limits
from clinfer_server.graph.declarations import as_declared
from clinfer_server.graph.onnx_proto import to_model
from clinfer_server.passes import simplify
from tests import onnx_text

WEIGHTS = np.random.default_rng(0).standard_normal((200, 100)).astype(np.float32)


def parse(text, opset=20, **constants):
    return onnx_text.parse(f"g {text}", opset, **constants)


def dense_model(weights=WEIGHTS):
    return parse("(float[N,200] x) => (float[N,100] y) { y = MatMul(x, w) }", w=weights)


def run(model, **feeds):
    return ReferenceEvaluator(to_model(read_model(model))).run(None, feeds)[0].tolist()


def test_a_path_bytes_and_a_message_give_the_same_graph(tmp_path):
    onnx.save(dense_model(), tmp_path / "model.onnx")
    for source in (tmp_path / "model.onnx", dense_model().SerializeToString(), dense_model()):
        graph = read_model(source)
        np.testing.assert_array_equal(graph.constants["w"], WEIGHTS, strict=True)
        assert graph.tensors["y"].shape == ("N", 100)


@pytest.mark.parametrize("kind", ["FLOAT16", "BFLOAT16", "INT4", "BOOL", "INT64"])
def test_large_weights_of_each_kind_of_type(kind):
    dtype = helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind))
    weights = (np.arange(200_001) % 7).astype(dtype)
    model = parse("() => (float[] y) { y = Cast<to=1>(w) }", opset=21, w=weights)
    np.testing.assert_array_equal(read_model(model.SerializeToString()).constants["w"], weights, strict=True)


def test_equal_small_constants_are_read_once():
    model = parse("""(float[2] x) => (float[2] y, float named) {
        a = Constant<value_float = 0.0>(); b = Constant<value_float = 0.0>()
        minus = Constant<value_float = -0.0>(); named = Constant<value_float = 0.0>()
        p = Div(x, b); q = Div(x, minus); r = Sub(p, q); y = Add(r, a) }""")
    graph = read_model(model)
    assert (set(graph.constants), graph.outputs) == ({"a", "minus", "named"}, ("y", "named"))
    assert [node.inputs[1] for node in graph.nodes] == ["a", "minus", "q", "a"]


def test_nodes_are_sorted_and_named_and_constants_are_not_inputs():
    model = parse("""(float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> {
        y = Mul(b, c); b = Neg(a); a = Add(x, w); c = Constant<value_float = 2.0>() }""")
    for node, name in zip(model.graph.node, ["Add", "Add", "", ""], strict=True):
        node.name = name
    graph = read_model(model)
    assert [(node.op, node.name) for node in graph.nodes] == [
        ("Add", "Add_2"),
        ("Neg", "Add_1"),
        ("Mul", "Add"),
    ]
    assert (graph.inputs, set(graph.constants)) == (("x",), {"w", "c"})
    assert run(model, x=np.float32([1, 1])) == [-4, -6]


def test_declared_shapes_are_not_trusted():
    model = parse("(float[N,3,4] x) => (float[1,3,4] y) <float[9] a> { a = Neg(x); y = Abs(a) }")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = -1
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "?"
    assert {info.shape for info in read_model(model).tensors.values()} == {("N", None, None)}


def test_an_output_keeps_the_size_names_that_it_shares_with_an_input():
    model = parse("(float[N,6] x, int64[3] s) => (float[N,other,2] y) { y = Reshape(x, s) }")
    graph = simplify(read_model(model))
    assert as_declared(graph.tensors["y"], graph).shape == ("N", None, None)


def test_a_computed_reshape_has_a_rank_in_old_opsets():
    model = parse(
        "(float[N,6] x, float[N,2,3] z) => (float[] y) { s = Shape(z); y = Reshape(x, s) }", opset=11
    )
    assert len(read_model(model).tensors["y"].shape) == 3


FUNCTION = '<domain: "custom", opset_import: ["": 20, "custom": 1]>'


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_a_window_that_would_start_in_the_padding_is_not_counted_in_old_opsets(op):
    pool = f"y = {op}<kernel_shape=[2], strides=[2], pads=[0,1], ceil_mode=1>(x)"
    graph = read_model(parse(f"(float[1,1,4] x) => (float[] y) {{ {pool} }}", opset=12))
    assert graph.tensors["y"].shape == (1, 1, 2)


@pytest.mark.parametrize(
    ("call", "scale", "shape"),
    [
        ('Resize(x, "", s)', 0.5, (1, 1, 5)),
        ('Resize(x, "", s)', 0.7, (None, None, None)),
        (
            'ConvTranspose<strides=[2], auto_pad="SAME_UPPER", output_padding=[1]>(x, w)',
            1,
            (None, None, None),
        ),
        ("ConvTranspose<output_shape=[9]>(x, w)", 1, (None, None, None)),
        ("ConvTranspose<output_shape=[11]>(x, w)", 1, (1, 1, 11)),
    ],
)
def test_sizes_that_inference_would_get_wrong_are_left_open(call, scale, shape):
    constants = {"s": np.float32([1, 1, scale]), "w": np.ones((1, 1, 3), np.float32)}
    graph = read_model(parse(f"(float[1,1,10] x) => (float[] y) {{ y = {call} }}", **constants))
    assert (graph.tensors["y"].dtype, graph.tensors["y"].shape) == (np.float32, shape)


@pytest.mark.parametrize(("limit", "shape"), [(1.1, (None,)), (1.2, (3,))])
def test_a_range_that_inference_would_miscount_is_left_open(limit, shape):
    bounds = {"a": np.float32(0.1), "b": np.float32(limit), "c": np.float32(0.5)}
    graph = read_model(parse("() => (float[] y) { y = Range(a, b, c) }", **bounds))
    assert (graph.tensors["y"].dtype, graph.tensors["y"].shape) == (np.float32, shape)


@pytest.mark.parametrize(("to", "shape"), [("UINT8", (None,)), ("BOOL", (None,)), ("INT32", (300,))])
def test_a_size_is_followed_only_through_a_cast_that_keeps_it(to, shape):
    body = f"s = Shape(x); c = Cast<to={getattr(onnx.TensorProto, to)}>(s); d = Cast<to=7>(c)"
    graph = read_model(parse(f"(float[300] x) => (float[] y) {{ {body}; y = ConstantOfShape(d) }}"))
    assert (graph.tensors["c"].dtype, graph.tensors["y"].shape) == (to.lower(), shape)


def test_a_constant_may_have_the_name_of_a_large_initializer():
    model = parse("() => (float[] y) { y = Constant<value = float[2] w {1, 2}>() }", w=WEIGHTS)
    assert read_model(model.SerializeToString()).constants["y"].tolist() == [1, 2]


def test_functions_are_inlined_with_their_attributes_and_defaults():
    model = parse(f"""(float[2] x) => (float[2] y) {{ a = custom.leak<slope = 3.0>(x); y = custom.leak(a) }}
        {FUNCTION} leak <slope: float = 2.0> (x) => (y) {{ y = LeakyRelu<alpha: float = @slope>(x) }}""")
    assert run(model, x=np.float32([1, -1])) == [1, -6]


def test_sparse_initializers_become_dense():
    model = parse("(float[2,2] x) => (float[2,2] y) { y = Add(x, w) }")
    values, indices = (
        numpy_helper.from_array(np.float32([5]), "w"),
        numpy_helper.from_array(np.int64([[1, 0]])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, (2, 2)))
    assert read_model(model).constants["w"].tolist() == [[0, 0], [5, 0]]


def test_an_unknown_operator_is_left_to_the_backends_with_its_declared_type():
    graph = read_model(parse("(float[2] x) => (int64[2] y) <int64[2] a> { a = custom.Odd(x); y = Neg(a) }"))
    assert graph.tensors["a"].dtype == graph.tensors["y"].dtype == np.int64


@pytest.fixture
def external(tmp_path):
    """A model whose weights are in a file beside it."""
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    onnx.save(dense_model(), path, save_as_external_data=True, location="weights.bin")
    return path


def test_external_weights(external):
    np.testing.assert_array_equal(read_model(external).constants["w"], WEIGHTS)


def test_an_upload_cannot_name_external_weights(external, monkeypatch):
    monkeypatch.chdir(external.parent)
    for source in (external.read_bytes(), onnx.load(external, load_external_data=False)):
        with pytest.raises(InvalidModelError, match="an uploaded model cannot use"):
            read_model(source)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_weights_stay_inside_the_folder(external, tmp_path, way):
    outside = external.with_name("weights.bin").rename(tmp_path / "weights.bin")
    external.with_name("link.bin").symlink_to(outside)
    model = onnx.load(external, load_external_data=False)
    locations = {"parent": "../weights.bin", "absolute": str(outside), "link": "link.bin"}
    model.graph.initializer[0].external_data[0].value = locations[way]
    external.write_bytes(model.SerializeToString())
    with pytest.raises(InvalidModelError, match="outside the model's folder"):
        read_model(external)


def test_a_model_and_its_weights_may_be_links_into_one_store(external, tmp_path):
    view = tmp_path / "snapshot"
    view.mkdir()
    for name in ("model.onnx", "weights.bin"):
        (view / name).symlink_to(external.with_name(name).rename(external.with_name(f"blob-{name}")))
    np.testing.assert_array_equal(read_model(view / "model.onnx").constants["w"], WEIGHTS)


def test_missing_or_short_external_weights(external):
    external.with_name("weights.bin").write_bytes(bytes(100))
    with pytest.raises(InvalidModelError, match="truncated: it has 100 bytes of at least 80,000"):
        read_model(external)
    external.with_name("weights.bin").unlink()
    with pytest.raises(InvalidModelError, match=r"'weights\.bin', which is missing"):
        read_model(external)


def test_a_missing_model(tmp_path):
    with pytest.raises(NotFoundError, match=r"absent\.onnx"):
        read_model(tmp_path / "absent.onnx")


def archive(member):
    with io.BytesIO() as buffer:
        with zipfile.ZipFile(buffer, "w") as file:
            file.writestr(member, b"content")
        return buffer.getvalue()


LOOK_ALIKES = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "HTML": b"\n\n<!DOCTYPE html>\n<html>",
    "PyTorch checkpoint;": archive("model/data.pkl"),
    "PyTorch checkpoint or": pickle.dumps({"weight": 1}, protocol=2),
    "ZIP": archive("model.onnx"),
    "gzip": gzip.compress(b"model"),
    "safetensors": (9).to_bytes(8, "little") + b'{"w": {}}',
    "JSON": b'{"error": "not found"}',
    "truncated: it has 5,000 bytes": dense_model().SerializeToString()[:5000],
    "not an ONNX or TFLite model": b"Entry not found",
}


@pytest.mark.parametrize("message", LOOK_ALIKES)
def test_a_file_that_is_not_a_model_is_told_what_it_is(message):
    with pytest.raises(InvalidModelError, match=message):
        read_model(LOOK_ALIKES[message])


SIGNATURE = "(float[2] x) => (float[2] y)"
DOUBLING = "".join(
    f"{FUNCTION} f{i} (x) => (y) {{ {'; '.join(f'a{j} = custom.f{i + 1}(x)' for j in range(9))} y = Neg(x) }}"
    for i in range(12)
)


@pytest.mark.parametrize(
    ("text", "opset", "error", "message"),
    [
        (SIGNATURE + "{ a = Neg(y); y = Add(x, a) }", 20, InvalidModelError, "cycle.*'Neg' -> 'Add'"),
        (SIGNATURE + "{ y = Add(x, z) }", 20, InvalidModelError, "needs tensor 'z'"),
        (SIGNATURE + "{ y = Neg(x); y = Abs(x) }", 20, InvalidModelError, "'y' is defined twice"),
        (SIGNATURE + "{ y = Concat(x, x) }", 20, InvalidModelError, "attribute 'axis' is missing"),
        (SIGNATURE + '{ y = Concat<axis = 0>(x, "", x) }', 20, InvalidModelError, "list has no name"),
        (SIGNATURE + '{ y = Sum(x, "") }', 20, InvalidModelError, "list has no name"),
        (SIGNATURE + "{ y = other.Neg(x) }", 20, InvalidModelError, "domain 'other'"),
        (SIGNATURE + "{ y = Add(x, x) }", 6, UnsupportedError, "oldest supported is 7"),
        (SIGNATURE + "{ y = Neg(x) }", 999, UnsupportedError, "opset 999"),
        ("(seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }", 20, UnsupportedError, "type sequence"),
        ("(map(int64, float) x) => (float y) { y = custom.F(x) }", 20, UnsupportedError, "type map"),
        ("(float[9999999,9999999] x) => (float[] y) { y = Neg(x) }", 20, ResourceExhaustedError, "elements"),
        (
            "(float x) => (float[] y) <int64[2] s = {9999999, 9999999}> { y = Expand(x, s) }",
            *(20, ResourceExhaustedError, "'y' has the shape"),
        ),
        (
            f"{SIGNATURE} {{ y = custom.f(x) }} {FUNCTION} f (x) => (y) {{ y = custom.f(x) }}",
            *(20, ResourceExhaustedError, "deeper than the limit of 16"),
        ),
    ],
)
def test_a_bad_graph_is_told_its_fault(text, opset, error, message):
    with pytest.raises(error, match=message):
        read_model(parse(text, opset).SerializeToString())


def test_functions_cannot_multiply_past_the_node_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 2000)
    with pytest.raises(ResourceExhaustedError, match="limit of 2,000 nodes"):
        read_model(parse(f"{SIGNATURE} {{ y = custom.f0(x) }} {DOUBLING}"))


def test_weights_that_do_not_fill_their_shape():
    model = dense_model()
    model.graph.initializer[0].dims[0] = 1 << 20
    with pytest.raises(InvalidModelError, match=r"'w' does not fit float32 \[1048576, 100\]"):
        read_model(model.SerializeToString())


SAMPLE = parse("""(float[1,1,2,2] x, bool c) => (float[] y)
    <float[1,1,1,1] w = {2}, float[1] s = {3}, int64[8] p = {0, 0, 1, 1, 0, 0, 1, 1}> {
    a = Pad(x, p); b = Conv<group = 1, pads = [0, 0, 0, 0]>(a, w); k = Neg(s); d = Mul(b, k);
    t = Transpose<perm = [0, 1, 3, 2]>(d); u = Transpose<perm = [0, 1, 3, 2]>(t);
    y = If(c) <then_branch = t () => (float[] r) { r = Cast<to = 1>(u) },
               else_branch = e () => (float[] r) { r = MatMul(d, u) }> }""").SerializeToString()


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, len(SAMPLE) - 1), st.integers(0, 255)), max_size=3))
def test_a_damaged_file_is_read_or_refused_with_our_own_error(changes):
    data = bytearray(SAMPLE)
    for position, byte in changes:
        data[position] = byte
    try:
        graph = simplify(read_model(bytes(data)))
    except Error:
        assert changes
        return
    assert all(name in graph.tensors for name in graph.outputs)
