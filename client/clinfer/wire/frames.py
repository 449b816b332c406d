"""The local socket's framing, as docs/protocol.md describes it."""

import socket
import struct
from collections.abc import Sequence

from clinfer.wire.alignment import aligned_bytes
from clinfer.wire.fields import MAX_MESSAGE_BYTES, Buffer

MAGIC = b"clinfer1"
"""The server's greeting is this, then its 16-byte instance."""

# A request's code is one of these. A reply's code is a gRPC status.
AUTHENTICATE, IMPORT_INPUTS, IMPORT_OUTPUTS, CLEAR_IMPORTED, ENQUEUE_WORKLOAD, WARM_UP_WORKLOAD = range(1, 7)
OPEN_SESSION = 7
OK = 0

HEADER = struct.Struct("<II")
"""The body's length, then the code."""

FIRST_READ = 4096
"""A frame up to this size arrives in one system call."""

MAX_DESCRIPTORS = 253
"""Linux's limit for one message."""

SEND_BUFFER_BYTES = 1 << 20
"""Lets an image go out in one system call, where the system allows so large a buffer."""


def pieces(code: int, parts: Sequence[Buffer]) -> Sequence[Buffer]:
    """A frame, whole if it is small. Joining a large one would copy its tensors."""
    if len(parts) == 1 and (size := len(parts[0])) <= FIRST_READ:  # as for a binding
        return (HEADER.pack(size, code) + parts[0],)
    size = sum(map(len, parts))
    frame = HEADER.pack(size, code), *parts
    return (b"".join(frame),) if size <= 8 * FIRST_READ else frame


def send(sock: socket.socket, code: int, parts: Sequence[Buffer], descriptors: Sequence[int] = ()) -> None:
    frame = pieces(code, parts)
    if descriptors:
        sent = socket.send_fds(sock, frame[:1], descriptors)
        frame = frame[0][sent:], *frame[1:]
    for piece in frame:
        if piece:
            sock.sendall(piece, socket.MSG_NOSIGNAL)


def check_partial(size: int, received: int, limit: int = MAX_MESSAGE_BYTES) -> None:
    """For a frame whose first read did not bring exactly its body."""
    if received > size:
        raise ConnectionAbortedError("a frame was sent before the last one was answered")
    if size > limit:
        raise ConnectionAbortedError(f"a frame may hold {limit} bytes, got {size}")


def finish_receiving(sock: socket.socket, start: bytes, limit: int = MAX_MESSAGE_BYTES) -> tuple[int, Buffer]:
    """The code and body of the frame whose first bytes were just read.

    Raises ConnectionAbortedError if the sender broke the rules of framing.
    """
    while len(start) < HEADER.size:
        more = sock.recv(HEADER.size - len(start))
        if not more:
            raise ConnectionResetError("the connection was closed")
        start += more
    size, code = HEADER.unpack_from(start)
    received = len(start) - HEADER.size
    if received == size:
        return code, start[HEADER.size :]
    check_partial(size, received, limit)
    body = aligned_bytes(size).data
    body[:received] = start[HEADER.size :]
    while received < size:
        count = sock.recv_into(body[received:], 0, socket.MSG_WAITALL)
        if not count:
            raise ConnectionResetError("the connection was closed in the middle of a frame")
        received += count
    return code, body
