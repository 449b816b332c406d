"""The proof that rows are independent, against what running them together and apart really gives."""

import numpy as np
import onnxruntime
import pytest

from clinfer_server.formats import read_model
from clinfer_server.graph.onnx_proto import to_model
from clinfer_server.passes import simplify
from clinfer_server.passes.batch_axis import UnprovedError, prove
from tests import onnx_text
from tests.passes.random_batches import RandomBatch

CONSTANTS = {
    **{f"i{n}": np.int64(n) for n in range(4)},
    **{f"v{n}": np.int64([n]) for n in range(7)},
    "rest": np.int64([-1]),
    "minus": np.int64(-1),
    "yes": np.array(True),
    "zero": np.float32(0),
    "square": np.ones((6, 6), "float32"),
    "gates": np.ones((1, 8, 6), "float32"),
    "loops": np.ones((1, 8, 2), "float32"),
    "table": np.ones((99, 6), "float32"),
}
MEASURES = """shape = Shape(x) n = Gather(shape, i0) t = Gather(shape, i1)
    ns = Gather(shape, v0) ts = Gather(shape, v1)"""


def proof_of(nodes, inputs="float[N, T, 6] x", outputs="y", opset=23):
    model = onnx_text.parse(f"g ({inputs}) => ({outputs}) {{ {MEASURES} {nodes} }}", opset, **CONSTANTS)
    return prove(simplify(read_model(model.SerializeToString())))


def loop(trip_count, body, condition="on = Identity(go)"):
    return f"""y = Loop({trip_count}, yes, x) <body = iteration (int64 i, bool go, a) => (bool on, b) {{
        {condition} {body} }}>"""


def scan(axis):
    return f"""h = ReduceSum<keepdims = 0>(x, v{axis})
        last, y = Scan<num_scan_inputs = 1, scan_input_axes = [{axis}],
            body = iteration (before, item) => (after, out) {{
                after = Add(before, item) out = Neg(after)
            }}>(h, x)"""


def branch(otherwise, condition="c"):
    return f"""y = If({condition}) <then_branch = a () => (p) {{ p = Abs(x) }},
        else_branch = b () => (q) {{ {otherwise} }}>"""


ROW_NUMBERS = "r = Range(i0, n, i1) rows = Unsqueeze(r, v1) "
FLAT = ROW_NUMBERS + "flat = Flatten<axis = 2>(x) steps = Range(i0, t, i1) starts = Mul(rows, t) "
COLUMN = ROW_NUMBERS + "m = ReduceMax<keepdims = 0>(x, v2) best = ArgMax<axis = 1>(m) "

PROVED = {
    "a mask read from the flattened rows": (FLAT + "at = Add(starts, steps) y = Gather(flat, at)", 0),
    "each row picks its own step": (COLUMN + "at = Concat<axis = 1>(rows, best) y = GatherND(x, at)", 0),
    "heads in the batch axis": (
        """split = Concat<axis = 0>(ns, ts, v2, v3) a = Reshape(x, split)
        b = Transpose<perm = [0, 2, 1, 3]>(a) merged = Concat<axis = 0>(rest, ts, v3)
        c = Reshape(b, merged) d = Einsum<equation = "bid,bjd->bij">(c, c)
        e = Softmax(d) back = Concat<axis = 0>(rest, v2, ts, ts) y = Reshape(e, back)""",
        0,
    ),
    "steps before rows in one axis": (
        """a = Transpose<perm = [1, 0, 2]>(x) b = Flatten<axis = 2>(a) c = Gemm(b, square)
        back = Concat<axis = 0>(ts, rest, v6) y = Reshape(c, back)""",
        1,
    ),
    "positions": ("p = Range(i0, t, i1) e = Gather(table, p) y = Add(x, e)", 0),
    "positions cut from a table": (
        """e = Slice(table, v0, ts) a = Add(x, e) b = Flatten<axis = 2>(a)
        back = Concat<axis = 0>(rest, ts, v6) y = Reshape(b, back)""",
        0,
    ),
    "a mask as PyTorch expands it": (
        """m = ReduceMax(x, v2) wish = Concat<axis = 0>(ns, rest, ts) count = Shape(wish)
        ones = ConstantOfShape<value = int64[1] {1}>(count) keep = Equal(wish, rest)
        to = Where(keep, ones, wish) y = Expand(m, to)""",
        0,
    ),
    "a state of zeros": (
        """a = Transpose<perm = [1, 0, 2]>(x) size = Concat<axis = 0>(v1, ns, v2) h = ConstantOfShape(size)
        y = LSTM<hidden_size = 2>(a, gates, loops, "", "", h, h)""",
        2,
    ),
    "the mean by another size": ("f = Cast<to = 1>(t) y = Div(x, f)", 0),
    "a function": ("y = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(x, x, x)", 0),
    "a loop that grows": (loop("t", "b = Concat<axis = 1>(a, x)"), 0),
    "a scan over steps": (scan(1), 1),
    "a branch on a size": ("c = Equal(t, i1)" + branch("q = Concat<axis = 1>(x, x)"), 0),
}

