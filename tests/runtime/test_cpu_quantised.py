"""Products of uint8 and int8 on `cpu`, which saturate 16 bits in x86's instructions before VNNI."""

import numpy as np
import pytest

from tests.onnx_text import parse
from tests.passes.fused_models import fused_model

DEPTH = 2048
"""The weights are large enough to be passed apart from the model."""
PRODUCTS = {
    "integer": "s# = MatMulInteger(x#, W); y# = Cast<to=1>(s#)",
    "scaled": "s# = MatMulInteger(x#, W, u, z); f# = Cast<to=1>(s#); y# = Mul(f#, one)",
    "qlinear": "s# = QLinearMatMul(x#, one, u, W, one, z, step, u); y# = DequantizeLinear(s#, step, u)",
    "qdq": "a# = DequantizeLinear(x#, one, u); b# = DequantizeLinear(W, one, z); f# = MatMul(a#, b#);"
    "s# = QuantizeLinear(f#, step, u); y# = DequantizeLinear(s#, step, u)",
}


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("weights", ["constant", "given"])
@pytest.mark.parametrize("form", PRODUCTS)
def test_the_largest_codes_give_exact_sums_in_two_readers(in_process, form, weights, opset):
    x, w = np.full((4, DEPTH), 255, np.uint8), np.full((DEPTH, 16), 127, np.int8)
    nodes = ";".join(PRODUCTS[form].replace("#", digit).replace("W", weights) for digit in "12")
    inputs = f"uint8[4, {DEPTH}] x1, uint8[4, {DEPTH}] x2, int8[{DEPTH}, 16] given"
    scalars = {"u": np.uint8(0), "z": np.int8(0), "one": np.float32(1), "step": np.float32(127 * DEPTH)}
    text = f"g ({inputs}) => (float[4, 16] y1, float[4, 16] y2) {{ {nodes} }}"
    model = parse(text, opset, constant=w, **scalars).SerializeToString()
    results = in_process.load_network(model, backends=["cpu"]).run({"x1": x, "x2": x, "given": w})
    np.testing.assert_array_equal(list(results.values()), np.full((2, 4, 16), 255 * 127 * DEPTH))


def test_the_largest_codes_give_exact_gates_in_an_lstm(in_process):
    depth, gate = 64, 0.5
    x = np.ones((1, 1, depth), np.float32)
    constants = {
        "w": np.full((1, depth, 4), 127, np.int8),
        "r": np.zeros((1, 1, 4), np.int8),
        "s": np.full(1, gate / (127 * depth), np.float32),
        "z": np.zeros(1, np.int8),
    }
    body = 'y = ms.DynamicQuantizeLSTM<hidden_size=1>(x, w, r, "", "", "", "", "", s, z, s, z)'
    model = fused_model(body, {"x": x}, "float y", 17, **constants)
    opened = 1 / (1 + np.exp(-gate))
    result = in_process.load_network(model, backends=["cpu"]).run({"x": x})["y"]
    np.testing.assert_allclose(result, opened * np.tanh(opened * np.tanh(gate)), rtol=1e-4)
