"""RelativePositionBias: T5's bias for attention, by a bucket of the distance from query to key."""

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.passes.expansion.attention_core import count_to, greatest, least
from clinfer_server.passes.expansion.builder import Builder
from clinfer_server.passes.expansion.table import expansion

_MAX_DISTANCE = 1 << 16


@expansion("com.microsoft.RelativePositionBias")
def relative_position_bias(
    out: Builder,
    table: str,
    query_length: str,
    key_length: str,
    *,
    max_distance: int,
    is_bidirectional: int = 0,
) -> str | None:
    """The table is declared as [buckets, heads], but stored column by column."""
    buckets, heads = out.fixed_size(table, 0), out.fixed_size(table, 1)
    one_way = buckets // 2 if is_bidirectional else buckets
    if not 0 < one_way // 2 < max_distance <= _MAX_DISTANCE:
        return None
    earlier = _buckets(one_way, max_distance)
    later = one_way + earlier[1:] if is_bidirectional else np.zeros_like(earlier[1:])
    by_offset = out.emit("Gather", out.reshape(table, 1, heads, buckets), np.r_[earlier[::-1], later], axis=2)
    queries = out.emit("Unsqueeze", count_to(out, query_length), axes=[1])
    offsets = out.emit("Sub", count_to(out, key_length), out.emit("Sub", queries, np.int32(max_distance)))
    offsets = least(out, greatest(out, offsets, np.int32(0)), np.int32(2 * max_distance))
    return out.emit("Gather", by_offset, offsets, axis=2)


def _buckets(count: int, max_distance: int) -> Array:
    """For each distance up to the greatest. Half of the buckets are exact, and the rest are logarithmic."""
    exact = count // 2
    far = np.arange(exact, max_distance + 1, dtype=np.float32)
    steps = np.log(far / exact) / np.log(np.float32(max_distance / exact)) * (count - exact)
    return np.concatenate([np.arange(exact), np.minimum(exact + steps.astype(np.int64), count - 1)])
