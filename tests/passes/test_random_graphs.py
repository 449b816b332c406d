"""Simplifying a random graph does not change its results."""

import numpy as np
import onnx
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from clinfer.graph import Graph
from clinfer_server.formats import read_model
from clinfer_server.graph.onnx_proto import to_model
from clinfer_server.passes import simplify
from tests.opencl.harness import reference

# Every tensor has this shape, so any layer fits anywhere and a mixed-up axis still gives wrong values.
SHAPE = (3, 3, 3)
OPERANDS = [(), (1,), (3,), (3, 1), (1, 3, 1), (3, 1, 1)]

LAYERS = [
    lambda g, a, b, w, k: g.op("Identity", a, **k),
    lambda g, a, b, w, k: g.op("Dropout", a, **k),
    lambda g, a, b, w, k: g.tanh(a, **k),
    lambda g, a, b, w, k: g.add(a, b, **k),
    lambda g, a, b, w, k: g.add(w(), a, **k),
    lambda g, a, b, w, k: g.sub(a, w(), **k),
    lambda g, a, b, w, k: g.mul(a, w(), **k),
    lambda g, a, b, w, k: g.div(a, w(), **k),
    lambda g, a, b, w, k: g.mul(0.5, a, **k),
    lambda g, a, b, w, k: g.op("MatMul", a, b, **k),
    lambda g, a, b, w, k: g.op("MatMul", a * w(), g.op("Transpose", b / 2), **k),
    lambda g, a, b, w, k: g.dense(a, w(3, 3), **k),
    lambda g, a, b, w, k: g.dense(a, w(3, 3), w(3), **k) @ g.dense(a, w(3, 3)),
    lambda g, a, b, w, k: g.conv(a, w(3, 3, 3), w(3), padding=1, **k),
    lambda g, a, b, w, k: g.op("ConvTranspose", a, w(3, 3, 1), **k),
    lambda g, a, b, w, k: g.conv(g.op("Pad", a, [0, 0, 1, 0, 0, 0]), w(3, 3, 2), **k),
    lambda g, a, b, w, k: g.op("BatchNormalization", a, w(3), w(3), w(3), w(3), **k),
    lambda g, a, b, w, k: g.op("Transpose", a, perm=[1, 2, 0], **k),
    lambda g, a, b, w, k: g.op("Transpose", a, perm=[0, 2, 1], **k),
    lambda g, a, b, w, k: g.op("Reshape", a, g.op("Shape", b), **k),
]

# Small numbers are likeliest, and they pick the latest tensors, which makes chains.
back = st.one_of(st.just(0), st.integers(0, 9))
steps = st.tuples(st.sampled_from(LAYERS), back, back, st.sampled_from(OPERANDS), st.integers(0, 9))


@settings(max_examples=300)
@given(st.lists(steps, min_size=2, max_size=12), st.lists(back, min_size=1, max_size=3))
def test_results_are_unchanged_and_hinted_nodes_survive(steps, outputs):
    random = np.random.default_rng(0)
    builder = Graph()
    tensors = [builder.constant(random.uniform(-1, 1, SHAPE), "float32"), builder.input("x", SHAPE)]
    for layer, first, second, operand, hint in steps:

        def weights(*shape, operand=operand):
            return random.uniform(0.3, 0.9, shape or operand).astype(np.float32)

        a, b = (tensors[~index % len(tensors)] for index in (first, second))
        tensors.append(layer(builder, a, b, weights, {"backend": "cpu"} if hint == 9 else {}))
    for number, index in enumerate(outputs):
        builder.output(f"y{number}", tensors[~index % len(tensors)])

    graph = simplify(read_model(builder.to_onnx()), keep=builder.hints)
    onnx.checker.check_model(to_model(graph), full_check=True)
    assert builder.hints.keys() <= {node.name for node in graph.nodes}
    feeds = {"x": random.uniform(-1, 1, SHAPE).astype(np.float32)}
    expected = ReferenceEvaluator(builder.to_onnx()).run(None, feeds)
    # ONNX Runtime refuses shapes that NumPy would broadcast.
    found = reference(to_model(graph).SerializeToString())(feeds)
    for ours, theirs in zip(found.values(), expected, strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-5 * np.linalg.norm(theirs)
