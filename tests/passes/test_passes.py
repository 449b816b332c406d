"""Each pass: what it leaves of a graph, and that the results stay the same."""

import mmap

import numpy as np
import onnx
import psutil
import pytest
from onnx.reference import ReferenceEvaluator

from clinfer.errors import ResourceExhaustedError
from clinfer_server.backends.opencl.targets.cpu.row_pruning import pick_rows_early
from clinfer_server.formats import read_model
from clinfer_server.graph import release_pages
from clinfer_server.graph.functions import function_body
from clinfer_server.graph.onnx_proto import to_model
from clinfer_server.graph.structure import all_nodes
from clinfer_server.passes import simplify, spill_constants
from tests import onnx_text

random = np.random.default_rng(0)


def w(*shape):
    return random.uniform(0.5, 1.5, shape).astype(np.float32)


def parse(inputs, body, opset=20, outputs="y", **constants):
    """A model from ONNX's text form. Nodes are named after their first output."""
    results = ", ".join(f"float[] {name}" for name in outputs.split())
    model = onnx_text.parse(f"g ({inputs}) => ({results}) {{ {body} }}", opset, **constants)
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def operators(graph):
    return " ".join(node.op for node in all_nodes(graph))


def simplified(model, keep=()):
    """What is left of the model, which must be valid and give the same results."""
    graph = simplify(read_model(model), keep)
    onnx.checker.check_model(to_model(graph))
    infos = [graph.tensors[name] for name in graph.inputs]
    feeds = {info.name: random.standard_normal(info.shape).astype(info.dtype) for info in infos}
    expected = ReferenceEvaluator(model).run(None, feeds)
    for ours, theirs in zip(ReferenceEvaluator(to_model(graph)).run(None, feeds), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5 * np.abs(theirs).max(), strict=True)
    return operators(graph)


def test_dead_nodes_and_identities_go_and_outputs_keep_their_names():
    body = "dead = Exp(x); a = Identity(x); b = Dropout(a); c = Cast<to=1>(b); d = Relu(c); y = Identity(d)"
    assert simplified(parse("float[3] x", body)) == "Relu"


def test_an_output_that_is_an_input_or_another_output_is_copied():
    model = parse("float[3] x", "y = Identity(x); a = Neg(x); b = Identity(a)", outputs="y a b")
    assert simplified(model) == "Identity Neg Identity"


def test_kept_nodes_survive_every_pass():
    body = "i = Identity(x); k = Neg(s); m = MatMul(i, w); n = Mul(m, s); o = Add(n, k); y = Identity(o)"
    model = parse("float[2,3] x", body, w=w(3, 4), s=w(4))
    assert simplified(model) == "MatMul Add"
    assert simplified(model, keep={"i", "k", "n", "o"}) == "Identity Neg MatMul Mul Add"


def test_dropout_stays_when_it_may_train():
    graph = read_model(parse("float[3] x, bool t", "y = Dropout(x, r, t)", r=np.float32(0.5)))
    assert operators(simplify(graph)) == "Dropout"


def test_constants_fold():
    model = parse("float[3,2] x", "a = Transpose(w); b = Sqrt(a); y = Add(x, b)", w=w(2, 3))
    assert simplified(model) == "Add"


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("y = Expand(one, huge)", "Expand"),
        ("y = ConstantOfShape(huge)", "ConstantOfShape"),
        ("y = Add(row, column)", "Add"),
        ("y = RandomUniformLike(one)", "RandomUniformLike"),
        (
            "a = RandomUniformLike(one); b = RandomUniformLike(one); y = Sub(a, b)",
            "RandomUniformLike " * 2 + "Sub",
        ),
        ("a = QuantizeLinear(row, one); y = DequantizeLinear(a, one)", "DequantizeLinear"),
        ("y = Gather(row, huge)", "Gather"),
    ],
)
def test_what_is_not_folded(body, left):
    model = parse("", body, one=w(), huge=np.int64([20000, 20000]), row=w(1, 2000), column=w(2000, 1))
    assert operators(simplify(read_model(model))) == left


