"""The rewrites that save a decoder's step some kernels."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from clinfer_server.formats import read_model
from clinfer_server.graph.onnx_proto import to_model
from clinfer_server.passes import simplify
from tests import onnx_text
from tests.opencl.harness import noise
from tests.passes.test_passes import parse, simplified

ROTARY = """
    sizes = Shape(x); size = Gather(sizes, three); halved = Div(size, two); traced = Unsqueeze(halved, zero)
    low = Slice(x, zero, {half}, axis); high = Slice(x, {half}, end, axis); minus = Neg({negated})
    rotated = Concat <axis = {axis}> (minus, {other}); a = Mul(x, cos); b = Mul(sin, rotated); y = Add(b, a)
"""
USUAL = {"half": "half", "negated": "high", "other": "low", "axis": -1}


@pytest.mark.parametrize(
    ("change", "angles", "is_rewritten"),
    [
        ({}, "2,1,8,8", True),
        ({"half": "traced"}, "1,1,8,8", True),
        ({"half": "uneven"}, "2,1,8,8", False),
        ({"negated": "low", "other": "high"}, "2,1,8,8", False),
        ({"axis": 2}, "2,1,8,8", False),
        ({}, "2,1,8,1", False),
    ],
)
def test_rotate_half_becomes_a_view(change, angles, is_rewritten):
    form = USUAL | change
    constants = {"zero": [0], "half": [4], "uneven": [3], "end": [2**63 - 1], "two": 2, "three": 3}
    inputs = f"float[2,3,8,8] x, float[{angles}] cos, float[{angles}] sin"
    left = simplified(parse(inputs, ROTARY.format(**form), axis=[form["axis"]], **constants))
    assert ("Concat" not in left) == is_rewritten


@pytest.mark.parametrize(("factor", "is_moved"), [(0.25, True), (4, False)])
def test_float16_keys_give_their_factor_to_the_queries_unless_those_would_grow(factor, is_moved):
    text = """g (float16[1,4] q, float16[4,9] k) => (float16[1,9] y) {
        left = Mul(q, factor); right = Mul(k, factor); y = MatMul(left, right)
    }"""
    model = onnx_text.parse(text, factor=np.float16(factor))
    graph = simplify(read_model(model))
    assert (graph.nodes[-1].inputs[1] == "k") == is_moved
    feeds = {"q": np.float16(noise(1, 4)), "k": np.float16(noise(4, 9))}
    ours, theirs = (ReferenceEvaluator(each).run(None, feeds) for each in (to_model(graph), model))
    np.testing.assert_array_equal(ours, theirs)
