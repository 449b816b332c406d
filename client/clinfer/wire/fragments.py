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


class Joiner:
    """Puts messages together as their fragments arrive."""

    def __init__(self) -> None:
        self._whole: memoryview | None = None
        self._filled = 0

    def add(self, message: bytes) -> Buffer | None:
        """The message that this completes, or is all of. None if there is more to come."""
        if self._whole is None and not message.startswith(_MARK):
            return message
        size, piece = _read(message)
        if self._whole is None:
            if size > MAX_MESSAGE_BYTES:
                raise InvalidArgumentError(f"a message may have {MAX_MESSAGE_BYTES} bytes, got {size}")
            self._whole, self._filled = aligned_bytes(size).data, 0
        whole, start = self._whole, self._filled
        if not 0 < len(piece) <= len(whole) - start:
            self.check_complete()
        self._filled += len(piece)
        whole[start : self._filled] = piece
        if self._filled < len(whole):
            return None
        self._whole = None
        return whole

    def check_complete(self) -> None:
        if self._whole is not None:
            raise InvalidArgumentError(
                f"the fragments of a message of {len(self._whole)} bytes do not add up after {self._filled}"
            )


def join(first: bytes, following: Iterator[bytes]) -> Buffer:
    """The whole message that starts with `first`, which may be all of it."""
    joiner, message = Joiner(), first
    while (whole := joiner.add(message)) is None:
        message = next(following, b"")
    return whole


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
