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


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_sizes_that_are_empty_at_run_time_split_evenly(runtime, backend):
    np.testing.assert_array_equal(run(runtime, backend, "a, y = Split<axis = 1>(x, fed)", 18, []), X[:, 2:])
