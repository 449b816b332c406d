"""The protocol between the server and its child processes: pickled messages in frames on a Unix socket."""

import copyreg
import errno
import importlib
import os
import pickle
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import IntEnum
from types import SimpleNamespace
from typing import Any

import numpy as np

from clinfer.errors import ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer.wire import frames
from clinfer_server.graph.pages import IDENTITY_BYTES, FileMapping, map_descriptor, mapping_of

_LARGEST_BODY = (1 << 32) - 1
_MOST_DESCRIPTORS = 16
_TRUNCATED = int(socket.MSG_CTRUNC)


class Code(IntEnum):
    FORK = 1
    KILL = 2
    """Those two are for the fork server, and the next four for a network's worker."""
    CALL = 3
    LOAD = 4
    RUN = 5
    UNLOAD = 6
    DONE = 7
    FAILED = 8
    MESSAGE = 9
    RAISED = 10
    LOG = 11
    """The last three are for a compile worker."""


def send(sock: socket.socket, code: Code, message: object, descriptors: Sequence[int] = ()) -> None:
    frames.send(sock, code, [pickle.dumps(message, pickle.HIGHEST_PROTOCOL)], descriptors)


def send_with_weights(sock: socket.socket, code: Code, message: object) -> None:
    """An array in a mapped file is sent by reference: the file's descriptor and an offset.

    The body is each file's identity, then the pickle.
    """
    files: dict[bytes, FileMapping] = {}
    parts: list[memoryview] = []

    def reduce(array: Array) -> Any:
        if mapping := mapping_of(array):
            files[mapping.identity] = mapping
            offset = array.ctypes.data - mapping.address
            return np.ndarray, (array.shape, array.dtype, mapping, offset, array.strides)
        if array.size > 1 and not any(array.strides):
            return np.broadcast_to, (array.flat[:1].reshape(()), array.shape)
        return array.__reduce_ex__(pickle.HIGHEST_PROTOCOL)

    # The pickler hands a large buffer over as it is, so that is not copied.
    sink = SimpleNamespace(write=lambda part: parts.append(pickle.PickleBuffer(part).raw()))
    pickler = pickle.Pickler(sink, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, np.ndarray: reduce}
    pickler.dump(message)
    frames.send(sock, code, [*files, *parts], [mapping.descriptor for mapping in files.values()])


def receive(sock: socket.socket, first_read: int = frames.FIRST_READ) -> tuple[int, Any, list[int]]:
    """A code, its message, and any descriptors for a fork. Raises EOFError if the peer has gone.

    If the peer may send several frames in a row, `first_read` must be no more than a header.
    """
    start, descriptors, flags, _ = socket.recv_fds(sock, first_read, _MOST_DESCRIPTORS)
    if not start:
        raise EOFError
    code, body = frames.finish_receiving(sock, start, _LARGEST_BODY)
    is_truncated = bool(flags & _TRUNCATED)
    if code == Code.FORK or not (descriptors or is_truncated):
        return code, pickle.loads(body), descriptors
    mappings = []  # the pickle finds them by identity, for as long as they are referred to
    try:
        if is_truncated:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        for descriptor in descriptors:
            mappings.append(map_descriptor(descriptor, bytes(body[:IDENTITY_BYTES])))
            body = memoryview(body)[IDENTITY_BYTES:]
    except OSError as error:
        raise ResourceExhaustedError(f"cannot map a model's weights: {error.strerror}") from None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    return code, pickle.loads(body), []


def import_modules(names: Iterable[str]) -> None:
    """A failure is left for the job that needs the module."""
    for name in names:
        with suppress(Exception):
            importlib.import_module(name)
