"""Where ONNX's NumPy evaluator is corrected for the `reference` backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.onnx_text import parse


def run(runtime, text, inputs, backend="reference", opset=20, **constants):
    model = parse(text, opset, **constants).SerializeToString()
    return runtime.load_network(model, name="corrected", backends=[backend]).run(inputs)["y"]


@pytest.mark.parametrize(("opset", "mode"), [(16, "bicubic"), (20, "cubic"), (20, "linear"), (22, "nearest")])
@pytest.mark.parametrize("padding", ["border", "reflection", "zeros"])
@pytest.mark.parametrize("corners", [0, 1])
def test_grid_samples_beyond_the_edge_are_those_of_onnx_runtime(in_process, opset, mode, padding, corners):
    text = f"""g (float[1,1,3,4] x, float[1,5,6,2] grid) => (float[1,1,5,6] y) {{
        y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(x, grid)
    }}"""
    random = np.random.default_rng(0)
    inputs = {"x": random.random((1, 1, 3, 4), "float32"), "grid": random.normal(0, 2, (1, 5, 6, 2))}
    inputs["grid"] = inputs["grid"].astype("float32")
    assert_allclose(*(run(in_process, text, inputs, each, opset) for each in ("reference", "cpu")), atol=1e-5)


@pytest.mark.parametrize("outputs", [1, 2, 3])
def test_each_group_of_a_transposed_convolution_has_its_own_weights_and_bias(in_process, outputs):
    text = "g (float[2,4,3] x) => (float[2,C,L] y) { y = ConvTranspose<group=2, strides=[2]>(x, w, b) }"
    random = np.random.default_rng(0)
    x, w, b = (random.random(shape, "float32") for shape in ((2, 4, 3), (4, outputs, 3), 2 * outputs))
    assert_allclose(*(run(in_process, text, {"x": x}, each, w=w, b=b) for each in ("reference", "cpu")), 1e-5)


@pytest.mark.parametrize(
    ("start", "end", "step", "expected"),
    [(-9, -9, -1, [1]), (9, -9, -2, [3, 1]), (-9, 2, 1, [1, 2]), (-9, 0, -1, []), (1, 2**63 - 1, 1, [2, 3])],
)
def test_a_slice_clamps_its_start(in_process, start, end, step, expected):
    text = "g (float[3] x) => (float[N] y) { y = Slice(x, start, end, , step) }"
    assert run(in_process, text, {"x": [1, 2, 3]}, start=[start], end=[end], step=[step]).tolist() == expected


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = ReduceSum(x, first)", 5000),
        ("y = ReduceL1(x, first)", 5000),
        ("c = CumSum(x, zero); y = ReduceMax(c, first)", 5000),
        ("c = Mul(x, large); y = ReduceMean(c, first)", 300),
        ("c = Mul(x, large); y = ReduceL2(c, first)", 300 * 5000**0.5),
        ('y = Einsum<equation="ij,ij->j">(x, x)', 5000),
    ],
)
def test_float16_is_summed_in_float32(in_process, nodes, expected):
    text = f"g (float16[5000,2] x) => (float16[] y) {{ {nodes} }}"
    y = run(in_process, text, {"x": np.ones((5000, 2), "float16")}, first=[0], zero=0, large=np.float16(300))
    assert y.dtype == np.float16
    assert y.ravel().tolist() == [np.float16(expected)] * 2
