"""Memory-mapped constants: they live in an unlinked file, so their pages can be dropped and read back."""

import hashlib
import mmap
import os
import weakref
from collections.abc import Hashable
from typing import IO

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.graph.graph import Graph
from clinfer_server.graph.structure import all_constants


class _FileMapping(mmap.mmap):
    """Marks a mapping made by `map_file`. Other memory could not be read back once dropped."""

    descriptor: int
    """Lets a worker process map the same file."""
    identity: Hashable
    """Names the file, in every process that maps it."""
    address: int


def map_file(file: IO[bytes]) -> mmap.mmap:
    file.flush()
    mapping = _FileMapping(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapping.descriptor = os.dup(file.fileno())
    weakref.finalize(mapping, os.close, mapping.descriptor)
    status = os.fstat(mapping.descriptor)
    mapping.identity = status.st_dev, status.st_ino, status.st_ctime_ns  # a later file may reuse the inode
    mapping.address = np.frombuffer(mapping, np.uint8).ctypes.data
    return mapping


def mapping_of(value: object) -> _FileMapping | None:
    """The result of `map_file` that an array is a view of."""
    while isinstance(value, np.ndarray | memoryview):
        value = value.base if isinstance(value, np.ndarray) else value.obj
    return value if isinstance(value, _FileMapping) else None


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
