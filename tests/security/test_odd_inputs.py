"""Empty tensors and odd bytes get the right answer or an error, never a crash or another request's data."""

from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clinfer
from tests.onnx_text import parse
from tests.runtime.models import shared

ONE = {"one": np.float32(1), "zero": np.uint8(0)}
DEQUANTISED = "c = DequantizeLinear(a, one, zero); d = DequantizeLinear(b, one, zero)"
IMAGES = "g (float[N,1,H,W] x) => (float[N,1,A,B] y) { y = %s }"


def load(client, text, backends, opset=20, **constants):
    model = parse(text, opset, **constants)
    model.opset_import.add(domain="com.microsoft", version=1)
    return client.load_network(model.SerializeToString(), name="odd", backends=backends)


def full(*shape, dtype="float32"):
    return np.full(shape, 7, dtype)


@pytest.mark.parametrize("backend", ["opencl", "cpu", "reference"])
def test_any_byte_but_zero_is_true(each_client, backend):
    text = """g (bool[N] c) => (bool[N] n, float[N] f, bool[N] e) {
        n = Not(c); f = Cast<to=1>(c); e = Equal(c, yes)
    }"""
    network = load(each_client, text, [backend], yes=True)
    results = network.run({"c": np.uint8([255, 0, 2, 1]).view(bool)})
    assert [y.tolist() for y in results.values()] == [[0, 1, 0, 0], [1, 0, 1, 1], [1, 0, 1, 1]]


def test_a_mask_of_large_bytes_selects_no_more_than_there_is(caller):
    network = load(
        caller, "g (float[N] x, bool[N] c) => (float[K] y) { y = Compress<axis=0>(x, c) }", ["cpu"]
    )
    network.run({"x": full(1000), "c": np.ones(1000, bool)})
    y = network.run({"x": np.ones(4, "float32"), "c": np.uint8([255, 255, 255, 235]).view(bool)})["y"]
    assert y.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("dtype", "nodes", "constant"),
    [
        ("int32", "y = MatMulInteger(a, b)", 0),
        ("uint8", "y = QLinearMatMul(a, one, zero, b, one, zero, one, three)", 3),
        (
            "float",
            "c = MatMulInteger(a, b); d = Cast<to=1>(c); t = Mul(s, s); e = Mul(d, t); y = Add(e, bias)",
            7,
        ),
        ("float", f"{DEQUANTISED}; y = MatMul(c, d)", 0),
        ("float", f"{DEQUANTISED}; e = Identity(d); y = Gemm(c, e, bias)", 7),
        ("uint8", f"{DEQUANTISED}; e = MatMul(c, d); y = QuantizeLinear(e, one, three)", 3),
    ],
)
def test_a_product_with_no_depth_is_its_zero_point_or_its_bias(caller, dtype, nodes, constant):
    def run(rows, depth):
        a, b = full(rows, depth, dtype="uint8"), full(depth, 32, dtype="uint8")
        return network.run({"a": a, "b": b, "s": 1})["y"]

    text = f"g (uint8[N,K] a, uint8[K,32] b, float s) => ({dtype}[N,32] y) {{ {nodes} }}"
    network = load(caller, text, ["cpu", "reference"], three=np.uint8(3), bias=full(32), **ONE)
    assert run(32, 1).tolist() == [[49 + constant] * 32] * 32
    assert run(32, 0).tolist() == [[constant] * 32] * 32
    assert run(0, 2).shape == (0, 32)


@pytest.mark.parametrize("backends", [["cpu", "reference"], ["opencl", "cpu", "reference"]])
def test_a_depth_that_the_data_decides_may_be_none(client, backends):
    text = """g (uint8[4,3] a, bool[3] c) => (int32[4,4] y, uint8[4,4] q) {
        b = Compress<axis=1>(a, c); t = Transpose(b); y = MatMulInteger(b, t);
        q = QLinearMatMul(b, one, zero, t, one, zero, one, three)
    }"""
    network = load(client, text, backends, three=np.uint8(3), **ONE)
    for depth in (2, 0, 1):
        results = network.run({"a": full(4, 3, dtype="uint8"), "c": np.arange(3) < depth})
        assert [np.unique(y).tolist() for y in results.values()] == [[49 * depth], [49 * depth + 3]]


