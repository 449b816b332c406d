"""Models that ONNX Runtime has optimised and saved get the results and the passes of their originals."""

import numpy as np
import onnxruntime
import pytest

from clinfer_server.formats import read_model
from clinfer_server.passes.batch_axis.proof import prove
from clinfer_server.passes.length_axis.proof import prove_lengths
from tests import onnx_text
from tests.opencl.harness import noise, reference
from tests.passes.fused_models import check_expansion, expanded, fused_model

LEVELS = onnxruntime.GraphOptimizationLevel
IMAGE = {"x": noise(2, 3, 8, 12)}
TOKENS = {"x": noise(2, 5, 16), "mask": noise(2, 1, 1, 5)}


def image_network(opset):
    """It has every layout of weights, channels that fill no block, and a sum of two open shapes."""
    text = """g (float[n,3,h,w] x) => (float[] y, float[] z) {
        a = Conv<pads=[1,1,1,1]>(x, stem); b = Relu(a); c = Conv<group=32, pads=[1,1,1,1]>(b, depthwise);
        d = Add(c, b); e = MaxPool<kernel_shape=[2,2], strides=[2,2]>(d);
        f = Conv<group=2>(e, grouped, bias); s = HardSigmoid(f);
        u = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(s, none, twice);
        v = Add(u, d); j = Concat<axis=1>(v, b); k = Conv(j, narrow); t = Neg(k); m = Conv(t, last);
        y = Transpose<perm=[0,2,3,1]>(m); p = AveragePool<kernel_shape=[3,3]>(j); z = GlobalMaxPool(p) }"""
    weights = {
        "stem": noise(32, 3, 3, 3),
        "depthwise": noise(32, 1, 3, 3),
        "grouped": noise(32, 16, 1, 1) / 40,
        "bias": noise(32),
        "narrow": noise(20, 64, 1, 1),
        "last": noise(6, 20, 3, 3),
    }
    sizes = {"none": np.zeros(0, np.float32), "twice": np.array([1, 1, 2, 2], np.float32)}
    return onnx_text.parse(text, opset, **weights, **sizes).SerializeToString()


def encoder_layer():
    text = """g (float[n,t,16] x, float[n,1,1,t] mask) => (float[] y) {
        q0 = MatMul(x, wq); q1 = Reshape(q0, heads); q = Transpose<perm=[0,2,1,3]>(q1);
        k0 = MatMul(x, wk); k1 = Reshape(k0, heads); k = Transpose<perm=[0,2,3,1]>(k1);
        v0 = MatMul(x, wv); v1 = Reshape(v0, heads); v = Transpose<perm=[0,2,1,3]>(v1);
        penalty = Exp(mask); s0 = MatMul(q, k); s1 = Div(s0, four); s = Add(s1, penalty); p = Softmax(s);
        c0 = MatMul(p, v); c1 = Transpose<perm=[0,2,1,3]>(c0); c = Reshape(c1, flat);
        r = Add(c, x); y = LayerNormalization(r, scale, scale) }"""
    weights = {name: noise(16, 16, seed=seed) / 4 for seed, name in enumerate(("wq", "wk", "wv"))}
    shapes = {"heads": np.array([0, 0, 2, 8]), "flat": np.array([0, 0, 16])}
    model = onnx_text.parse(text, 17, **weights, **shapes, four=np.float32(4), scale=noise(16))
    return model.SerializeToString()


def optimised(model, level, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 3
    options.optimized_model_filepath = str(path := folder / "optimised.onnx")
    onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    assert any(node.domain for node in read_model(path).nodes)
    return path.read_bytes()


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("level", [LEVELS.ORT_ENABLE_EXTENDED, LEVELS.ORT_ENABLE_ALL])
def test_an_optimised_image_network_is_right_and_batched(level, opset, tmp_path):
    model = image_network(opset)
    graph = check_expansion(optimised(model, level, tmp_path), IMAGE, reference(model)(IMAGE))
    assert prove(graph).inputs == {"x": 0}


@pytest.mark.parametrize(
    "reader", ["y = Identity(b)", "t = Softmax<axis=1>(b); y = ms.nchwc.ReorderOutput<channels=16>(t)"]
)
def test_blocks_of_channels_stay_if_their_layout_shows(reader):
    feeds = {"x": noise(1, 16, 2, 2)}
    body = f"r = Reshape(x, shape); b = ms.nchwc.ReorderInput(r); {reader}"
    graph = expanded(fused_model(body, feeds, shape=np.array([1, 16, 2, 2])))
    assert sum(bool(node.domain) for node in graph.nodes) == body.count("nchwc")


def test_one_hinted_node_keeps_all_blocks_of_channels(tmp_path):
    model = optimised(image_network(18), LEVELS.ORT_ENABLE_ALL, tmp_path)
    blocked = {node.name for node in read_model(model).nodes if node.domain.endswith("nchwc")}
    if not blocked:
        pytest.skip("ONNX Runtime has no blocked layout for this processor")
    assert {node.name for node in expanded(model, [min(blocked)]).nodes if node.domain} == blocked


def test_an_optimised_encoder_is_batched_across_lengths(tmp_path):
    model = optimised(encoder_layer(), LEVELS.ORT_ENABLE_EXTENDED, tmp_path)
    graph = check_expansion(model, TOKENS, reference(encoder_layer())(TOKENS))
    assert prove_lengths(prove(graph)) is not None


def test_nothing_comes_between_the_steps_of_attention(tmp_path):
    """A CPU fuses only kernels that follow one another."""
    graph = expanded(optimised(encoder_layer(), LEVELS.ORT_ENABLE_EXTENDED, tmp_path))
    ops = [node.op for node in graph.nodes]
    softmax = ops.index("Softmax")
    assert ops[softmax - 3 : softmax + 2] == ["MatMul", "Mul", "Add", "Softmax", "MatMul"]
