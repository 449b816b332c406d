"""float16 and bfloat16 weights take two bytes on the device, and models may compute in bfloat16."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from onnx import TensorProto

from tests.opencl.block_models import BFLOAT16, BlockModel
from tests.opencl.harness import assert_close, prepare, reference, run


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_weights_under_a_cast_stay_narrow(backend, dtype):
    model = BlockModel()
    table, weights = (
        model.node("Cast", model.scales(64, 96, dtype=dtype), to=TensorProto.FLOAT) for _ in "ab"
    )
    x = model.node("Gather", table, model.input("rows", dtype=np.int64, values=(0, 64)))
    model.output("MatMul", x, model.node("Transpose", weights))
    feeds = model.feeds(7)
    with prepare(backend, model.to_onnx()) as executable:
        assert_close(run(executable, feeds), reference(model.to_onnx())(feeds), 1e-5)
        assert executable.describe(list(feeds.values())).weight_bytes == 2 * 64 * 96 * 2


def test_a_model_that_computes_in_bfloat16(backend):
    model = BlockModel()
    weights, bias = model.scales(64, 32, dtype=BFLOAT16), model.scales(32, dtype=BFLOAT16)
    x = model.input("rows", 64, dtype=BFLOAT16)
    y = model.output("Softmax", model.node("Add", model.node("MatMul", x, weights), bias))
    codes, scales = model.bytes(8, 2, 16), model.scales(8, 2, dtype=BFLOAT16)
    z = model.output("MatMulNBits", x, codes, scales, K=64, N=8, block_size=32, domain="com.microsoft")
    feeds = model.feeds(5)
    with prepare(backend, model.to_onnx()) as executable:
        found = run(executable, feeds)
    wide = feeds[x].astype(np.float64)
    powers = np.exp(wide @ weights.astype(np.float64) + bias.astype(np.float64))
    steps = np.stack([codes & 15, codes >> 4], -1).reshape(8, 2, 32) - 8.0
    products = wide @ (steps * scales.astype(np.float64)[..., None]).reshape(8, 64).T
    for name, expected in {y: powers / powers.sum(-1, keepdims=True), z: products}.items():
        assert found[name].dtype == BFLOAT16
        np.testing.assert_allclose(found[name].astype(np.float64), expected, rtol=2**-8, atol=1e-6)


def test_a_cast_to_bfloat16_rounds_to_even(backend):
    model = BlockModel()
    narrow = model.output("Cast", x := model.input(20), to=TensorProto.BFLOAT16)
    wide = model.output("Cast", narrow, to=TensorProto.FLOAT)
    ties = st.integers(0, 2**16 - 1).map(lambda high: high << 16 | 0x8000)

    with prepare(backend, model.to_onnx()) as executable:

        @given(arrays(np.uint32, 20, elements=ties | st.integers(0, 2**32 - 1)))
        def check(bits):
            found = run(executable, {x: bits.view(np.float32)})
            with np.errstate(invalid="ignore"):
                expected = bits.view(np.float32).astype(BFLOAT16).astype(np.float32)
            np.testing.assert_array_equal(found[narrow].astype(np.float32), expected)
            np.testing.assert_array_equal(found[wide], expected)

        check()
