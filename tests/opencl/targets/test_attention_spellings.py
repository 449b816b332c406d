"""Causal attention with grouped heads, as each tool writes it: it is fused, and no head is copied."""

import numpy as np
import pytest

from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.lowering.attention import Attention
from clinfer_server.backends.opencl.compiler.schedule import schedule
from clinfer_server.backends.opencl.targets.named_devices import named_target
from tests.onnx_text import parse
from tests.opencl.harness import assert_close, noise, prepare, reference, run
from tests.opencl.targets.gpu_cases import methods
from tests.opencl.targets.test_gpu_attention import fusing
from tests.passes.attention_models import grouped_feeds, grouped_model, one_node
from tests.passes.fused_models import expanded

HEADS, KV_HEADS, HEAD, QUERIES, KEYS = 6, 2, 16, 21, 53

REPEAT_KV = """
    sizes = Shape(k); length = Gather(sizes, two); shape = Concat<axis=0>(one, six, length, sixteen)
    k1 = Unsqueeze(k, two); k2 = Expand(k1, times); k3 = Reshape(k2, shape)
    kt = Transpose<perm=[0,1,3,2]>(k3)
    v1 = Unsqueeze(v, two); v2 = Expand(v1, times); vs = Reshape(v2, shape)
    bias = Where(mask, zero, lowest)
"""
SDPA = """
    qs = Mul(q, root); ks = Mul(kt, root); s = MatMul(qs, ks); t = Add(s, bias); p = Softmax(t)
    is_nan = IsNaN(p); w = Where(is_nan, zero, p); y = MatMul(w, vs)
"""
EAGER = """
    s = MatMul(q, kt); t = Mul(s, root); u = Add(t, bias); wide = Cast<to=1>(u); p = Softmax(wide)
    w = CastLike(p, q); y = MatMul(w, vs)
"""
WHERE = "s = MatMul(q, kt); t = Div(s, root); u = Where(mask, t, lowest); p = Softmax(u); y = MatMul(p, vs)"


def written(body, dtype):
    kind = "float16" if dtype == np.float16 else "float"
    inputs = f"{kind}[1,6,s,16] q, {kind}[1,2,t,16] k, {kind}[1,2,t,16] v, bool[1,1,s,t] mask"
    sizes = {"one": [1], "two": [2], "six": [6], "sixteen": [16], "times": [3, 1, 1]}
    reals = {"zero": dtype(0), "lowest": np.finfo(dtype).min, "root": dtype(0.5)}
    model = parse(f"g ({inputs}) => ({kind}[1,6,s,16] y) {{ {body} }}", 23, **sizes, **reals)
    shapes = {"q": (HEADS, QUERIES), "k": (KV_HEADS, KEYS), "v": (KV_HEADS, KEYS)}
    feeds = {name: noise(1, *shape, HEAD, seed=ord(name)).astype(dtype) for name, shape in shapes.items()}
    feeds["mask"] = np.tri(QUERIES, KEYS, KEYS - QUERIES, bool)[None, None]
    return model.SerializeToString(), feeds


def onnx_attention(dtype):
    model, feeds = written("y = Attention<is_causal=1>(q, k, v, mask)", dtype)
    feeds["mask"][..., 3, :] = False
    return model, feeds


def group_query(dtype, **attributes):
    feeds = grouped_feeds([KEYS], QUERIES, KEYS - QUERIES, heads=(HEADS, KV_HEADS), head=HEAD, dtype=dtype)
    return grouped_model(feeds, **attributes), feeds


def self_attention(dtype):
    feeds = {"x": noise(1, QUERIES, 8).astype(dtype), "mask": np.array([17], np.int32)}
    inputs = ["x: b s .", *(noise(*rows, 6 * HEAD).astype(dtype) / 3 for rows in ([8], [])), "mask: b"]
    return one_node("Attention", inputs, feeds, num_heads=2, unidirectional=1), feeds


def multi_head(dtype):
    feeds = {name: noise(1, QUERIES, 2 * HEAD, seed=ord(name)).astype(dtype) for name in "qkv"}
    inputs = [f"{name}: b s ." for name in "qkv"]
    return one_node("MultiHeadAttention", inputs, feeds, num_heads=2, unidirectional=1), feeds


SPELLINGS = {
    "sdpa": lambda dtype: written(REPEAT_KV + SDPA, dtype),
    "eager": lambda dtype: written(REPEAT_KV + EAGER, dtype),
    "where": lambda dtype: written(REPEAT_KV + WHERE, dtype),
    "onnx": onnx_attention,
    "group query": group_query,
    "window and cap": lambda dtype: group_query(dtype, local_window_size=9, softcap=2.0, options=["bias"]),
    "sink": lambda dtype: group_query(dtype, options=["sink"]),
    "sliding": lambda dtype: group_query(dtype, local_window_size=9, sliding_window_cache=1),
    "self": self_attention,
    "multi-head": multi_head,
}


def specs_of(model, feeds, target):
    graph = expanded(model)
    return schedule(graph, [feeds[name] for name in graph.inputs], target, exact=False).specs


def stored_sizes(specs):
    return [ix.evaluate(store.tensor.size) for spec in specs for store in spec.stores]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_it_is_fused_and_no_head_is_copied(spelling, dtype):
    for device in ("h200", "intel-xe"):
        specs = specs_of(*SPELLINGS[spelling](dtype), named_target(device))
        assert sum(isinstance(spec.sketch.anchor, Attention) for spec in specs) == 1
        assert HEADS * KEYS * HEAD not in stored_sizes(specs)


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [("sdpa", np.float16), ("eager", np.float16), ("onnx", np.float32), ("window and cap", np.float32)],
)
def test_the_fused_kernel_is_right(portable, spelling, dtype):
    model, feeds = SPELLINGS[spelling](dtype)
    with prepare(fusing(portable, 4), model) as executable:
        assert any(method.startswith("attention") for method in methods(executable, feeds))
        assert_close(run(executable, feeds), reference(model)(feeds), 1e-5 if dtype == np.float32 else 5e-3)
