"""Scaled dot-product attention in ONNX's plain operators, which every attention expansion ends in.

A tensor with heads is [batch, heads, length, head size], unless its function says otherwise.
"""

from collections.abc import Callable

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.passes.expansion.builder import Builder, Operand

END = np.iinfo(np.int64).max
"""As a slice's end, the end of any axis."""


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


def part(out: Builder, x: str, axis: int, start: int | str, end: int | str) -> str:
    """A slice. An end that is a tensor is a one-element vector."""
    return out.emit("Slice", x, *(ints(n) if isinstance(n, int) else n for n in (start, end)), ints(axis))


def count_to(out: Builder, size: str) -> str:
    """0, 1, 2 and so on as int32, below a size that is a one-element vector."""
    return out.emit("Range", np.int32(0), out.cast(out.reshape(size), np.int32), np.int32(1))


def least(out: Builder, a: Operand, b: Operand) -> str:
    """Min takes integers only since opset 12."""
    return out.emit("Where", out.emit("Less", b, a), b, a)


def greatest(out: Builder, a: Operand, b: Operand) -> str:
    return out.emit("Where", out.emit("Less", a, b), b, a)


def heads_first(out: Builder, x: str) -> str:
    """From [batch, length, heads, head size], or back."""
    return out.transpose(x, 0, 2, 1, 3)


def split_heads(out: Builder, x: str, heads: int) -> str:
    """From [batch, length, hidden size] to [batch, length, heads, head size]."""
    if out.rank(x) != 3 or heads < 1 or out.fixed_size(x, 2) % heads:
        raise ValueError(f"{x!r} does not have {heads} heads")
    return out.reshape(x, 0, 0, heads, out.fixed_size(x, 2) // heads)


def by_token(out: Builder, x: str, like: str, *sizes: int) -> str:
    """`x` as [batch, length, *sizes].

    Broadcasting loses the names of the first two. Since opset 14, inference can take them from `like`.
    """
    return out.reshape(x, *((out.size(like, 0), out.size(like, 1)) if out.opset >= 14 else (0, 0)), *sizes)


def _repeat_heads(out: Builder, x: str, heads: int) -> str:
    """Each head as often in a row as it takes to have so many. The compiler makes no copy for this."""
    own, head_size = out.fixed_size(x, 1), out.fixed_size(x, 3)
    if heads % own:
        raise ValueError(f"{heads} heads cannot share {own}")
    if heads == own:
        return x
    single = out.emit("Unsqueeze", heads_first(out, x), axes=[3])
    repeated = out.emit("Expand", single, ints(heads // own, 1))
    return heads_first(out, out.reshape(repeated, 0, 0, heads, head_size))


def attend(
    out: Builder, query: str, key: str, value: str, *, scale: float, adjust: Callable[[str], str]
) -> str:
    """`softmax(adjust(scale * query @ key.T)) @ value`, as [batch, length, hidden size].

    A scale of 0 stands for the inverse root of the head size. `adjust` applies biases and masks, in float32.
    """
    heads, hidden_size = out.fixed_size(query, 1), out.fixed_size(query, 1) * out.fixed_size(value, 3)
    key, value = (_repeat_heads(out, out.widened(x), heads) for x in (key, value))
    products = out.emit("MatMul", out.widened(query), out.transpose(key, 0, 1, 3, 2))
    scores = adjust(out.emit("Mul", products, np.float32(scale or out.fixed_size(query, 3) ** -0.5)))
    weights = out.emit("Softmax", scores, axis=3)
    results = heads_first(out, out.narrowed(out.emit("MatMul", weights, value), query))
    return by_token(out, results, heads_first(out, query), hidden_size)
