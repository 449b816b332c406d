"""How the lab tells a wrong answer from rounding."""

from contextlib import closing

import numpy as np
import pytest

import clinfer
from clinfer.descriptions import NetworkOptions
from clinfer_server.runtime import Engine, Settings
from tests.opencl.harness import noise
from tools.lab.answers import Comparison


def layers(is_quantised):
    graph = clinfer.Graph(opset=21)
    x = graph.input("x", (64, 64))
    for seed in range(3):
        x, weights = graph.op("Tanh", x), noise(64, 64, seed=seed) / 8
        if is_quantised:
            codes, scale, zero = graph.multi_op("DynamicQuantizeLinear", x, outputs=3)
            # ONNX Runtime saturates larger products on some processors.
            sums = graph.op("MatMulInteger", codes, (weights * 100).clip(-63, 63).astype(np.int8), zero)
            x = graph.op("Cast", sums, to=1) * scale * np.full(64, 0.01, np.float32)
        else:
            x = x @ weights
    graph.output("y", x)
    return graph.to_onnx()


@pytest.mark.parametrize(("is_quantised", "precision"), [(True, "fp32"), (False, "fp16")])
def test_rounding_passes_a_limit_of_under_one_percent(portable, is_quantised, precision):
    with closing(Engine(Settings(backends=["cpu"]))) as engine:
        reference, model = (
            engine.validated_on(portable, "m", layers(is_quantised), options)
            for options in (
                NetworkOptions(backends=["cpu"]),
                NetworkOptions(backends=["opencl"], precision=precision),
            )
        )
        comparison = Comparison(reference, {"x": noise(64, 64)})
        limit = comparison.limit(precision)
        assert comparison.error(model)[0] < limit < 0.01
