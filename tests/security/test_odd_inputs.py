"""Empty tensors and odd bytes get the right answer or an error, never a crash or another request's data."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clinfer
from tests.onnx_text import parse

ONE = {"one": np.float32(1), "zero": np.uint8(0)}
BYTES = "g (uint8[N,K] a, uint8[K,M] b) => (%s[N,M] y) { y = %s }"
IMAGES = "g (float[N,1,H,W] x) => (float[N,1,A,B] y) { y = %s }"


def load(client, text, backends, opset=20, **constants):
    return client.load_network(
        parse(text, opset, **constants).SerializeToString(), name="odd", backends=backends
    )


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
    "text",
    [
        BYTES % ("int32", "MatMulInteger(a, b)"),
        BYTES % ("uint8", "QLinearMatMul(a,one,zero,b,one,zero,one,zero)"),
    ],
)
def test_a_product_of_no_depth_is_zero(caller, text):
    def run(depth):
        return network.run({"a": full(32, depth, dtype="uint8"), "b": full(depth, 32, dtype="uint8")})["y"]

    network = load(caller, text, ["cpu", "reference"], **ONE)
    assert [np.unique(run(depth)).tolist() for depth in (1, 0, 2)] == [[49], [0], [98]]
    network = load(caller, text, ["cpu"], **ONE)
    with pytest.raises(clinfer.UnsupportedError, match="cannot take an empty tensor"):
        run(0)


def test_an_empty_part_must_match_the_others_also_if_it_is_made_inside(caller):
    text = """g (float[N,M] a, float[K,L] b, int64[1] end) => (float[A,B] y) {
        part = Slice(a, start, end, axis); y = Concat<axis=0>(part, b)
    }"""
    network = load(caller, text, ["cpu"], start=[0], axis=[1])
    assert network.run({"a": full(8, 4), "b": full(2, 4), "end": [4]})["y"].shape == (10, 4)
    assert network.run({"a": full(0, 4), "b": full(2, 4), "end": [4]})["y"].shape == (2, 4)
    with pytest.raises(clinfer.InvalidArgumentError, match=r"\(Concat\) cannot join an empty tensor"):
        network.run({"a": full(8, 4), "b": full(2, 4), "end": [0]})


@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize("empty", [(0, 2, 1), (2, 0, 1)])
def test_an_empty_sequence_or_batch_cannot_end_the_server(caller, op, gates, empty):
    text = f"g (float[T,N,1] x) => (float[T,1,N,1] y) {{ y = {op}<hidden_size=1>(x, w, w) }}"
    network = load(caller, text, ["cpu"], w=full(1, gates, 1))
    before = network.run({"x": full(2, 2, 1)})["y"]
    with pytest.raises(clinfer.UnsupportedError, match=f"{op} cannot take an empty tensor"):
        network.run({"x": full(*empty)})
    assert_array_equal(network.run({"x": full(2, 2, 1)})["y"], before)


@pytest.mark.parametrize("node", ["ConvTranspose(x, w)", "InstanceNormalization(x, s, s)"])
def test_a_batch_may_be_empty_but_not_an_image(caller, node):
    network = load(caller, IMAGES % node, ["cpu"], w=full(1, 1, 3, 3), s=full(1))
    assert network.run({"x": full(0, 1, 4, 4)})["y"].size == 0
    with pytest.raises(clinfer.UnsupportedError, match="cannot take an empty tensor"):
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
