"""The protocol between the server and its child processes: pickled messages in frames on a Unix socket."""

import io
import os
import pickle
import socket
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from clinfer.tensor_info import Array, DType
from clinfer.wire import frames
from clinfer_server.graph.pages import map_file, mapping_of

_LARGEST_BODY = (1 << 32) - 1
_MOST_DESCRIPTORS = 16


class Code(IntEnum):
    FORK = 1
    KILL = 2
    """Those two are for the fork server, and the next four for a worker."""
    CALL = 3
    LOAD = 4
    RUN = 5
    UNLOAD = 6
    DONE = 7
    FAILED = 8


def send(sock: socket.socket, code: Code, message: object, descriptors: Sequence[int] = ()) -> None:
    frames.send(sock, code, [pickle.dumps(message, pickle.HIGHEST_PROTOCOL)], descriptors)


def send_with_weights(sock: socket.socket, code: Code, message: object) -> None:
    """An array in a mapped file is sent by reference: the file's descriptor and an offset."""
    pickler = _Pickler(body := io.BytesIO())
    pickler.dump(message)
    frames.send(sock, code, [body.getbuffer()], pickler.descriptors)


def receive(sock: socket.socket) -> tuple[int, Any, list[int]]:
    """A code, its message, and any descriptors that came with it. Raises EOFError if the peer has gone."""
    start, descriptors, _, _ = socket.recv_fds(sock, frames.FIRST_READ, _MOST_DESCRIPTORS)
    if not start:
        raise EOFError
    code, body = frames.finish_receiving(sock, start, _LARGEST_BODY)
    if code == Code.LOAD:
        return code, _Unpickler(io.BytesIO(body), descriptors).load(), []
    return code, pickle.loads(body), descriptors


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.descriptors: list[int] = []

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, np.ndarray) or (mapping := mapping_of(value)) is None:
            return None
        if mapping.descriptor not in self.descriptors:
            self.descriptors.append(mapping.descriptor)
        offset = value.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
        return self.descriptors.index(mapping.descriptor), value.shape, value.dtype, offset, value.strides


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, descriptors: Sequence[int]) -> None:
        super().__init__(file)
        self._mappings = []
        for descriptor in descriptors:
            with os.fdopen(descriptor, "rb") as weights:
                self._mappings.append(map_file(weights))

    def persistent_load(self, reference: tuple[int, Sequence[int], DType, int, Sequence[int]]) -> Array:
        file, shape, dtype, offset, strides = reference
        return np.ndarray(shape, dtype, self._mappings[file], offset, strides)
