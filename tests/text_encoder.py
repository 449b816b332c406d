"""A tiny BERT-style encoder with mean pooling, and texts for it."""

import numpy as np

from tests import onnx_text
from tests.opencl.harness import noise

_WORDS, _WIDTH = 20_000, 32
_TEXT = """g (int64[batch, length] ids, int64[batch, length] mask) => (tokens, pooled) {
    length = Shape<start = 1>(ids) positions = Slice(places, first, length)
    words = Gather(table, ids) x = Add(words, positions)
    wq = MatMul(x, to_q) sq = Reshape(wq, heads) q = Transpose<perm = [0, 2, 1, 3]>(sq)
    wk = MatMul(x, to_k) sk = Reshape(wk, heads) k = Transpose<perm = [0, 2, 3, 1]>(sk)
    wv = MatMul(x, to_v) sv = Reshape(wv, heads) v = Transpose<perm = [0, 2, 1, 3]>(sv)
    shown = Cast<to = 1>(mask) hidden = Sub(one, shown) low = Mul(hidden, lowest)
    bias = Unsqueeze(low, middle)
    dots = MatMul(q, k) scores = Add(dots, bias) p = Softmax(scores)
    is_nan = IsNaN(p) weights = Where(is_nan, zero, p) mixed = MatMul(weights, v)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed) merged = Reshape(back, whole) out = MatMul(merged, to_out)
    total = Add(x, out) tokens = LayerNormalization(total, gains)
    pooled = ReduceMean<keepdims = 0>(tokens, second)
}"""


def text_encoder():
    matrices = {
        f"to_{name}": noise(_WIDTH, _WIDTH, seed=seed) / 12
        for seed, name in enumerate(("q", "k", "v", "out"))
    }
    return onnx_text.parse(
        _TEXT,
        table=noise(_WORDS, _WIDTH),
        places=noise(128, _WIDTH),
        gains=noise(_WIDTH),
        heads=np.int64([0, 0, 2, _WIDTH // 2]),
        whole=np.int64([0, 0, _WIDTH]),
        first=np.int64([0]),
        second=np.int64([1]),
        middle=np.int64([1, 2]),
        zero=np.float32(0),
        one=np.float32(1),
        lowest=np.finfo(np.float32).min,
        **matrices,
    ).SerializeToString()


def texts(*lengths):
    random = np.random.default_rng(lengths)
    return [{"ids": random.integers(0, _WORDS, (1, n)), "mask": np.ones((1, n), "int64")} for n in lengths]
