"""Tiny decoders with key-value caches, whose names say nothing about what their inputs are."""

import numpy as np
import onnx

from tests.onnx_text import parse
from tests.opencl.harness import noise

WIDTH, WORDS = 8, 11


def _layer(number, source, *, has_past=True, suffix=""):
    """Causal attention. The keys also serve as values."""
    n, total = f"{number}{suffix}", f"all{number}{suffix}"
    joined = f"Concat <axis = 1> (old{number}, new{n})" if has_past else f"Identity(new{n})"
    return f"""
        new{n} = MatMul({source}, keys{number}); {total} = {joined}
        turned{n} = Transpose <perm = [0, 2, 1]> ({total}); scores{n} = MatMul({source}, turned{n})
        masked{n} = Add(scores{n}, bias{suffix}); weights{n} = Softmax(masked{n})
        mixed{n} = MatMul(weights{n}, {total}); sum{n} = Add(mixed{n}, {source})
        x{number + 1}{suffix} = Mul(sum{n}, gain{number})
    """


def _body(layers, *, has_past=True, suffix=""):
    s = suffix
    text = f"""
        x0{s} = Gather(table, a); visible{s} = Cast <to = 1> (b); logs{s} = Log(visible{s})
        bias{s} = Unsqueeze(logs{s}, one)
    """
    text += "".join(_layer(n, f"x{n}{s}", has_past=has_past, suffix=s) for n in range(layers))
    return text + f"y{s} = MatMul(x{layers}{s}, head)"


def _results(layers, suffix=""):
    caches = (f"float[B, ?, {WIDTH}] all{n}{suffix}" for n in range(layers))
    return ", ".join([f"float[B, ?, {WORDS}] y{suffix}", *caches])


def decoder(layers=2, *, sizes=("B", "S", "P", "T", WIDTH), merged=False):
    """`sizes` are the batch, tokens, past, mask and a cache's width. With `merged`, `c` picks a branch."""
    batch, tokens, past, total, width = sizes
    inputs = [f"int64[{batch}, {total}] b", f"int64[{batch}, {tokens}] a"]
    inputs += (f"float[{batch}, {past}, {width}] old{n}" for n in range(layers))
    body = _body(layers)
    if merged:
        inputs.append("bool[1] c")
        then, otherwise = (
            f"{s} () => ({_results(layers, s)}) {{ {_body(layers, has_past=s == 'then', suffix=s)} }}"
            for s in ("then", "else")
        )
        names = ", ".join(["y", *(f"all{n}" for n in range(layers))])
        body = f"{names} = If <then_branch = {then}, else_branch = {otherwise}> (c)"
    weights = {f"keys{n}": noise(WIDTH, WIDTH, seed=n) / WIDTH for n in range(layers)}
    weights |= {f"gain{n}": 0.5 + noise(WIDTH, seed=n) / 8 for n in range(layers)}
    weights |= {"table": noise(WORDS, WIDTH), "head": noise(WIDTH, WORDS), "one": np.array([1])}
    return parse(
        f"g ({', '.join(inputs)}) => ({_results(layers)}) {{ {body} }}", **weights
    ).SerializeToString()


def request(model, batch, tokens, past):
    names = [each.name for each in onnx.load_from_string(model).graph.input]
    feeds = {
        "a": np.arange(batch * tokens).reshape(batch, tokens) % WORDS,
        "b": np.ones((batch, past + tokens), np.int64),
        "c": np.array([past > 0]),
    }
    return {name: feeds.get(name, noise(batch, past, WIDTH, seed=seed)) for seed, name in enumerate(names)}
