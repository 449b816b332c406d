"""Empty tensors and odd bytes get the right answer or an error, never a crash or another request's data."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clinfer
from tests.onnx_text import parse
from tests.runtime.models import shared

ONE = {"one": np.float32(1), "zero": np.uint8(0)}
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
    ("dtype", "nodes"),
    [
        ("int32", "y = MatMulInteger(a, b)"),
        ("uint8", "y = QLinearMatMul(a, one, zero, b, one, zero, one, zero)"),
        ("float", "y = com.microsoft.MatMulIntegerToFloat(a, b, one, one)"),
        ("float", "c = DequantizeLinear(a, one, zero); d = DequantizeLinear(b, one, zero); y = MatMul(c, d)"),
        (
            "float",
            "c = DequantizeLinear(a, one); d = DequantizeLinear(b, one); e = Identity(d); y = Gemm(c, e)",
        ),
    ],
)
def test_a_product_may_have_no_rows_but_needs_a_depth(caller, dtype, nodes):
    def run(rows, depth):
        return network.run({"a": full(rows, depth, dtype="uint8"), "b": full(depth, 32, dtype="uint8")})["y"]

    text = f"g (uint8[N,K] a, uint8[K,M] b) => ({dtype}[N,M] y) {{ {nodes} }}"
    network = load(caller, text, ["cpu"], **ONE)
    assert run(32, 1).tolist() == [[49] * 32] * 32
    with pytest.raises(clinfer.InvalidArgumentError, match="unwritten"):
        run(32, 0)
    assert run(0, 2).shape == (0, 32)


@pytest.mark.parametrize(
    ("opset", "options", "lengths", "steps", "none"),
    [
        (8, "", ",", (1, 3, 0), (1, 0, 3)),
        (8, "", ",", (1, 3, 1), (0, 3, 1)),
        (20, "", "", (3, 1, 0), (0, 1, 3)),
        (20, ", scan_input_axes=[-1]", "", (0, 1, 3), (3, 1, 0)),
    ],
)
def test_a_scan_may_have_empty_slices_but_needs_a_step(caller, opset, options, lengths, steps, none):
    text = f"""g (float[N,2] start, float[A,B,C] x) => (float[N,2] y) {{
        y = Scan<num_scan_inputs=1{options}, body=b (s, e) => (t) {{ t = Add(s, s) }}>({lengths} start, x)
    }}"""
    network = load(caller, text, ["cpu"], opset)
    assert network.run({"start": full(1, 2), "x": full(*steps)})["y"].tolist() == [[56, 56]]
    with pytest.raises(clinfer.InvalidArgumentError, match="cannot take an empty tensor"):
        network.run({"start": full(none[0] if opset == 8 else 1, 2), "x": full(*none)})


def test_a_scan_stacks_empty_slices_along_the_first_axis_only(caller):
    text = """g (float[T,N] x, float[T,M] w) => (float[T,N] y, float[M,T] z) {
        y, z = Scan<
            num_scan_inputs=2, scan_output_axes=[0, 1], body=b (p, q) => (r, s) { r = Neg(p); s = Neg(q) }
        >(x, w)
    }"""
    network = load(caller, text, ["cpu"])
    results = network.run({"x": full(2, 0), "w": full(2, 1)})
    assert [y.tolist() for y in results.values()] == [[[], []], [[-7, -7]]]
    with pytest.raises(clinfer.InvalidArgumentError, match="cannot take an empty tensor"):
        network.run({"x": full(2, 1), "w": full(2, 0)})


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
    with pytest.raises(clinfer.InvalidArgumentError, match="unwritten"):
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
def test_an_empty_sequence_or_batch_cannot_end_the_server(caller, op, gates, empty):
    text = f"g (float[T,N,1] x) => (float[T,1,N,1] y) {{ y = {op}<hidden_size=1>(x, w, w) }}"
    network = load(caller, text, ["cpu"], w=full(1, gates, 1))
    before = network.run({"x": full(2, 2, 1)})["y"]
    with pytest.raises(clinfer.InvalidArgumentError, match=rf"\({op}\) cannot take an empty tensor"):
        network.run({"x": full(*empty)})
    assert_array_equal(network.run({"x": full(2, 2, 1)})["y"], before)


@pytest.mark.parametrize("node", ["ConvTranspose(x, w)", "InstanceNormalization(x, s, s)"])
def test_a_batch_may_be_empty_but_not_an_image(caller, node):
    network = load(caller, IMAGES % node, ["cpu"], w=full(1, 1, 3, 3), s=full(1))
    assert network.run({"x": full(0, 1, 4, 4)})["y"].size == 0
    with pytest.raises(clinfer.InvalidArgumentError, match="cannot take an empty tensor"):
        network.run({"x": full(1, 1, 0, 4)})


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
    with pytest.raises(clinfer.InvalidArgumentError, match="unwritten"):
        network.run({"x": np.zeros((8, 0), "uint8")})
