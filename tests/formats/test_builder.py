"""clinfer.Graph, checked by running what it builds in ONNX's reference evaluator."""

import subprocess
import sys

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from clinfer.errors import InvalidModelError
from clinfer.graph import Graph
from clinfer_server.formats import read_model
from clinfer_server.graph.onnx_proto import to_model
from clinfer_server.passes import simplify

IMAGE = np.float32([1, 5, 2, 3, 8, 7, 3, 6, 3, 3, 9, 1]).reshape(1, 3, 4, 1)
FILTER = np.float32([4, 5, 6, 0, 0, 0, 3, 2, 1]).reshape(1, 3, 3, 1)
CONVOLVED = [23, 41, 33, 21, 44, 65, 76, 52, 82, 85, 79, 42]


def loaded(graph):
    return simplify(read_model(graph.to_onnx()), keep=graph.hints)


def run(graph, **inputs):
    return ReferenceEvaluator(to_model(loaded(graph))).run(None, inputs)


@pytest.mark.parametrize("padding", [1, (1, 1), (1, 1, 1, 1), "same"])
def test_nhwc_convolution(padding):
    graph = Graph()
    y = graph.conv(graph.input("x", IMAGE.shape), FILTER, padding=padding, layout="NHWC")
    graph.output("y", y)
    assert y.shape == (1, 3, 4, 1)
    assert run(graph, x=IMAGE)[0].ravel().tolist() == CONVOLVED


def test_weights_given_at_run_time():
    graph = Graph()
    x, w = graph.input("x", IMAGE.shape), graph.input("w", FILTER.shape)
    graph.output("y", graph.conv(x, w, [100], padding=1, layout="NHWC"))
    assert (run(graph, x=IMAGE, w=FILTER)[0].ravel() - 100).tolist() == CONVOLVED


def test_arithmetic_pooling_and_dense():
    graph = Graph()
    x = graph.input("x", ("batch", 1, 3, 4))
    pooled = graph.pool(1 - x * 2, "max", (3, 2))
    y = graph.dense(graph.reshape(pooled, (0, 2)), [[1, 0], [1, -1]], [0.5, 0])
    graph.output("y", np.float32([1, 2]) * graph.relu(y))
    assert y.shape == ("batch", 2)
    assert run(graph, x=-IMAGE.reshape(1, 1, 3, 4))[0].tolist() == [[36.5, 0]]


def test_any_operator_by_name():
    graph = Graph()
    values, indices = graph.multi_op("TopK", graph.input("x", (4,)), [2], outputs=2)
    graph.output("values", graph.op("Clip", graph.op("LeakyRelu", values, alpha=2), None, 5))
    graph.output("indices", graph.op("Cast", indices, to=np.int32))
    values, indices = run(graph, x=np.float32([-3, 9, -1, -2]))
    assert (values.tolist(), indices.tolist(), indices.dtype) == ([5, -2], [1, 2], np.int32)


def test_a_hint_covers_every_node_of_its_layer():
    graph = Graph()
    x = graph.input("x", IMAGE.shape)
    graph.relu(x, backend="reference")
    graph.output("y", graph.conv(x, FILTER, layout="NHWC", name="edges", backend="cpu"))
    assert graph.hints == {node.name: "cpu" for node in loaded(graph).nodes}
    assert "edges" in graph.hints


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x: x + np.ones((7, 7)), r"Add of float32 \(1, 3, 4, 1\), float32 \(7, 7\)"),
        (lambda g, x: x + g.input("n", (1,), "int32"), "int32"),
        (lambda g, x: g.input("n", (1,), "int32") * 0.5, "float32"),
        (lambda g, x: g.conv(x, np.ones((1, 3, 3, 2)), layout="NHWC"), "expect 2 input channels, got 1"),
        (lambda g, x: g.conv(x, FILTER, [1, 2], layout="NHWC"), r"bias of shape \(1,\)"),
        (lambda g, x: g.conv(x, FILTER, layout="HWC"), "layout"),
        (lambda g, x: g.pool(x, "max", 9, stride=1), "sizes|kernel"),
        (lambda g, x: g.dense(x, np.ones((2, 2))), "MatMul"),
        (lambda g, x: g.reshape(x, (5, 2)), "elements"),
        (lambda g, x: g.op("Sofmax", x), "similar names: Softmax"),
        (lambda g, x: g.op("Softmax", x, axes=1), "no attribute 'axes'"),
        (lambda g, x: g.op("Concat", x, x), "axis"),
        (lambda g, x: g.op("Relu", x, x), "input size"),
        (lambda g, x: g.relu(g.relu(x, name="a"), name="a"), "already a layer named 'a'"),
        (lambda g, x: g.input("x", (1,)), "new name"),
        (lambda g, x: g.input("z", (-1, 3)), "None for an open one"),
        (lambda g, x: x + Graph().input("x", (1,)), "another Graph"),
        (lambda g, x: g.to_onnx(), "no outputs"),
    ],
)
def test_a_mistake_raises_where_it_is_made_and_leaves_the_graph_usable(mistake, message):
    graph = Graph()
    x = graph.input("x", IMAGE.shape)
    with pytest.raises(InvalidModelError, match=message):
        mistake(graph, x)
    graph.output("y", -x)
    assert [node.op for node in loaded(graph).nodes] == ["Neg"]


def test_importing_the_client_does_not_import_onnx():
    code = "import sys, clinfer, clinfer.graph; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
