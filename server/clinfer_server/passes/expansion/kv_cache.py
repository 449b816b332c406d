"""GroupQueryAttention's key-value cache, of which each row uses a length of its own.

Those lengths stay on the device, and only the greatest decides a shape. Keys and values come as pairs of
tensors, each [batch, heads, entries, head size].
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clinfer_server.passes.expansion.attention_core import count_to, greatest, ints, least, part
from clinfer_server.passes.expansion.builder import Builder


class Positions(NamedTuple):
    """Where each row's tokens lie, as int32."""

    first: str
    """Of its first new token, [batch, 1]."""
    last: str
    """Of its last token that is not padding, [batch, 1]."""
    queries: str
    """Of each new token, [batch, length]."""


class Cache(NamedTuple):
    presents: Sequence[str]
    attended: Sequence[str]
    """The entries that the queries may see."""
    positions: Positions
    """In `attended`."""


def positions_of(out: Builder, seqlens_k: str, length: str, total: str) -> Positions:
    """A row that is shorter than the queries is a prompt with padding at its end."""
    given = out.reshape(seqlens_k, 0 if out.rank(seqlens_k) else 1, 1)
    # The Gather's bounds check fails the request unless 0 <= seqlens_k < total.
    given = out.emit("Where", out.emit("Less", given, np.int32(0)), np.int32(2**31 - 1), given)
    last = out.emit("Gather", count_to(out, total), given)
    first = out.emit("Sub", last, out.cast(out.emit("Sub", length, ints(1)), np.int32))
    first = greatest(out, first, np.int32(0))
    return Positions(first, last, out.add(first, count_to(out, length)))


def positions_at_end(out: Builder, seqlens_k: str, length: str, total: str) -> Positions:
    """For rows with no padding. The Gather's bounds check fails the request if one has any."""
    given = out.reshape(seqlens_k, 0 if out.rank(seqlens_k) else 1, 1)
    is_full = out.emit("Equal", given, out.cast(out.emit("Sub", total, ints(1)), np.int32))
    own, out.prefix = out.prefix, "a sequence's attention_mask must be all ones"
    zero = out.emit("Gather", np.zeros(1, np.int32), out.emit("Where", is_full, np.int32(0), np.int32(1)))
    out.prefix = own
    last = out.emit("Add", given, zero)
    first = out.emit("Sub", last, out.cast(out.emit("Sub", length, ints(1)), np.int32))
    return Positions(first, last, out.add(first, count_to(out, length)))


def concatenate(
    out: Builder, pasts: Sequence[str], news: Sequence[str], positions: Positions, total: str
) -> Cache:
    """For rows with no padding. The Reshape fails the request unless that makes `total` entries."""
    presents = [out.emit("Concat", past, new, axis=2) for past, new in zip(pasts, news, strict=True)]
    heads, head_size = out.fixed_size(news[0], 1), out.fixed_size(news[0], 3)
    return Cache(presents, [out.reshape(x, 0, heads, total, head_size) for x in presents], positions)


def append(
    out: Builder, pasts: Sequence[str], news: Sequence[str], positions: Positions, total: str
) -> Cache:
    """The cache grows to `total`, but by no more than the new entries. A preallocated one keeps its size."""
    growth = greatest(out, out.emit("Sub", total, out.size(pasts[0], 2)), np.int64(0))
    presents = _joined(out, pasts, news, positions.first, least(out, growth, out.size(news[0], 2)))
    attended = [_with_heads(out, part(out, x, 2, 0, total), news[0]) for x in presents]
    return Cache(presents, attended, positions)


def slide(
    out: Builder, pasts: Sequence[str], news: Sequence[str], positions: Positions, window: int
) -> Cache:
    """A cache of a fixed size. When it is full, it drops all that the window has left behind."""
    capacity, one = out.size(pasts[0], 2), np.int32(1)
    kept = out.emit("Gather", slots := count_to(out, capacity), ints(window - 1))  # fails if it is too small
    capacity = out.cast(capacity, np.int32)
    stride = out.emit("Sub", capacity, kept)

    def dropped(tokens: str) -> str:
        beyond = greatest(out, out.emit("Sub", out.emit("Sub", tokens, kept), one), np.int32(0))
        return out.emit("Mul", out.emit("Div", beyond, stride), stride)

    before, after = dropped(positions.first), dropped(out.emit("Add", positions.last, one))
    positions = Positions(*(out.emit("Sub", each, before) for each in positions))
    attended = _joined(out, pasts, news, positions.first, out.size(news[0], 2))
    sources = least(out, out.add(out.emit("Sub", after, before), slots), positions.last)
    sources = _for_each_element(out, out.emit("Unsqueeze", sources, axes=[1, 3]), news[0])
    return Cache([out.emit("GatherElements", x, sources, axis=2) for x in attended], attended, positions)


def _joined(out: Builder, pasts: Sequence[str], news: Sequence[str], first: str, growth: str) -> list[str]:
    """Each row's past, then its new entries, then zeros: a preallocated cache may hold anything there.

    Each element is chosen where it is written, so one kernel copies the past and adds to it.
    """
    pads = out.emit("Concat", ints(0, 0, 0, 0, 0, 0), growth, ints(0), axis=0)
    pasts = [_with_heads(out, out.emit("Pad", x, pads), news[0]) for x in pasts]
    slots = out.emit("Sub", count_to(out, out.size(pasts[0], 2)), first)
    slots, length = out.emit("Unsqueeze", slots, axes=[1, 3]), out.cast(out.size(news[0], 2), np.int32)
    is_past, is_filled = out.emit("Less", slots, np.int32(0)), out.emit("Less", slots, length)
    sources = out.emit("Where", out.emit("Xor", is_past, is_filled), slots, np.int32(0))
    sources, zero = _for_each_element(out, sources, news[0]), np.zeros((), out.dtype(news[0]))
    fresh = [out.emit("Where", is_filled, out.emit("GatherElements", x, sources, axis=2), zero) for x in news]
    return [out.emit("Where", is_past, past, x) for past, x in zip(pasts, fresh, strict=True)]


def _with_heads(out: Builder, x: str, like: str) -> str:
    """Checks the number and the size of the heads, and tells inference of them."""
    return out.reshape(x, 0, out.fixed_size(like, 1), 0, out.fixed_size(like, 3))


def _for_each_element(out: Builder, entries: str, like: str) -> str:
    return out.emit("Expand", entries, ints(out.fixed_size(like, 1), 1, out.fixed_size(like, 3)))