def test_folded_quantisation_saturates_in_each_channel():
    constants = {"c": np.float32([[5, 5], [-300, -3]]), "s": np.float32([1, 1e-12]), "z": np.int8([-3, 0])}
    graph = simplify(read_model(parse("", "y = QuantizeLinear(c, s, z)", **constants)))
    assert graph.constants["y"].tolist() == [[2, 127], [-128, -128]]


@pytest.mark.parametrize(("dtype", "left"), [(np.float32, ""), (np.float16, "ReduceSum")])
def test_a_sum_is_not_folded_in_float16(dtype, left):
    model = parse("", "y = ReduceSum(c, axes)", c=np.ones((5000, 2), dtype), axes=[0])
    assert operators(simplify(read_model(model))) == left


def test_repeated_doubling_stops():
    body = "".join(f"n{i} = Neg(c{i}); c{i + 1} = Concat<axis=0>(c{i}, n{i});" for i in range(20))
    graph = simplify(read_model(parse("", f"{body} y = Abs(c20)", c0=w(1024))))
    assert sum(value.size for value in graph.constants.values()) < 1 << 24


BRANCHES = """y = If(c) <
    then_branch = a () => (float[] r) { k = Neg(w); r = Add(same, k) },
    else_branch = b () => (float[] r) { k = Exp(same); r = Identity(k) }>"""


@pytest.mark.parametrize(("condition", "left"), [(True, "Add"), (False, "Exp")])
def test_an_if_on_a_constant_is_its_branch(condition, left):
    assert simplified(parse("float[3] x", f"same = Identity(x); {BRANCHES}", c=condition, w=w(3))) == left


def test_branches_are_simplified_with_the_constants_around_them():
    assert simplified(parse("float[3] x, bool c", f"same = Identity(x); {BRANCHES}", w=w(3))) == "If Add Exp"


NORMALIZED = "n = BatchNormalization(p, g, o, m, v); s = Mul(c, n); t = Sub(s, c); y = Div(t, k)"


@pytest.mark.parametrize(
    ("shape", "node", "weights", "channel_shape"),
    [
        ("1,4,5,5", "Conv(x, w, g)", (6, 4, 3, 3), (6, 1, 1)),
        ("1,4,5", "Conv<group=2>(x, w)", (6, 2, 3), (1, 6, 1)),
        ("1,4,3,3", "ConvTranspose<strides=[2,2]>(x, w)", (4, 6, 2, 2), (6, 1, 1)),
        ("2,4", "Gemm<transB=1, alpha=2.0, beta=0.5>(x, w, g)", (6, 4), (6,)),
        ("2,4", "Gemm(x, w)", (4, 6), (1, 6)),
        ("2,4", "MatMul(x, w)", (4, 6), (6,)),
    ],
)
def test_channel_scales_and_shifts_join_the_weights(shape, node, weights, channel_shape):
    constants = {name: w(6) for name in "gomv"} | {"w": w(*weights), "c": w(*channel_shape), "k": w()}
    op = node.split("(")[0].split("<")[0]
    left = simplified(parse(f"float[{shape}] x", f"p = {node}; {NORMALIZED}", **constants))
    assert left == ("MatMul Add" if op == "MatMul" else op)


@pytest.mark.parametrize("node", ["Conv", "ConvTranspose"])
def test_a_scalar_shift_becomes_a_bias_for_each_channel(node):
    model = parse("float[1,3,4] x", f"p = {node}(x, w); y = Add(p, c)", w=w(3, 3, 1), c=np.float32(2))
    graph = simplify(read_model(model))
    assert graph.constants[graph.nodes[0].inputs[2]].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("shape", "follower"), [("3", "Add(p, row)"), ("2,4,3", "BatchNormalization(p, c, c, c, c)")]
)
def test_a_gemm_need_not_give_a_matrix(shape, follower):
    model = parse(f"float[{shape}] x", f"p = Gemm(x, w); y = {follower}", 29, w=w(3, 4), row=w(1, 4), c=w(4))
    assert simplified(model) == f"Gemm {follower.split('(')[0]}"