def test_a_result_that_no_backend_can_give_is_an_error(caller):
    product = "com.microsoft.MatMulIntegerToFloat(a, b, one, one, zero, zero, bias)"
    text = f"g (uint8[N,K] a, uint8[K,2] b) => (float[N,2] y) {{ y = {product} }}"
    network = load(caller, text, ["cpu", "reference"], bias=full(2), **ONE)
    with pytest.raises(clinfer.UnsupportedError, match="unwritten"):
        network.run({"a": full(1, 0, dtype="uint8"), "b": full(0, 2, dtype="uint8")})
    y = network.run({"a": full(1, 1, dtype="uint8"), "b": full(1, 2, dtype="uint8")})["y"]
    assert y.tolist() == [[56, 56]]


@pytest.mark.parametrize("rows", [1, 16, 5000])
def test_an_unwritten_result_holds_nothing_of_this_request_or_an_earlier_one(caller, rows):
    """No guard watches this product, and `earlier` leaves memory of just the size that it wants."""
    text = """g (uint8[N,K] a, uint8[K,M] b, int32[N,M] c) => (int32 top, int32[N,M] y) {
        earlier = Neg(c); top = ReduceMin<keepdims=0>(earlier); small = Cast<to=2>(top); d = Max(a, small);
        y = MatMulInteger(d, b)
    }"""
    network = load(caller, text, ["cpu"])
    for depth in (1, 0, 1, 0, 0):
        a, b = full(rows, depth, dtype="uint8"), full(depth, 8, dtype="uint8")
        y = network.run({"a": a, "b": b, "c": -full(rows, 8, dtype="int32")})["y"]
        assert_array_equal(y, np.full((rows, 8), 49 * depth))


@pytest.mark.parametrize(
    ("opset", "options", "lengths", "steps", "none"),
    [
        (8, "", ",", (1, 3, 0), (1, 0, 3)),
        (20, "", "", (3, 1, 0), (0, 1, 3)),
        (20, ", scan_input_axes=[-1]", "", (0, 1, 3), (3, 1, 0)),
    ],
)
def test_a_scan_may_have_empty_slices_or_no_step(caller, opset, options, lengths, steps, none):
    text = f"""g (float[N,2] start, float[A,B,C] x) => (float[N,2] y) {{
        y = Scan<num_scan_inputs=1{options}, body=b (s, e) => (t) {{ t = Add(s, s) }}>({lengths} start, x)
    }}"""
    network = load(caller, text, ["cpu"], opset)
    assert network.run({"start": full(1, 2), "x": full(*steps)})["y"].tolist() == [[56, 56]]
    with pytest.raises(clinfer.UnsupportedError, match="unwritten") if opset == 8 else nullcontext():
        assert network.run({"start": full(1, 2), "x": full(*none)})["y"].tolist() == [[7, 7]]


def test_a_scan_stacks_empty_slices_along_the_first_axis_only(caller):
    text = """g (float[T,N] x, float[T,M] w) => (float[T,N] y, float[M,T] z) {
        y, z = Scan<
            num_scan_inputs=2, scan_output_axes=[0, 1], body=b (p, q) => (r, s) { r = Neg(p); s = Neg(q) }
        >(x, w)
    }"""
    network = load(caller, text, ["cpu"])
    with pytest.raises(clinfer.Error, match="Scan"):
        network.run({"x": full(2, 1), "w": full(2, 0)})
    results = network.run({"x": full(2, 0), "w": full(2, 1)})
    assert [y.tolist() for y in results.values()] == [[[], []], [[-7, -7]]]


@pytest.mark.parametrize("join", ["Concat<axis=0>(part, b)", "ConcatFromSequence<axis=0>(both)"])
def test_an_empty_part_must_match_the_others_also_if_it_is_made_inside(caller, join):
    text = f"""g (float[N,M] a, float[K,L] b, int64[1] end) => (float[A] y) {{
        part = Slice(a, start, end, axis); both = SequenceConstruct(part, b); joined = {join};
        negative = Neg(joined); y = Reshape(negative, flat)
    }}"""
    network = load(caller, text, ["cpu"], start=[0], axis=[1], flat=[-1])
    assert network.run({"a": full(0, 8), "b": full(2, 8), "end": [8]})["y"].tolist() == [-7] * 16
    assert network.run({"a": full(32, 8), "b": full(2, 8), "end": [8]})["y"].tolist() == [-7] * 272
    y = shared(caller, np.zeros(272, "float32"))
    with pytest.raises(clinfer.InvalidArgumentError, match="empty part whose other sizes differ"):
        network.run({"a": full(32, 8) * 0, "b": full(2, 8) * 0, "end": [0]}, {"y": y})
    assert not y.array.any()


