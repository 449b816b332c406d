"""Values that a Loop need not carry are taken out, and its results stay those of ONNX Runtime."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from clinfer_server.formats.reader import read_model
from clinfer_server.graph.onnx_proto import to_model
from clinfer_server.graph.structure import all_nodes
from clinfer_server.passes import simplify
from tests.onnx_text import parse
from tests.runtime.test_shapes import onnx_runtime

FEEDS = {"x": np.arange(6, dtype=np.float32).reshape(3, 2), "n": np.array(4)}


def simplified(model):
    graph = simplify(read_model(model))
    results, expected = (onnx_runtime(each.SerializeToString(), FEEDS) for each in (to_model(graph), model))
    for result, wanted in zip(results, expected, strict=True):
        assert_array_equal(result, wanted, strict=True)
    return graph


def test_a_constant_that_is_only_passed_on_is_captured():
    text = """g (float[N,2] x, int64 n) => (float[2,2] same, float[N,2] y, float[2,2] negated) {
        same, y, negated = Loop(n, "", w, x, w) <body = b (int64 i, bool c, float[2,2] k, float[N,2] s,
            float[2,2] v) => (bool d, float[2,2] kept, float[N,2] t, float[2,2] u) {
            d = Identity(c); kept = Identity(k); t = MatMul(s, k); u = Neg(v) }> }"""
    [loop] = (
        node for node in simplified(parse(text, w=np.float32([[1, 2], [0, 1]]))).nodes if node.op == "Loop"
    )
    assert loop.inputs[2:] == ("x", "w")
    assert "w" in loop.attributes["body"].captures


def appending(item, join, position=""):
    return parse(
        f"""g (float[N,2] x, int64 n) => (float[] y, float[] last) {{
        empty = SequenceEmpty()
        items, last = Loop(n, "", empty, x) <body = b (int64 i, bool c, seq(float[]) before, float[] s)
            => (bool d, seq(float[]) after, float[] t) {{
            d = Identity(c); t = {item}; after = SequenceInsert(before, t{position}) }}>
        y = ConcatFromSequence<{join}>(items) }}""",
        zero=np.array(0),
    )


@pytest.mark.parametrize(("axis", "new_axis"), [(0, 0), (1, 0), (-1, 0), (0, 1), (1, 1), (-1, 1)])
def test_a_sequence_that_is_only_joined_becomes_a_scan_output(axis, new_axis):
    graph = simplified(appending("Add(s, x)", f"axis = {axis}, new_axis = {new_axis}"))
    assert not any("Sequence" in node.op for node in all_nodes(graph))


@pytest.mark.parametrize(("item", "position"), [("Concat<axis = 0>(s, x)", ""), ("Add(s, x)", ", zero")])
def test_one_of_ragged_items_or_of_another_order_stays(item, position):
    assert any("Sequence" in node.op for node in all_nodes(simplified(appending(item, "axis = 0", position))))