def test_a_grouped_transposed_convolution_scales_each_of_its_channels():
    body = "p = ConvTranspose<group=2>(x, w); y = Mul(p, c)"
    model = parse(
        "float[1,2,1] x", body, w=np.ones((2, 2, 1), np.float32), c=np.float32([[1], [2], [3], [4]])
    )
    graph = simplify(read_model(model))
    assert graph.constants[graph.nodes[0].inputs[1]].tolist() == [[[1], [2]], [[3], [4]]]


@pytest.mark.parametrize(
    ("body", "shape"),
    [("y = Mul(p, c)", (3,)), ("y = Mul(p, c)", (1, 1, 3, 1, 1)), ("y = Div(c, p)", (3, 1, 1))],
)
def test_other_arithmetic_stays(body, shape):
    model = parse("float[1,2,3,3] x", f"p = Conv(x, w); {body}", w=w(3, 2, 1, 1), c=w(*shape))
    assert simplified(model) == f"Conv {body[4:7]}"


@pytest.mark.parametrize(
    ("pad", "pads", "left"),
    [
        ("Pad(x, p)", [0, 0, 1, 2, 0, 0, 0, 1], "Conv"),
        ("Pad(x, p, one)", [0, 0, 1, 2, 0, 0, 0, 1], "Pad Conv"),
        ('Pad<mode="edge">(x, p)', [0, 0, 1, 2, 0, 0, 0, 1], "Pad Conv"),
        ("Pad(x, p)", [1, 0, 1, 1, 0, 0, 1, 1], "Pad Conv"),
    ],
)
def test_only_zeros_around_the_image_join_a_convolution(pad, pads, left):
    body = f"a = {pad}; y = Conv<pads=[1,0,0,1]>(a, w)"
    assert simplified(parse("float[1,2,4,4] x", body, w=w(3, 2, 3, 3), p=np.int64(pads), one=w())) == left


@pytest.mark.parametrize(("perm", "left"), [("2,0,1", "Neg"), ("0,2,1", "Transpose Neg")])
def test_transposes_merge(perm, left):
    body = f"a = Transpose<perm=[1,2,0]>(x); b = Transpose<perm=[{perm}]>(a); y = Neg(b)"
    assert simplified(parse("float[2,3,4] x", body)) == left


def test_common_subexpressions_merge():
    body = "a = Add(x, one); b = Add(x, uno); c = Elu(a); d = Elu(b); e = Elu<alpha=2.0>(b); y = Sum(c, d, e)"
    assert simplified(parse("float[9] x", body, one=np.float32(1), uno=np.float32(1))) == "Add Elu Elu Sum"


@pytest.mark.parametrize("opset", [9, 11, 20])
@pytest.mark.parametrize(
    ("matmuls", "left"),
    [
        ("a = MatMul(x, u); q = Add(b, a); k = MatMul(x, v); c = MatMul(x, w); r = Add(c, d)", "MatMul Add"),
        ("q = Gemm(x, u, b); k = Gemm<transB=1>(x, v, b); r = Gemm(x, w, d)", "Gemm"),
    ],
)
def test_sibling_matmuls_become_one(matmuls, left, opset):
    body = f"{matmuls}; t = Transpose(k); s = MatMul(q, t); y = MatMul(s, r)"
    model = parse("float[5,4] x", body, opset, u=w(4, 4), v=w(4, 4), w=w(4, 3), b=w(4), d=w(3))
    assert simplified(model) == f"{left} Split Transpose MatMul MatMul"


def test_siblings_with_activations_stay_apart():
    body = "a = MatMul(x, u); b = MatMul(x, v); c = Relu(a); y = Mul(c, b)"
    assert simplified(parse("float[5,4] x", body, u=w(4, 4), v=w(4, 4))) == "MatMul MatMul Relu Mul"


SCALED = "a = Mul(s, q); b = Div(k, s); t = Transpose(b); p = MatMul(a, t);"


@pytest.mark.parametrize(
    ("body", "factor", "left"),
    [
        (f"{SCALED} y = Neg(p)", 0.3, "Transpose MatMul Div Mul Neg"),
        (f"{SCALED} y = Neg(p)", 1e-9, "Mul Div Transpose MatMul Neg"),
        (f"{SCALED} y = Add(p, a)", 0.3, "Mul Transpose MatMul Div Add"),
        ("a = Mul(q, s); y = MatMul(a, a)", 0.3, "Mul MatMul"),
    ],
)
def test_scalar_factors_move_after_a_matmul(body, factor, left):
    assert simplified(parse("float[4,4] q, float[4,4] k", body, s=np.float32(factor))) == left


