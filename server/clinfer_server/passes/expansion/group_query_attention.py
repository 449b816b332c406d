"""GroupQueryAttention: causal attention with grouped heads, rotary embedding and a key-value cache."""

from collections.abc import Sequence

import numpy as np

from clinfer_server.passes.expansion.attention_core import (
    END,
    attend,
    count_to,
    heads_first,
    ints,
    least,
    part,
    split_heads,
)
from clinfer_server.passes.expansion.builder import Builder
from clinfer_server.passes.expansion.kv_cache import (
    Cache,
    Positions,
    append,
    concatenate,
    positions_at_end,
    positions_of,
    slide,
)
from clinfer_server.passes.expansion.rotary import rotate
from clinfer_server.passes.expansion.table import expansion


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
    sliding_window_cache: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
    only_appends: int = 0,
) -> list[str] | None:
    """`only_appends` is no attribute of a file's: see `passes/state/attention.py`."""
    if bool(key) != bool(value) or bool(past_key) != bool(past_value) or k_scale or v_scale:
        return None
    if key and out.shape(key)[1] == 0:  # a layer that shares another's cache
        return None
    if local_window_size == 0 or (local_window_size > 0 and not causal):
        return None
    if sliding_window_cache and (local_window_size < 0 or not past_key or attention_bias):
        return None
    total = out.reshape(out.cast(total_sequence_length, np.int64), 1)
    positions = (positions_at_end if only_appends else positions_of)(
        out, seqlens_k, out.size(query, 1), total
    )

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
    query, *news = (heads_first(out, x) for x in (*_apart(out, parts, num_heads), value))

    if sliding_window_cache:
        cache = slide(out, (past_key, past_value), news, positions, local_window_size)
    elif past_key:
        cache = (concatenate if only_appends else append)(out, (past_key, past_value), news, positions, total)
    else:
        cache = Cache(news, news, positions)
    # A sink is one more key, of which the score is given and the value is zero.
    sink = head_sink or (out.constant(np.float32(0)) if smooth_softmax == 1 else "")
    key, value = (out.emit("Pad", x, ints(0, 0, 0, 0, 0, 0, 1, 0)) if sink else x for x in cache.attended)
    if sink and attention_bias:
        attention_bias = out.emit("Pad", attention_bias, ints(0, 0, 0, 0, 0, 0, 0, 1))
    keys = count_to(out, out.size(key, 2))
    is_visible = _visible(out, cache.positions, keys, local_window_size, is_causal=bool(causal))

    def adjust(scores: str) -> str:
        if softcap > 0:
            scores = out.emit("Tanh", out.emit("Div", scores, np.float32(softcap)))
            scores = out.emit("Mul", scores, np.float32(softcap))
        scores = out.add(scores, out.widened(attention_bias))
        scores = out.emit("Where", is_visible, scores, np.float32(-np.inf))
        if not sink:
            return scores
        is_key = out.emit("Less", keys, out.cast(out.size(cache.attended[0], 2), np.int32))
        return out.emit("Where", is_key, scores, out.reshape(out.widened(sink), -1, 1, 1))

    return [attend(out, query, key, value, scale=scale, adjust=adjust), *cache.presents]


def _apart(out: Builder, parts: Sequence[str], heads: int) -> Sequence[str]:
    """The queries and the keys."""
    return (
        parts if len(parts) == 2 else [part(out, parts[0], 2, *span) for span in ((0, heads), (heads, END))]
    )


def _normalised(out: Builder, x: str, weight: str, epsilon: float) -> str:
    wide = out.widened(x)
    squares = out.emit("ReduceMean", out.emit("Mul", wide, wide), axes=[3])
    unit = out.emit("Div", wide, out.emit("Sqrt", out.emit("Add", squares, np.float32(epsilon))))
    return out.narrowed(out.emit("Mul", unit, out.widened(weight)), x)


def _visible(out: Builder, positions: Positions, keys: str, window: int, *, is_causal: bool) -> str:
    """Which keys each query sees, [batch, 1, length or 1, keys]. Padding sees what the last token does."""
    newest = least(out, positions.queries, positions.last) if is_causal else positions.last
    age = out.emit("Sub", out.emit("Unsqueeze", newest, axes=[1, 3]), keys)
    is_visible = out.emit("Greater", age, np.int32(-1))
    if 0 < window < 2**31:
        return out.emit("And", is_visible, out.emit("Less", age, np.int32(window)))
    return is_visible
