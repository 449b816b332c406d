"""GroupQueryAttention: causal attention with a key-value cache, of which each row uses its own length.

The lengths in `seqlens_k` stay on the device. Only `total_sequence_length` decides a shape.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clinfer_server.passes.expansion.attention_core import (
    END,
    attend,
    count_to,
    greatest,
    heads_first,
    ints,
    least,
    part,
    split_heads,
)
from clinfer_server.passes.expansion.builder import Builder
from clinfer_server.passes.expansion.rotary import rotate
from clinfer_server.passes.expansion.table import expansion

_INT32_MAX = np.int32(2**31 - 1)


class _Positions(NamedTuple):
    """Where each row's tokens lie in its cache, as int32."""

    first: str
    """Of its first new token, [batch, 1]."""
    last: str
    """Of its last token that is not padding, [batch, 1]."""
    queries: str
    """Of each new token, [batch, length]."""


@expansion("com.microsoft.GroupQueryAttention")
def group_query_attention(
    out: Builder,
    query: str,
    key: str = "",
    value: str = "",
    past_key: str = "",
    past_value: str = "",
    seqlens_k: str = "",
    total_sequence_length: str = "",
    cos_cache: str = "",
    sin_cache: str = "",
    position_ids: str = "",
    attention_bias: str = "",
    head_sink: str = "",
    k_scale: str = "",
    v_scale: str = "",
    q_norm_weight: str = "",
    k_norm_weight: str = "",
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
) -> list[str] | None:
    if bool(key) != bool(value) or bool(past_key) != bool(past_value) or k_scale or v_scale:
        return None
    if local_window_size == 0 or (local_window_size > 0 and not causal):
        return None
    length, total = out.size(query, 1), out.reshape(out.cast(total_sequence_length, np.int64), 1)
    positions = _positions(out, seqlens_k, length, total)

    if key:
        parts = [split_heads(out, query, num_heads), split_heads(out, key, kv_num_heads)]
        value = split_heads(out, value, kv_num_heads)
    else:  # The queries and keys stay together, so that one kernel turns both.
        packed = split_heads(out, query, num_heads + 2 * kv_num_heads)
        parts, value = [part(out, packed, 2, 0, -kv_num_heads)], part(out, packed, 2, -kv_num_heads, END)
    if q_norm_weight or k_norm_weight:
        pairs = zip(_apart(out, parts, num_heads), (q_norm_weight, k_norm_weight), strict=True)
        parts = [_normalised(out, x, weight, qk_norm_epsilon) for x, weight in pairs]
    if do_rotary:
        cos, sin = (out.emit("Gather", x, position_ids or positions.queries) for x in (cos_cache, sin_cache))
        parts = [rotate(out, x, cos, sin, interleaved=bool(rotary_interleaved)) for x in parts]
    query, *presents = (heads_first(out, x) for x in (*_apart(out, parts, num_heads), value))
    if past_key:
        presents = _appended(out, (past_key, past_value), presents, positions.first, length, total)
    key, value = (_first_entries(out, x, total) for x in presents)
    is_visible = _visible(out, positions, out.size(key, 2), local_window_size, is_causal=bool(causal))

    def adjust(scores: str) -> str:
        if softcap > 0:
            scores = out.emit("Tanh", out.emit("Div", scores, np.float32(softcap)))
            scores = out.emit("Mul", scores, np.float32(softcap))
        return out.emit(
            "Where", is_visible, out.add(scores, out.widened(attention_bias)), np.float32(-np.inf)
        )

    sink = head_sink or (out.constant(np.float32(0)) if smooth_softmax == 1 else "")
    return [attend(out, query, key, value, scale=scale, adjust=adjust, sink=sink), *presents]


def _apart(out: Builder, parts: Sequence[str], heads: int) -> Sequence[str]:
    """The queries and the keys."""
    return (
        parts if len(parts) == 2 else [part(out, parts[0], 2, *span) for span in ((0, heads), (heads, END))]
    )


def _positions(out: Builder, seqlens_k: str, length: str, total: str) -> _Positions:
    """A row that is shorter than the queries is a prompt with padding at its end."""
    given = out.reshape(seqlens_k, 0 if out.rank(seqlens_k) else 1, 1)
    # The Gather's bounds check fails the request unless 0 <= seqlens_k < total.
    given = out.emit("Where", out.emit("Less", given, np.int32(0)), _INT32_MAX, given)
    last = out.emit("Gather", count_to(out, total), given)
    first = out.emit("Sub", last, out.cast(out.emit("Sub", length, ints(1)), np.int32))
    first = greatest(out, first, np.int32(0))
    return _Positions(first, last, out.add(first, count_to(out, length)))


def _normalised(out: Builder, x: str, weight: str, epsilon: float) -> str:
    wide = out.widened(x)
    squares = out.emit("ReduceMean", out.emit("Mul", wide, wide), axes=[3])
    unit = out.emit("Div", wide, out.emit("Sqrt", out.emit("Add", squares, np.float32(epsilon))))
    return out.narrowed(out.emit("Mul", unit, out.widened(weight)), x)


def _appended(
    out: Builder, pasts: Sequence[str], news: Sequence[str], first: str, length: str, total: str
) -> list[str]:
    """Each row's past, then its new entries, then zeros: a preallocated cache may hold anything there.

    The cache grows to `total`, but by no more than the new entries. Each element is chosen where it is
    written, so the past is copied once.
    """
    heads, head_size = out.fixed_size(news[0], 1), out.fixed_size(news[0], 3)
    growth = greatest(out, out.emit("Sub", total, out.size(pasts[0], 2)), np.int64(0))
    pads = out.emit("Concat", ints(0, 0, 0, 0, 0, 0), least(out, growth, length), ints(0), axis=0)
    pasts = [out.reshape(out.emit("Pad", x, pads), 0, heads, 0, head_size) for x in pasts]
    slots = out.emit("Sub", count_to(out, out.size(pasts[0], 2)), first)
    slots = out.emit("Unsqueeze", slots, axes=[1, 3])
    is_past, is_filled = (out.emit("Less", slots, end) for end in (np.int32(0), out.cast(length, np.int32)))
    sources = out.emit("Where", out.emit("Xor", is_past, is_filled), slots, np.int32(0))
    sources, zero = out.emit("Expand", sources, ints(heads, 1, head_size)), np.zeros((), out.dtype(news[0]))
    fresh = [out.emit("Where", is_filled, out.emit("GatherElements", x, sources, axis=2), zero) for x in news]
    return [out.emit("Where", is_past, past, x) for past, x in zip(pasts, fresh, strict=True)]


def _first_entries(out: Builder, cache: str, count: str) -> str:
    """The part of a cache that any row uses. Inference loses the fixed sizes in a Slice with an open end."""
    return out.reshape(
        part(out, cache, 2, 0, count), 0, out.fixed_size(cache, 1), 0, out.fixed_size(cache, 3)
    )


def _visible(out: Builder, positions: _Positions, key_count: str, window: int, *, is_causal: bool) -> str:
    """Which keys each query sees, [batch, 1, length or 1, keys]. Padding sees what the last token does."""
    newest = least(out, positions.queries, positions.last) if is_causal else positions.last
    age = out.emit("Sub", out.emit("Unsqueeze", newest, axes=[1, 3]), count_to(out, key_count))
    is_visible = out.emit("Greater", age, np.int32(-1))
    if 0 < window < _INT32_MAX:
        return out.emit("And", is_visible, out.emit("Less", age, np.int32(window)))
    return is_visible
