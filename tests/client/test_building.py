"""What `clinfer.Graph` does by itself agrees with the onnx package."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import clinfer
from clinfer.building import draft, messages
from tools import write_onnx_spec


def test_the_table_of_operators_is_fresh():
    assert write_onnx_spec.PATH.read_text() == write_onnx_spec.text(), "python -m tools.write_onnx_spec"


@pytest.mark.parametrize("name", [name for _, name, _ in write_onnx_spec.element_types()])
def test_onnx_reads_a_constant_of_every_type(name):
    numbers = np.random.default_rng(0).integers(-2, 3, (5, 3)).T
    value = numbers.astype(str).astype(object) if name == "object" else numbers.astype(name)
    read = numpy_helper.to_array(
        onnx.TensorProto.FromString(messages.to_tensor("c", value).SerializeToString())
    )
    assert (read.dtype, str(read.tolist())) == (value.dtype, str(value.tolist()))


def layers():
    graph = clinfer.Graph()
    x = graph.input("x", (1, 4, 6, 6), "float16")
    quantised = graph.op("QuantizeLinear", x, np.float16(0.5))
    results = [
        graph.pool(graph.conv(graph.relu(x) * 2, np.ones((2, 4, 3, 3)), [1, 2], padding=1), "max", 2),
        graph.op("Where", graph.op("Less", x, 0), x, 1),
        graph.op("LeakyRelu", graph.op("Cast", x, to=np.float64), alpha=1),
        graph.op("DequantizeLinear", quantised, np.float16(0.5)),
        graph.op("ConstantOfShape", graph.op("Shape", x)),
        graph.op("ConstantOfShape", [2], value=np.int8([1])),
        graph.op("Concat", x, x, x, axis=0),
        *graph.multi_op("TopK", x, [2], outputs=2),
        *graph.multi_op("Split", x, axis=1, num_outputs=2, outputs=2),
        quantised,
    ]
    model = onnx.load_from_string(graph.to_onnx({f"y{i}": each for i, each in enumerate(results)}))
    return [each.dtype for each in results], list(model.graph.node), list(model.graph.initializer)


def test_a_graph_is_the_same_without_onnx(monkeypatch):
    checked = layers()
    monkeypatch.setattr(draft, "find_spec", lambda _: None)
    assert layers() == checked
