"""Rotary position embedding (Su et al., 2021): RotaryEmbedding, and the rotation that attention includes."""

import numpy as np

from clinfer_server.passes.expansion.attention_core import (
    END,
    by_token,
    count_to,
    heads_first,
    ints,
    part,
    split_heads,
)
from clinfer_server.passes.expansion.builder import Builder
from clinfer_server.passes.expansion.table import expansion


def rotate(out: Builder, x: str, cos: str, sin: str, *, interleaved: bool) -> str:
    """Turns pairs of channels. Those beyond the pairs that there are angles for stay as they are.

    `x` is [batch, length, heads, head size], and the cosines and sines are [batch or 1, length, pairs].
    """
    count = out.fixed_size(cos, 2)
    if (unturned := out.fixed_size(x, 3) - 2 * count) < 0 or out.rank(cos) != 3:
        raise ValueError(f"the angles do not fit {x!r}")
    axis, of_pairs, of_angles = (4, (count, 2), (count, 1)) if interleaved else (3, (2, count), (1, count))
    pairs = out.reshape(part(out, x, 3, 0, 2 * count) if unturned else x, 0, 0, 0, *of_pairs)
    partners = out.emit("Slice", pairs, ints(-1), ints(-END), ints(axis), ints(-1))
    cos, sin = (out.reshape(each, 0, 0, 1, *of_angles) for each in (cos, sin))
    signs = np.array([-1, 1] if interleaved else [[-1], [1]], out.dtype(x))
    sin = out.emit("Mul", sin, signs)
    turned = out.add(out.emit("Mul", pairs, cos), out.emit("Mul", partners, sin))
    turned = by_token(out, turned, x, out.fixed_size(x, 2), 2 * count)
    return out.emit("Concat", turned, part(out, x, 3, 2 * count, END), axis=3) if unturned else turned


@expansion("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    out: Builder,
    x: str,
    positions: str,
    cos_cache: str,
    sin_cache: str,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> str | None:
    """Packed batching only lifts ONNX Runtime's check that the length is within the caches'."""
    rank, width = out.rank(x), 2 * out.fixed_size(cos_cache, 1)
    if scale != 1 or rotary_embedding_dim not in (0, width):
        return None
    if out.rank(positions) < 2:  # the first position of every row
        steps = out.cast(count_to(out, out.size(x, rank - 2)), np.int64)
        positions = out.add(out.reshape(positions, 1, 1), steps)
    heads = (
        heads_first(out, x) if rank == 4 else split_heads(out, x, num_heads or out.fixed_size(x, 2) // width)
    )
    cos, sin = (out.emit("Gather", cache, positions) for cache in (cos_cache, sin_cache))
    turned = rotate(out, heads, cos, sin, interleaved=bool(interleaved))
    return heads_first(out, turned) if rank == 4 else out.reshape(turned, 0, 0, out.fixed_size(x, 2))
