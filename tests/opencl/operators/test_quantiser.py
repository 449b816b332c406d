"""A small classifier, in each form that ONNX Runtime's quantiser gives it."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from tests.opencl.operators.bundle import onnx_runtime


class Samples(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def classifier(model):
    graph, image = model.graph, model.input((2, 3, 12, 12))
    stem = graph.op("LeakyRelu", graph.conv(image, model.weights(8, 3, 3, 3), model.weights(8), padding=1))
    gate = graph.op(
        "Sigmoid", graph.conv(stem, model.weights(8, 1, 3, 3), model.weights(8), padding=1, groups=8)
    )
    joined = graph.op("Concat", stem * gate + stem, gate, axis=1)
    features = graph.op("Flatten", graph.op("GlobalAveragePool", graph.pool(joined, "average", 2)))
    model.add("Softmax", model.add("Gemm", features, model.weights(5, 16), model.weights(5), transB=1))
    return graph.to_onnx()


@pytest.mark.parametrize("form", list(quantization.QuantFormat), ids=str)
def test_static_quantisation(bundle, opencl, tmp_path, form):
    model, path = bundle(17), tmp_path / "quantised.onnx"
    (original := tmp_path / "original.onnx").write_bytes(classifier(model))
    feeds = model.feeds()
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        original,
        path,
        Samples([feeds]),
        form,
        per_channel=True,
        reduce_range=True,  # or ONNX Runtime's sums saturate, on x86 without VNNI
        activation_type=unsigned,
        weight_type=unsigned,
    )
    ops = {node.op_type for node in onnx.load(path).graph.node}
    assert form == quantization.QuantFormat.QDQ or {"QLinearAdd", "QLinearConcat", "QGemm"} <= ops
    results = opencl.load_network(path).run(feeds).values()
    for actual, expected in zip(results, onnx_runtime(path.read_bytes(), feeds), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2 * max(np.ptp(expected), 1) / 255)
