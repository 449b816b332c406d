"""Ranks, sizes and types that inference alone would lose."""

import os

import numpy as np
import pytest

from clinfer import InvalidModelError, TensorInfo
from clinfer_server.formats import read_model
from clinfer_server.passes import simplify
from tests import onnx_text

BACKENDS = ["opencl", "cpu", "reference"]
NONE = np.int64([])


def parse(text, opset=18, /, **constants):
    """Microsoft's operators are written as `ms.Name`, and the model names no opset for them."""
    model = onnx_text.parse("g " + text.replace("ms.", "com.microsoft."), opset, **constants)
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    return model.SerializeToString()


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.fixture
def load(in_process):
    return lambda model, *backends: in_process.load_network(model, name="shapes", backends=backends or None)


def onnx_runtime(model, feeds):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime.InferenceSession(model).run(None, feeds)


LOOP = """(float[N,4] x, int64 n, bool go) => (float[] last, float[] rows, int64[] iterations, float[] all) {
    last, rows, iterations = Loop(n, go, x) <
    body = b (int64 i, bool c, float[9,9] s) => (bool d, t, float[9,9] r, k) {
        d = Identity(c); t = Add(s, x); r = Transpose(t); k = Identity(i) }>
    a = Transpose(x); first = Unsqueeze(a, zero); all = Concat<axis=0>(first, rows) }"""


@pytest.mark.parametrize("backends", [("opencl",), ("cpu",), ("reference",)])
def test_a_loop_stacks_any_number_of_iterations(load, backends):
    network, x = load(parse(LOOP, zero=np.int64([0])), *backends), ramp(3, 4)
    assert [info.shape for info in network.outputs[:3]] == [("N", 4), (None, 4, "N"), (None,)]
    for most, go, iterations in [(2, True, 2), (0, True, 0), (-1, True, 0), (2, False, 0)]:
        results = network.run({"x": x, "n": np.array(most), "go": np.array(go)})
        stack = np.stack([x.T * (iteration + 1) for iteration in range(iterations + 1)])
        expected = [x * (iterations + 1), stack[1:], np.arange(iterations), stack]
        for result, wanted in zip(results.values(), expected, strict=True):
            np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize("opset", [9, 18])
def test_an_empty_loop_has_the_declared_sizes_where_none_can_be_inferred(load, opset):
    text = """(float[N,4] x, int64 n) => (float[] y) {
        last, y = Loop(n, "", x) <body = b (int64 i, bool c, s) => (bool d, t, float[N,2] r) {
            d = Identity(c); t = Neg(s); r = ms.FusedMatMul(x, w) }> }"""
    network = load(parse(text, opset, w=ramp(4, 2)))
    shapes = [network.run({"x": ramp(3, 4), "n": np.array(iterations)})["y"].shape for iterations in (0, 2)]
    assert shapes == [(0, 3, 2), (2, 3, 2)]


@pytest.mark.parametrize(("backend", "axis"), [("opencl", 1), ("cpu", 1), ("cpu", 0), ("reference", 0)])
@pytest.mark.parametrize("size", ["N", "?"])
def test_a_scan_of_no_steps(load, backend, axis, size):
    text = f"""(float[{size}] start, float[T,{size}] x) => (float[] last, float[] sums) {{
        last, sums = Scan<num_scan_inputs=1, scan_output_axes=[{axis}], body=b (s, e) => (t, u) {{
            t = Add(s, e); u = Identity(t) }}>(start, x) }}"""
    network = load(parse(text), backend)
    for x in (ramp(0, 3), ramp(2, 3)):
        last, sums = network.run({"start": ramp(3), "x": x}).values()
        np.testing.assert_array_equal(last, ramp(3) + x.sum(0), strict=True)
        np.testing.assert_array_equal(sums, np.moveaxis(ramp(3) + x.cumsum(0), 0, axis), strict=True)


def loop(result, start, iteration, name):
    """The text of a Loop whose `iteration` makes {name}_next of {name}."""
    ends = f"(int64 {name}_i, bool {name}_c, {name}) => ({name}_d, {name}_next)"
    return (
        f'{result} = Loop(n, "", {start}) <body = b {ends} {{ {name}_d = Identity({name}_c); {iteration} }}>'
    )