def test_a_factor_computed_from_a_shape_moves_too():
    body = f"h = Shape<start=-1>(q); f = Cast<to=1>(h); s = Sqrt(f); {SCALED} y = Neg(p)"
    assert (
        simplified(parse("float[3,4] q, float[5,4] k", body))
        == "Shape Cast Sqrt Transpose MatMul Div Mul Neg"
    )


def test_the_mean_of_a_constant_is_not_taken_for_its_axes():
    model = parse("float[1,4] x", "m = ReduceMean<axes=[1]>(w); y = Add(x, m)", 13, w=w(1, 4))
    assert operators(pick_rows_early(read_model(model))) == "ReduceMean Add"


@pytest.mark.parametrize(
    "call",
    ["y = LayerNormalization<axis=0>(x, w)", 'y = Clip(x, "", top)', "y = Elu(x)", "y = Softmax<axis=0>(x)"],
)
def test_a_function_body_computes_its_operator(call):
    model = parse("float[2,3] x", call, w=w(2, 3), top=w())
    graph, x = read_model(model), w(2, 3) * 3 - 3
    [node] = graph.nodes
    body = function_body(node, [graph.tensors.get(name) for name in node.inputs], graph.opsets)
    values = [graph.constants.get(name, x) for name in node.inputs if name]
    [result] = ReferenceEvaluator(to_model(body)).run(None, dict(zip(body.inputs, values, strict=True)))
    assert node.op not in operators(body).split()
    np.testing.assert_allclose(result, ReferenceEvaluator(model).run(None, {"x": x})[0], atol=1e-5)


def test_a_primitive_has_no_function_body():
    graph = read_model(parse("float[2] x", "y = Exp(x)"))
    assert function_body(graph.nodes[0], [graph.tensors["x"]], graph.opsets) is None


def test_spilled_weights_are_equal_nameless_and_can_leave_memory(tmp_path):
    weights = w(2048, 1024)
    model = parse("float[1,2048] x", "a = MatMul(x, w); y = Add(a, b)", w=weights, b=w(1))
    graph = spill_constants(read_model(model.SerializeToString()), tmp_path)

    def resident():
        return [each.rss for each in psutil.Process().memory_maps() if str(tmp_path) in each.path]

    np.testing.assert_array_equal(graph.constants["w"], weights)
    assert isinstance(graph.constants["w"].base, mmap.mmap)
    assert not list(tmp_path.iterdir())
    assert resident() == [weights.nbytes]
    release_pages(graph)
    assert resident() == [0]
    np.testing.assert_array_equal(graph.constants["w"], weights)
    del graph
    assert resident() == []


def test_spilling_to_a_missing_folder_names_it(tmp_path):
    with pytest.raises(ResourceExhaustedError, match="missing"):
        spill_constants(read_model(parse("", "y = Neg(w)", w=w(9999))), tmp_path / "missing")


def test_a_large_file_is_copied_once_and_may_then_be_overwritten(tmp_path):
    weights, path = w(2048, 2048), tmp_path / "model.onnx"
    onnx.save(parse("float[1,2048] x", "y = MatMul(x, w)", w=weights), path)
    read = read_model(path, scratch=tmp_path)
    without_scratch = read_model(path, scratch=tmp_path / "missing")
    graph = spill_constants(read, tmp_path)
    path.write_bytes(b"")
    assert graph.constants["w"] is read.constants["w"]
    np.testing.assert_array_equal(graph.constants["w"], weights)
    np.testing.assert_array_equal(without_scratch.constants["w"], weights)


def test_tied_weights_are_not_copied_for_their_transpose():
    body = "t = Transpose(table); a = MatMul(x, t); y = MatMul(a, {})"
    tied = parse("float[2,300] x", body.format("table"), table=w(400, 300))
    untied = parse("float[2,300] x", body.format("other"), table=w(400, 300), other=w(400, 300))
    assert (simplified(tied), simplified(untied)) == ("Transpose MatMul MatMul", "MatMul MatMul")
