"""Tiny models with state."""

import numpy as np

from tests.onnx_text import parse


def accumulator(width=4):
    """`y` is the sum of the rows of a table that `i` has picked so far. An index past 9 fails the step."""
    text = f"""g (int64[N] i, float[N, {width}] sum) => (float[N, {width}] y, float[N, {width}] next) {{
        x = Gather(table, i); next = Add(sum, x); y = Neg(next)
    }}"""
    table = -np.arange(10, dtype=np.float32)[:, None].repeat(width, 1)
    return parse(text, table=table).SerializeToString()


STATE = {"sum": "next"}


def add(sequence, number, **options):
    return sequence.run({"i": np.array([number])}, **options)["y"][0, 0]


def doubler():
    return parse(
        "g (float[N, M] x) => (float[N, M] y, float[N, M] z) { y = Add(x, x); z = Neg(x) }"
    ).SerializeToString()