GROW = "s_next = Concat<axis=0>(s, s)"


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        (loop("y", "x", "s_next = Neg(s)", "s"), (2, 3)),
        (loop("y", "x", GROW, "s"), (None, 3)),
        (loop("y", "x", "s_next = Transpose(s)", "s"), (None, None)),
        (loop("y", "x", "a = Transpose(s); s_next = MatMul(a, s)", "s"), (None, 3)),
        (loop("y", "x", "s_next = ReduceSum<keepdims=0>(s)", "s"), None),
        (loop("a", "x", GROW, "s") + loop("y", "a", "t_next = Neg(t)", "t"), (None, 3)),
        (loop("y", "x", loop("t_next", "t", GROW, "s"), "t"), (None, 3)),
    ],
)
def test_a_carried_value_has_the_sizes_that_no_turn_changes(nodes, shape):
    graph = read_model(parse(f"(float[2,3] x, int64 n) => (float[] y) {{ {nodes} }}"))
    assert graph.tensors["y"].shape == shape


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("", "s = Squeeze(x, none)"),
        ("", 's = Squeeze(x, "")'),
        ("", "axes = Slice(zero, zero, zero); s = Squeeze(x, axes)"),
        ("", "axes = Shape<end=0>(x); s = Squeeze(x, axes)"),
        ("", "s = Squeeze(same, none)"),
        (", int64[0] axes", "s = Squeeze(x, axes)"),
        (", int64[K] axes", "s = Squeeze(x, axes)"),
    ],
)
def test_squeeze_with_no_axes_removes_every_one(load, backend, inputs, nodes):
    x = ramp(3, 1, 5, 1)
    text = f"(float[3,1,5,1] x{inputs}) => (float[3,5] y) {{ {nodes}; y = Neg(s) }}"
    network = load(parse(text, none=NONE, zero=np.int64([0]), same=x), backend)
    y = network.run({"x": x, **({"axes": NONE} if inputs else {})})["y"]
    np.testing.assert_array_equal(y, -ramp(3, 5), strict=True)
    assert network.outputs[0].shape in [(3, 5), (None, None)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("call", "opset", "shape"),
    [("Squeeze(x)", 11, (2,)), ("Unsqueeze(x)", 11, (1, 2)), ('Resize(x, "", s)', 18, (1, 4))],
)
def test_an_empty_attribute_of_axes(load, backend, call, opset, shape):
    model = onnx_text.parse(f"g (float[1,2] x) => (float[] y) {{ y = {call} }}", opset, s=np.float32([1, 2]))
    model.graph.node[0].attribute.add(name="axes", type="INTS")
    network = load(model.SerializeToString(), backend)
    assert network.run({"x": ramp(1, 2)})["y"].shape == network.outputs[0].shape == shape


@pytest.mark.parametrize("backends", [(), ("reference",)])
def test_a_split_into_ones_may_drop_its_axis(load, backends):
    text = "(float[2,3] x) => (float[] y) { s = SplitToSequence<keepdims=0>(x, one); y = SequenceAt(s, one) }"
    network = load(parse(text, one=np.int64(1)), *backends)
    assert network.outputs[0].shape == (3,)
    assert network.run({"x": ramp(2, 3)})["y"].tolist() == [3, 4, 5]


@pytest.mark.parametrize(
    ("outputs", "values", "shape"),
    [
        ("float[N,7] y", "", ("N", None)),
        ("float[1,7,7] y", "", (None, None, None)),
        ("float y", "", ()),
        ("float[] y", "<float[1,9] a>", (None, 2)),
        ("float[] y", "<float[9] a>", (2,)),
        ("float[] y", "", None),
    ],
)
def test_a_declared_rank_is_shown_and_decides_nothing(load, outputs, values, shape):
    text = f"""(float[N,4] x) => ({outputs}) {values} {{
        a = ms.CDist(x, v); b = MatMul(a, w); y = Mul(b, k) }}"""
    constants = {"v": ramp(4, 4), "w": ramp(4, 2), "k": np.float32([1, 2])}
    network, x = load(parse(text, **constants)), ramp(3, 4)
    assert network.outputs[0].shape == shape
    expected = ((x[:, None] - constants["v"]) ** 2).sum(2) @ constants["w"] * constants["k"]
    np.testing.assert_array_equal(network.run({"x": x})["y"], expected, strict=True)
    with network.bind({"x": x.shape}) as io:
        io.inputs["x"][...] = x
        np.testing.assert_array_equal(io.run()["y"], expected, strict=True)


@pytest.mark.parametrize("branch", ["(k) { k = Constant<value_floats=[1.0, 2.0]>() }", "(x) { }"])
def test_a_branch_may_give_a_constant_or_a_captured_tensor(branch):
    text = f"""(float[2] x, bool c) => (y) {{
        a = If(c) <then_branch = t () => {branch}, else_branch = e () => (b) {{ b = Neg(x) }}>;
        y = Abs(a) }}"""
    assert read_model(parse(text)).tensors["y"] == TensorInfo("y", np.dtype(np.float32), (2,))


def test_a_declared_type_is_passed_on_where_a_rule_gives_none():
    text = "(string[] x) => (y) <int64[9] n> { words, n = StringSplit(x); y = Neg(n) }"
    assert read_model(parse(text, 20)).tensors["y"].dtype == np.int64