@pytest.mark.parametrize("backend", ["opencl", "cpu"])
def test_an_empty_result_cannot_be_of_any_width(client, backend):
    with pytest.raises(clinfer.ResourceExhaustedError, match="elements in a tensor"):
        load(
            client,
            "g (float[0,N] x) => (float[A,B] y) { y = Pad(x, pads) }",
            [backend],
            pads=[0, 0, 0, 2**62],
        )


def test_a_concatenation_along_no_axis_is_an_ordinary_error(client):
    with pytest.raises(clinfer.UnsupportedError, match="axis"):
        load(client, "g (float[2,2] a) => (float[A,B] y) { y = Concat<axis=5>(a, a) }", ["cpu"])


@pytest.mark.parametrize("opset", [4, 6])
def test_the_checks_suit_old_opsets(client, opset):
    network = load(client, "g (float[N,M] a) => (float[A,B] y) { y = Concat<axis=0>(a, a) }", ["cpu"], opset)
    assert network.run({"a": full(1, 2)})["y"].tolist() == [[7, 7]] * 2


def test_what_is_empty_only_in_the_warm_up_stays_on_its_backend(client):
    text = """g (float[T] x) => (float[K,1,1,1] y) {
        large = Greater(x, one); kept = Compress(x, large); steps = Reshape(kept, shape);
        y = LSTM<hidden_size=1, clip=0.5>(steps, w, w)
    }"""
    network = load(client, text, ["cpu", "reference"], one=ONE["one"], shape=[-1, 1, 1], w=full(1, 4, 1))
    gate = 1 / (1 + np.exp(-0.5))
    assert network.run({"x": [2, 0]})["y"].item() == pytest.approx(gate * np.tanh(gate * np.tanh(0.5)), 1e-4)
    with pytest.raises(clinfer.UnsupportedError, match="ignores LSTM's clip"):
        load(client, text, ["reference"], one=ONE["one"], shape=[-1, 1, 1], w=full(1, 4, 1))


@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize("empty", [(0, 2, 1), (2, 0, 1)])
def test_an_empty_sequence_or_batch_gives_an_empty_result(caller, op, gates, empty):
    text = f"g (float[T,N,1] x) => (float[T,1,N,1] y) {{ y = {op}<hidden_size=1>(x, w, w) }}"
    network = load(caller, text, ["cpu", "reference"], w=full(1, gates, 1))
    before = network.run({"x": full(2, 2, 1)})["y"]
    assert network.run({"x": full(*empty)})["y"].shape == (empty[0], 1, empty[1], 1)
    assert_array_equal(network.run({"x": full(2, 2, 1)})["y"], before)


@pytest.mark.parametrize(
    ("node", "expected"),
    [("ConvTranspose(x, w, s)", full(1, 1, 2, 6)), ("InstanceNormalization(x, s, s)", full(1, 1, 0, 4))],
)
def test_a_batch_or_an_image_may_be_empty(caller, node, expected):
    network = load(caller, IMAGES % node, ["cpu", "reference"], w=full(1, 1, 3, 3), s=full(1))
    assert network.run({"x": full(0, 1, 4, 4)})["y"].size == 0
    assert_array_equal(network.run({"x": full(1, 1, 0, 4)})["y"], expected, strict=True)


@pytest.mark.parametrize(
    "node", ["Gather(x, i)", "GatherElements(x, i)", "GatherND(x, t)", "ScatterElements(x, i, u)"]
)
def test_no_index_is_in_the_range_of_an_empty_tensor(client, node):
    others = "u = Cast<to=1>(i); t = Unsqueeze(i, last)"
    text = f"g (float[N] x, int64[K] i) => (float[M] y) {{ {others}; y = {node} }}"
    network = load(client, text, ["opencl"], last=[1])
    with pytest.raises(clinfer.InvalidArgumentError, match="out of range"):
        network.run({"x": full(0), "i": [5, -9]})
    assert network.run({"x": full(0), "i": np.int64([])})["y"].shape == (0,)


def test_empty_weights_leave_no_result_unwritten(client):
    graph = clinfer.Graph()
    graph.output(
        "y", graph.op("MatMulInteger", graph.input("x", ("rows", 0), "uint8"), np.zeros((0, 64), "uint8"))
    )
    network = client.load_network(graph, name="empty-weights", backends=["cpu"])
    assert network.run({"x": np.zeros((8, 0), "uint8")})["y"].tolist() == [[0] * 64] * 8
