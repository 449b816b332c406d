"""Fragmentation: a large message on a gRPC stream is sent as several small ones.

grpcio copies a message several times, each time into new memory. Small pieces stay in the processor's
cache and reuse the same memory, and the receiver works on one while the sender prepares the next.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from clinfer.errors import InvalidArgumentError
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire.alignment import aligned_bytes
from clinfer.wire.fields import MAX_MESSAGE_BYTES, Buffer, parse, prefix, split

METADATA = ("clinfer-fragments", "1")
"""A caller who sends this can take fragmented replies."""

FRAGMENT_BYTES = 1 << 20

# WorkloadResponse has the same two fields.
_FRAGMENT = pb.WorkloadRequest.FRAGMENT_FIELD_NUMBER
_MARK = pb.WorkloadRequest(whole_size=1).SerializeToString()[:1]


def keep_freed_memory() -> None:
    """Stop glibc from returning a message's copies to the system, only to fault them in for the next one.

    It keeps twice the largest block that was ever freed; see M_MMAP_THRESHOLD in mallopt(3).
    """
    np.empty(8 * FRAGMENT_BYTES, np.uint8)


def cut(parts: Sequence[Buffer]) -> Iterable[bytes]:
    size = sum(map(len, parts))
    return (b"".join(parts),) if size <= FRAGMENT_BYTES else _fragments(parts, size)


def join(first: bytes, following: Iterator[bytes]) -> Buffer:
    """The whole message that starts with `first`, which may be all of it."""
    if not first.startswith(_MARK):
        return first
    size, piece = _read(first)
    if size > MAX_MESSAGE_BYTES:
        raise InvalidArgumentError(f"a message may have {MAX_MESSAGE_BYTES} bytes, got {size}")
    whole = aligned_bytes(size).data
    filled = 0
    while 0 < len(piece) <= size - filled:
        whole[filled : filled + len(piece)] = piece
        filled += len(piece)
        if filled == size:
            return whole
        _, piece = _read(next(following, b""))
    raise InvalidArgumentError(f"the fragments of a message of {size} bytes do not add up after {filled}")


def _fragments(parts: Sequence[Buffer], size: int) -> Iterator[bytes]:
    head = pb.WorkloadRequest(whole_size=size).SerializeToString()
    pieces: list[Buffer] = []
    held = 0
    for part in parts:
        rest = memoryview(part)
        while rest:
            pieces.append(rest[: FRAGMENT_BYTES - held])
            rest = rest[len(pieces[-1]) :]
            held += len(pieces[-1])
            if held == min(size, FRAGMENT_BYTES):
                yield b"".join((head, prefix(_FRAGMENT, held), *pieces))
                pieces, size, held = [], size - held, 0


def _read(message: bytes) -> tuple[int, memoryview]:
    head, values = split(message, _FRAGMENT, 2)
    return parse(pb.WorkloadRequest, head).whole_size, memoryview(message)[values[0] if values else slice(0)]