def test_an_output_has_the_rank_that_its_branches_declare(load):
    text = """(float[N,4] x, bool c) => (float[] y) { y = If(c) <
        then_branch = t () => (float[1,4] a) { a = ms.FusedMatMul(x, w) },
        else_branch = e () => (float[1,4] b) { b = Neg(x) }> }"""
    assert load(parse(text, w=ramp(4, 4)), "cpu").outputs[0].shape == (None, None)


@pytest.mark.parametrize(
    "call",
    [
        "ms.BiasGelu(x, b)",
        "ms.FusedMatMul(x, w)",
        'ms.FusedGemm<activation="Relu">(x, w, b)',
        "ms.SkipLayerNormalization(x, x, b)",
        "SimplifiedLayerNormalization(x, b)",
        "ms.DynamicQuantizeMatMul(x, u, s)",
        "ms.QuantizeLinear(x, s, z)",
        "ms.DequantizeLinear(u, s, z)",
        "ms.QGemm(u, s, z, u, s, z)",
        'ms.QGemm(u, s, z, u, s, z, "", s, z)',
        "ms.QLinearConcat<axis=0>(s, z, u, s, z, u, s, z)",
        "ms.MatMulInteger16(h, h)",
        "ms.MurmurHash3(x)",
        "ms.MurmurHash3<positive=0>(x)",
        "ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(x)",
        'ai.onnx.ml.Normalizer<norm="L1">(x)',
        "ai.onnx.ml.Imputer<imputed_value_floats=[1.0], replaced_value_float=0.0>(x)",
        "ai.onnx.ml.LinearRegressor<coefficients=[1.0, 2.0, 3.0, 4.0], intercepts=[1.0]>(x)",
    ],
)
def test_a_result_has_the_type_that_onnx_runtime_gives_it(call):
    constants = {"b": ramp(4), "w": ramp(4, 4), "s": np.float32(0.5), "z": np.uint8(1)}
    constants |= {"u": ramp(4, 4).astype(np.uint8), "h": ramp(4, 4).astype(np.int16)}
    model = parse(f"(float[3,4] x) => (y) {{ a = {call}; y = Identity(a) }}", **constants)
    [expected] = onnx_runtime(model, {"x": ramp(3, 4)})
    info = simplify(read_model(model)).tensors["y"]
    assert info.dtype == expected.dtype
    assert info.shape in (None, expected.shape)


@pytest.mark.parametrize("call", ["ms.FusedMatMul({}, w)", 'ai.onnx.ml.Normalizer<norm="L1">({})'])
def test_the_nodes_between_two_that_fall_back_can_stay_on_opencl(in_process, call):
    nodes = f'a = {call.format("x")}; ["product"] h = MatMul(a, w); r = Relu(h); y = {call.format("r")}'
    model, feeds = parse(f"(float[N,4] x) => (float[N,4] y) {{ {nodes} }}", w=ramp(4, 4)), {"x": ramp(3, 4)}
    network = in_process.load_network(model, name="shapes", hints={"product": "opencl"})
    assert {step.backend for step in network.placement if "product" in step.nodes} == {"opencl"}
    np.testing.assert_allclose(network.run(feeds)["y"], onnx_runtime(model, feeds)[0], rtol=1e-5)


@pytest.mark.parametrize("search", ["GreedySearch<", "Sampling<top_p=0.5, "])
def test_a_search_keeps_the_declared_ends_of_its_decoder(load, search):
    """Exporters give the network's input the name that the decoder's must have."""
    text = """(int32[B,S] input_ids, int32[1] length) => (int32[B,L] y) {
        y = SEARCH eos_token_id=4, pad_token_id=4, decoder = step (
            int32[B,S] input_ids, int32[B,S] position_ids, int32[B,T] attention_mask, float[2,B,1,P,5] past_0
        ) => (float[B,S,5] logits, float[2,B,1,T,5] present_0) {
            row = Gather(successors, input_ids); logits = ms.FusedMatMul(row, eye);
            one = Unsqueeze(row, axes); two = Concat<axis=0>(one, one);
            present_0 = Concat<axis=3>(past_0, two) }>(input_ids, length) }"""
    text = text.replace("SEARCH", f"ms.{search}")
    eye = np.eye(5, dtype=np.float32)
    network = load(parse(text, successors=np.roll(eye, 1, 1), eye=eye * 100, axes=np.int64([0, 2])))
    assert network.run({"input_ids": np.int32([[0]]), "length": np.int32([4])})["y"].tolist() == [
        [0, 1, 2, 3]
    ]


def test_a_constant_may_be_repeated_but_not_contradicted():
    def twice(second):
        nodes = f"k = Constant<value_float=2.0>(); k = Constant<value_float={second}>(); y = Mul(x, k)"
        return read_model(parse(f"(float[3] x) => (float[3] y) {{ {nodes} }}"))

    assert twice(2.0).constants["k"] == 2
    with pytest.raises(InvalidModelError, match="'k' is defined twice"):
        twice(3.0)
