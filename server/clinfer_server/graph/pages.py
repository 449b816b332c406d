"""Memory-mapped constants: they live in an unlinked file, so their pages can be dropped and read back."""

import hashlib
import mmap
import os
import threading
import weakref
from collections.abc import Hashable
from typing import IO, Any

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.graph.graph import Graph
from clinfer_server.graph.structure import all_constants

IDENTITY_BYTES = 16


class FileMapping(mmap.mmap):
    """Marks a mapping made by `map_file`. Other memory could not be read back once dropped."""

    descriptor: int
    """Lets a worker process map the same file."""
    identity: bytes
    """Names the file, in every process that maps it."""
    address: int

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that unpickles it must have mapped the file."""
        return _mapping_named, (self.identity,)


_mappings: weakref.WeakValueDictionary[bytes, FileMapping] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def map_file(file: IO[bytes]) -> FileMapping:
    file.flush()
    return map_descriptor(file.fileno(), os.urandom(IDENTITY_BYTES))


def map_descriptor(descriptor: int, identity: bytes) -> FileMapping:
    """A file that comes back from another process is not mapped again."""
    with _lock:
        if (mapping := _mappings.get(identity)) is None:
            mapping = FileMapping(descriptor, 0, access=mmap.ACCESS_READ)
            mapping.descriptor = os.dup(descriptor)
            weakref.finalize(mapping, os.close, mapping.descriptor)
            mapping.identity, mapping.address = identity, np.frombuffer(mapping, np.uint8).ctypes.data
            _mappings[identity] = mapping
    return mapping


def _mapping_named(identity: bytes) -> FileMapping:
    return _mappings[identity]


def mapping_of(value: object) -> FileMapping | None:
    """The result of `map_file` that an array is a view of."""
    while isinstance(value, np.ndarray | memoryview):
        value = value.base if isinstance(value, np.ndarray) else value.obj
    return value if isinstance(value, FileMapping) else None


def content_key(array: Array) -> Hashable:
    """Arrays with equal keys have equal contents. A mapped one is known by its place, and is not read."""
    if mapping := mapping_of(array):
        place = mapping.identity, array.ctypes.data - mapping.address, array.strides
        return array.dtype.str, array.shape, place
    return array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).digest()


def release_pages(graph: Graph) -> None:
    """Drop the graph's spilled constants from resident memory. They are read back if they are used again."""
    for mapping in set(map(mapping_of, all_constants(graph))):
        if mapping is not None:
            mapping.madvise(mmap.MADV_DONTNEED)
