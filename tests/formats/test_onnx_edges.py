"""Corners that ONNX leaves open, in which every backend gives what ONNX Runtime does."""

import numpy as np
import pytest

from clinfer_server import Runtime
from tests import onnx_text

X = np.arange(8, dtype="float32").reshape(2, 4)
BACKENDS = ["opencl", "cpu", "reference"]


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as runtime:
        yield runtime


def run(runtime, backend, nodes, opset, integers):
    """The nodes read `x`, and the integers as the input `fed` or the constant `fixed`."""
    text = f"g (float[N, 4] x, int64[K] fed) => (float[] y) {{ {nodes} }}"
    model = onnx_text.parse(text, opset, fixed=np.int64(integers)).SerializeToString()
    network = runtime.load_network(model, name="edge", backends=[backend])
    return network.run({"x": X, "fed": np.int64(integers)})["y"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("nodes", "opset", "integers", "expected"),
    [
        ("a, y = Split<axis = 1>(x, fixed)", 13, [], X[:, 2:]),
        ("a, y = Split<axis = 1>(x, fixed)", 18, [], X[:, 2:]),
        ("a, y = Split<axis = 1, split = [1, 3]>(x)", 11, [], X[:, 1:]),
        ("y, i = TopK(x, fed)", 18, [0], X[:, :0]),
        ("y, i = TopK<k = 1>(x)", 9, [], X[:, 3:]),
        ("y = ReduceSum<keepdims = 0>(x, fed)", 18, [1, -1], X.sum(1)),
        ("y = ReduceMax<axes = [1, 1], keepdims = 0>(x)", 13, [], X.max(1)),
    ],
)
def test_empty_and_repeated_operands(runtime, backend, nodes, opset, integers, expected):
    np.testing.assert_array_equal(run(runtime, backend, nodes, opset, integers), expected, strict=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_sizes_that_are_empty_at_run_time_split_evenly(runtime, backend):
    np.testing.assert_array_equal(run(runtime, backend, "a, y = Split<axis = 1>(x, fed)", 18, []), X[:, 2:])


@pytest.mark.parametrize("backends", [[], ["cpu"], ["reference"]])
@pytest.mark.parametrize(
    ("outside", "inside"),
    [
        ("", "s = Reshape(x, flat)"),
        ("", "s = Concat<axis = 0>(x, x)"),
        ("", "s = Tile(x, twice)"),
        ("", "s = Slice(x, one, far)"),
        ("", "s = Reshape(x, fed)"),
        ("", "n = Shape<end = 1>(x) to = Mul(n, twice) s = ConstantOfShape(to)"),
        ("n = Shape<end = 1>(x) to = Mul(n, twice)", "s = ConstantOfShape(to)"),
        ("f = Reshape(x, flat)", "s = Tile(f, far)"),
    ],
)
def test_a_loop_of_zero_iterations_keeps_computed_sizes(runtime, backends, outside, inside):
    text = f"""g (float[N, 4] x, int64[2] fed, int64 count) => (float[] y) {{ {outside}
        y = Loop(count, "") <body = b (int64 i, bool c) => (bool d, float[] s) {{ d = Identity(c) {inside} }}>
    }}"""
    model = onnx_text.parse(text, flat=[-1], twice=[2, 2], one=[1], far=[99]).SerializeToString()
    network = runtime.load_network(model, name="edge", backends=backends)
    for rows, fed in ((3, [-1, 2]), (5, [-1, 2]), (5, [2, -1])):
        inputs = {"x": np.ones((rows, 4), "float32"), "fed": np.int64(fed)}
        none, some = (network.run({**inputs, "count": np.array(count)})["y"] for count in (0, 2))
        assert none.shape == (0, *some.shape[1:])
