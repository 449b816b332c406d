"""A Llama with random weights, with the inputs, outputs and causal mask of Optimum's exports."""

import numpy as np
import onnxruntime

from tests.onnx_text import parse

WORDS, HEADS, KV_HEADS, HEAD = 50, 4, 2, 16
WIDTH = HEADS * HEAD


def rename(graph, names):
    """The text form takes no dots in a name."""
    for value in (*graph.input, *graph.output):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for own in (node.input, node.output):
            own[:] = [names.get(name, name) for name in own]
        for attribute in node.attribute:
            rename(attribute.g, names)


def _repeated(x):
    return f"""
        {x}5 = Unsqueeze({x}, two); {x}e = Expand({x}5, groups); {x}r = Reshape({x}e, all_heads)
    """.replace(f"({x},", f"({x}p,")


def _layer(n):
    text = f"""
        sq# = Mul(x#, x#); ms# = ReduceMean(sq#, last); rms# = Sqrt(ms#); h# = Div(x#, rms#)
        q#a = MatMul(h#, wq#); q#b = Reshape(q#a, split); q#c = Add(q#b, place)
        k#a = MatMul(h#, wk#); k#b = Reshape(k#a, split); k#c = Add(k#b, place)
        v#a = MatMul(h#, wv#); v#c = Reshape(v#a, split)
        q# = Transpose <perm = [0, 2, 1, 3]> (q#c)
        k# = Transpose <perm = [0, 2, 1, 3]> (k#c); k#p = Concat <axis = -2> (past#key, k#)
        v# = Transpose <perm = [0, 2, 1, 3]> (v#c); v#p = Concat <axis = -2> (past#value, v#)
        {_repeated("k#")} {_repeated("v#")}
        kt# = Transpose <perm = [0, 1, 3, 2]> (k#r); dots# = MatMul(q#, kt#); scaled# = Mul(dots#, scale)
        scores# = Add(scaled#, bias); p# = Softmax(scores#); o#a = MatMul(p#, v#r)
        o#b = Transpose <perm = [0, 2, 1, 3]> (o#a); o#c = Reshape(o#b, merge); o# = MatMul(o#c, wo#)
        x{n + 1} = Add(x#, o#)
    """
    return text.replace("#", str(n))


def tiny_llama(layers=2, seed=0):
    caches = [(n, kind) for n in range(layers) for kind in ("key", "value")]
    pasts = ", ".join(f"float[batch, {KV_HEADS}, past, {HEAD}] past{n}{kind}" for n, kind in caches)
    presents = ", ".join(f"float[batch, {KV_HEADS}, total, {HEAD}] {kind[0]}{n}p" for n, kind in caches)
    random = np.random.default_rng(seed)
    sizes = {"wq": WIDTH, "wk": KV_HEADS * HEAD, "wv": KV_HEADS * HEAD, "wo": WIDTH}
    weights = {
        f"{w}{n}": random.normal(0, 0.2, (WIDTH, size)) for w, size in sizes.items() for n in range(layers)
    }
    weights |= {"table": random.normal(size=(WORDS, WIDTH)), "head": random.normal(0, 0.2, (WIDTH, WORDS))}
    weights |= {"rates": random.uniform(0, 1, HEAD), "scale": 0.25, "open": 0.0, "shut": -np.inf}
    model = parse(
        f"""g (int64[batch, tokens] input_ids, int64[batch, total] attention_mask,
               int64[batch, tokens] position_ids, {pasts})
               => (float[batch, tokens, {WORDS}] logits, {presents}) {{
            x0 = Gather(table, input_ids)
            at = Cast <to = 1> (position_ids); at4 = Unsqueeze(at, inner); angle = Mul(at4, rates)
            place = Sin(angle)
            cached = Shape(past0key); seen = Gather(cached, second); given = Shape(input_ids)
            added = Gather(given, first); whole = Add(seen, added)
            queries = Range(seen, whole, first); queries4 = Unsqueeze(queries, query_axes)
            keys = Range(zero, whole, first); keys4 = Unsqueeze(keys, key_axes)
            causal = LessOrEqual(keys4, queries4)
            wanted = Cast <to = 9> (attention_mask); wanted4 = Unsqueeze(wanted, mask_axes)
            visible = And(causal, wanted4); bias = Where(visible, open, shut)
            {"".join(map(_layer, range(layers)))}
            logits = MatMul(x{layers}, head)
        }}""",
        **{name: np.float32(value) for name, value in weights.items()},
        zero=0,
        first=1,
        second=2,
        two=[2],
        last=[-1],
        inner=[2, 3],
        query_axes=[0, 1, 3],
        key_axes=[0, 1, 2],
        mask_axes=[1, 2],
        split=[0, 0, -1, HEAD],
        merge=[0, 0, WIDTH],
        all_heads=[0, HEADS, -1, HEAD],
        groups=[1, 1, HEADS // KV_HEADS, 1, 1],
    )
    names = {f"past{n}{kind}": f"past_key_values.{n}.{kind}" for n, kind in caches}
    names |= {f"{kind[0]}{n}p": f"present.{n}.{kind}" for n, kind in caches}
    rename(model.graph, names)
    return model.SerializeToString()


class Oracle:
    """A decoder in ONNX Runtime, with its caches handed on by the caller."""

    def __init__(self, model, heads=KV_HEADS, head=HEAD):
        self._session = onnxruntime.InferenceSession(model)
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]
        empty = np.zeros((1, heads, 0, head), np.float32)
        self._caches = {name: empty for name in self._inputs if name.startswith("past")}
        self.length = 0

    def run(self, ids, mask=None):
        total = self.length + len(ids[0])
        feeds = {
            "input_ids": np.array(ids),
            "attention_mask": np.ones((1, total), np.int64) if mask is None else mask,
            "position_ids": np.arange(self.length, total)[None],
            **self._caches,
        }
        results = self._session.run(None, {name: feeds[name] for name in self._inputs})
        results = dict(zip(self._outputs, results, strict=True))
        self._caches = {name: results[name.replace("past_key_values", "present")] for name in self._caches}
        self.length = total
        return results["logits"]

    def planes(self):
        """Every head of every cache, in the order of a pool."""
        return np.concatenate([cache[0] for cache in self._caches.values()])