UNPROVED = {
    "y = Softmax<axis = 0>(x)": "across the rows",
    "f = Cast<to = 1>(n) y = Div(x, f)": "size of the batch",
    "s = Size(x) f = Cast<to = 1>(s) y = Div(x, f)": "size of the batch",
    "r = Range(i0, n, i1) y = Gather(table, r)": "numbers the rows",
    ROW_NUMBERS + "y = Identity(rows)": "numbers the rows",
    ROW_NUMBERS + "at = Max(rows, i1) y = Gather(x, at)": "numbers the rows",
    FLAT + "y = Gather(flat, rows)": "numbers the rows",
    FLAT + "at = Add(starts, rest) y = Gather(flat, at)": "numbers the rows",
    FLAT + "back = Range(minus, t, i1) at = Add(starts, back) y = Gather(flat, at)": "numbers the rows",
    COLUMN + "flat = Flatten<axis = 2>(x) s = Mul(rows, t) at = Add(s, best) y = Gather(flat, at)": "numbers",
    COLUMN + "at = Concat<axis = 1>(best, rows) y = GatherND(x, at)": "numbers the rows",
    "y = Slice(table, v0, ns)": "size of the batch",
    "y = Identity(shape)": "output 'y' holds the size",
    "y = Slice(x, v0, v6)": "picks rows",
    "to = Concat<axis = 0>(rest, v4) y = Reshape(x, to)": "may not lie apart",
    "to = Concat<axis = 0>(v2, ns, rest) y = Reshape(x, to)": "may not lie apart",
    "a = Transpose<perm = [1, 0, 2]>(x) y = Flatten<axis = 2>(a)": "interleaves",
    'y = Einsum<equation = "itk,jtk->ij">(x, x)': "other rows",
    "a = Squeeze(x) y = Neg(a)": "names no axes",
    'y = LSTM<hidden_size = 2>(x, gates, loops, "", "")': "across the rows",
    "p, y = MaxPool<kernel_shape = [2]>(x)": "output that no rule covers",
    "y = RandomUniformLike(x)": "random",
    "q, y, z = DynamicQuantizeLinear(x)": "dynamic scale",
    "one = Equal(n, i1)" + branch("q = Neg(x)", "one"): "size of the batch",
    branch("q = Transpose<perm = [1, 0, 2]>(x)"): "depends on the path",
    loop("n", "b = Neg(a)"): "size of the batch",
    loop("t", "b = Transpose<perm = [1, 0, 2]>(a)"): "depends on the path",
    loop("t", "b = Neg(a)", "m = ReduceMax<keepdims = 0>(a) on = Less(m, zero)"): "across the rows",
    scan(0): "across the rows",
}


@pytest.mark.parametrize("case", PROVED)
def test_what_real_models_do_is_proved(case):
    nodes, axis = PROVED[case]
    proof = proof_of(nodes)
    assert (proof.inputs, proof.outputs) == ({"x": 0}, {"y": axis})


@pytest.mark.parametrize("nodes", UNPROVED, ids=range(len(UNPROVED)))
def test_what_mixes_rows_is_named(nodes):
    with pytest.raises(UnprovedError, match=UNPROVED[nodes]):
        proof_of(nodes, "float[N, 3, 6] x, bool c")


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, steps)",
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, steps, zeros, bias)",
        """q, s, z = DynamicQuantizeLinear(x)
        y = com.microsoft.MatMulIntegerToFloat(q, w, s, steps, z, "", bias)""",
    ],
)
def test_a_fused_matmul_gets_a_dynamic_scale_for_each_request(nodes):
    def run(graph, feeds):
        return onnxruntime.InferenceSession(to_model(graph).SerializeToString()).run(None, feeds)[0]

    random = np.random.default_rng(0)
    steps, bias = random.random((2, 4), "float32")
    constants = {"w": random.integers(-60, 60, (6, 4), "int8"), "zeros": np.int8([0, 1, -2, 3])}
    model = onnx_text.parse(f"g (float[N, T, 6] x) => (y) {{ {nodes} }}", steps=steps, bias=bias, **constants)
    graph = simplify(read_model(model.SerializeToString()))
    requests = [
        random.normal(0, spread, (rows, 3, 6)).astype("float32") for rows, spread in ((2, 1), (1, 99))
    ]
    proof = prove(graph)
    feeds = {"x": np.concatenate(requests), proof.membership: np.eye(2, dtype=bool).repeat((2, 1), 1)}
    alone = np.concatenate([run(graph, {"x": x}) for x in requests])
    np.testing.assert_allclose(run(proof.graph, feeds), alone, rtol=1e-5, atol=1e-5)


def test_an_unknown_operator_is_not_proved():
    with pytest.raises(UnprovedError, match=r"\(Mystery\) is not known"):
        proof_of("y = custom.Mystery(x)", outputs="float[N] y")


def test_each_input_has_its_own_axis_or_none():
    proof = proof_of(
        'a, h2 = LSTM<hidden_size = 2>(x, gates, loops, "", "", h) y = Mul(h2, gain)',
        "float[?, ?, 6] x, float[1, ?, 2] h, float[?] gain",
    )
    assert (proof.inputs, proof.outputs) == ({"x": 1, "h": 1}, {"y": 1})


def test_a_request_must_keep_to_the_names_of_sizes():
    proof = proof_of("y = Add(x, z)", "float[N, T, 6] x, float[N, T, 6] z")
    shapes = [(2, 3, 6), (2, 1, 6), (1, 3, 6), (2, 3, 0)]
    assert [proof.holds_for({"x": shapes[0], "z": z}) for z in shapes] == [True, False, False, False]


def test_whatever_is_proved_holds_and_most_of_what_holds_is_proved():
    verdicts = []
    for seed in range(400):
        batch = RandomBatch(seed)
        try:
            axes = prove(read_model(batch.model())).outputs
        except UnprovedError:
            verdicts.append("missed" if batch.is_independent() else "refuted")
        else:
            assert batch.splits_along(axes.get("y")), (seed, batch)
            verdicts.append("proved")
    assert min(verdicts.count("proved"), verdicts.count("refuted")) > 100
    assert verdicts.count("missed") < verdicts.count("proved") / 5
