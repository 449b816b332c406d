"""Attention, QAttention and MultiHeadAttention, which share their masks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from clinfer_server.passes.expansion.attention_core import attend, count_to, heads_first, ints, split_heads
from clinfer_server.passes.expansion.builder import Builder
from clinfer_server.passes.expansion.quantised import integer_matmul
from clinfer_server.passes.expansion.rotary import rotate
from clinfer_server.passes.expansion.table import expansion

_MASK_FILTER_VALUE = -10000.0
_ROTARY_BASE = 10000.0


@expansion("com.microsoft.Attention")
def attention(
    out: Builder,
    x: str,
    weights: str,
    bias: str = "",
    mask_index: str = "",
    past: str = "",
    attention_bias: str = "",
    **attributes: Any,
) -> list[str] | None:
    projected = out.add(out.emit("MatMul", x, weights), bias)
    return _self_attention(out, projected, mask_index, past, attention_bias, **attributes)


@expansion("com.microsoft.QAttention")
def quantised_attention(
    out: Builder,
    x: str,
    weights: str,
    bias: str = "",
    x_scale: str = "",
    weight_scale: str = "",
    mask_index: str = "",
    x_zero_point: str = "",
    weight_zero_point: str = "",
    past: str = "",
    **attributes: Any,
) -> list[str] | None:
    projected = integer_matmul(out, x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point, bias)
    return _self_attention(out, projected, mask_index, past, "", **attributes)


def _self_attention(
    out: Builder,
    projected: str,
    mask: str,
    past: str,
    attention_bias: str,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> list[str] | None:
    """`projected` has the queries, the keys and the values side by side."""
    if past_present_share_buffer:
        return None
    sizes = qkv_hidden_sizes or [out.fixed_size(projected, 2) // 3] * 3
    query, key, value = (split_heads(out, x, num_heads) for x in out.split(projected, sizes, 2))
    positions = _positions(out, query, out.size(past, 3) if past else "")
    if do_rotary:
        angles = _angles(out, positions, rotary_embedding_dim or out.fixed_size(query, 3))
        cos, sin = (out.narrowed(out.emit(op, angles), query) for op in ("Cos", "Sin"))
        query, key = (rotate(out, x, cos, sin, interleaved=False) for x in (query, key))
    query, key, value = (heads_first(out, x) for x in (query, key, value))
    present = ""
    if past or out.wants(1):
        present = out.emit("Concat", *(out.emit("Unsqueeze", x, axes=[0]) for x in (key, value)), axis=0)
        present = out.emit("Concat", past, present, axis=3) if past else present
        key, value = (out.emit("Gather", present, np.int64(number)) for number in (0, 1))
    adjust = _masking(out, key, mask, mask_filter_value, positions if unidirectional else "", attention_bias)
    return [attend(out, query, key, value, scale=scale, adjust=adjust), present]


@expansion("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    out: Builder,
    query: str,
    key: str = "",
    value: str = "",
    bias: str = "",
    key_padding_mask: str = "",
    attention_bias: str = "",
    past_key: str = "",
    past_value: str = "",
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
) -> list[str] | None:
    """Keys and values that already have their heads first are a cache, with their bias in them."""
    is_cached = bool(key) and out.rank(key) == 4
    if bool(past_key) != bool(past_value) or (is_cached and past_key):
        return None
    if is_cached:
        parts = [split_heads(out, query, num_heads), heads_first(out, key), heads_first(out, value)]
    else:
        parts = [each for x in (query, key, value) if x for each in _unpacked(out, x, num_heads)]
    query, key, value = parts
    if bias:
        sizes = [num_heads * out.fixed_size(x, 3) for x in parts]
        biases = [out.reshape(each, num_heads, -1) for each in out.split(bias, sizes, 0)]
        query = out.add(query, biases[0])
        key, value = (key, value) if is_cached else (out.add(key, biases[1]), out.add(value, biases[2]))
    is_as_long = _is_same_size(out, query, key, 1)
    last_keys = _positions(out, query, out.size(past_key, 2) if past_key else "") if unidirectional else ""
    query, key, value = (heads_first(out, x) for x in (query, key, value))
    if past_key:
        key, value = out.emit("Concat", past_key, key, axis=2), out.emit("Concat", past_value, value, axis=2)
    if last_keys and not is_as_long:  # In ONNX Runtime, the last query sees every key.
        is_last = out.emit("Equal", last_keys, out.emit("Gather", last_keys, ints(-1)))
        last_keys = out.emit("Where", is_last, out.cast(out.size(key, 2), np.int32), last_keys)
    adjust = _masking(out, key, key_padding_mask, mask_filter_value, last_keys, attention_bias)
    return [attend(out, query, key, value, scale=scale, adjust=adjust), key, value]


def _unpacked(out: Builder, x: str, heads: int) -> list[str]:
    """The tensors, each [batch, length, heads, head size], of which a packed one has two or three."""
    if out.rank(x) != 5:
        return [split_heads(out, x, heads)]
    return [out.emit("Gather", x, np.int64(number), axis=3) for number in range(out.fixed_size(x, 3))]


def _is_same_size(out: Builder, a: str, b: str, axis: int) -> bool:
    size = out.shape(a)[axis]
    return size is not None and size == out.shape(b)[axis]


def _positions(out: Builder, query: str, past_length: str) -> str:
    """Of the tokens of a query that is [batch, length, ...], as an int32 vector."""
    return out.add(count_to(out, out.size(query, 1)), past_length and out.cast(past_length, np.int32))


def _angles(out: Builder, positions: str, width: int) -> str:
    frequencies = (_ROTARY_BASE ** (-np.arange(0, width, 2) / width)).astype(np.float32)
    return out.emit("Mul", out.reshape(out.cast(positions, np.float32), 1, -1, 1), frequencies)


def _masking(
    out: Builder, key: str, mask: str, filter_value: float, last_keys: str, bias: str
) -> Callable[[str], str]:
    """What is added to the scores. `last_keys` has the last key that each query sees, if it is causal."""
    keys, addend = count_to(out, out.size(key, 2)), ""
    if mask:
        addend = out.emit(
            "Where", _is_unmasked(out, mask, key, keys), np.float32(0), np.float32(filter_value)
        )
    if last_keys:
        is_later = out.emit("Greater", keys, out.emit("Unsqueeze", last_keys, axes=[1]))
        addend = out.emit("Where", is_later, np.finfo(np.float32).min, addend or np.float32(0))
    return lambda scores: out.add(scores, out.widened(bias), addend)


def _is_unmasked(out: Builder, mask: str, key: str, keys: str) -> str:
    """Booleans that broadcast to the scores. `keys` has the keys' positions."""
    if (rank := out.rank(mask)) != 1:
        axes = {2: [1, 2], 3: [1]}[rank]
        return out.emit("Unsqueeze", out.emit("Greater", mask, np.int32(0)), axes=axes)

    def is_before(positions: str) -> str:
        return out.emit("Less", keys, out.emit("Unsqueeze", positions, axes=[1, 2, 3]))

    batch = out.size(key, 0)
    if _is_same_size(out, mask, key, 0):
        return is_before(mask)
    if isinstance(out.shape(mask)[0], str) and out.shape(key)[0] is None:
        return is_before(out.reshape(mask, batch))  # Inference has lost the batch's name; Reshape checks it.
    # Each row's end comes first. Its start follows if the vector has exactly two numbers for each row.
    rows, has_starts = count_to(out, batch), out.emit("Equal", out.size(mask, 0), out.add(batch, batch))
    offset = out.cast(out.emit("Where", has_starts, batch, np.int64(0)), np.int32)
    starts = out.emit("Where", has_starts, out.emit("Gather", mask, out.add(rows, offset)), np.int32(0))
    return out.emit("And", is_before(out.emit("Gather", mask, rows)), out.emit("Not", is_before(starts)))
