"""Memory-mapped constants: they live in an unlinked file, so their pages can be dropped and read back."""

import mmap
import os
import weakref
from typing import IO

import numpy as np

from clinfer_server.graph.graph import Graph
from clinfer_server.graph.structure import all_constants


class _FileMapping(mmap.mmap):
    """Marks a mapping made by `map_file`. Other memory could not be read back once dropped."""

    descriptor: int
    """Lets a worker process map the same file."""


def map_file(file: IO[bytes]) -> mmap.mmap:
    file.flush()
    mapping = _FileMapping(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapping.descriptor = os.dup(file.fileno())
    weakref.finalize(mapping, os.close, mapping.descriptor)
    return mapping


def mapping_of(value: object) -> _FileMapping | None:
    """The result of `map_file` that an array is a view of."""
    while isinstance(value, np.ndarray | memoryview):
        value = value.base if isinstance(value, np.ndarray) else value.obj
    return value if isinstance(value, _FileMapping) else None


def release_pages(graph: Graph) -> None:
    """Drop the graph's spilled constants from resident memory. They are read back if they are used again."""
    for mapping in set(map(mapping_of, all_constants(graph))):
        if mapping is not None:
            mapping.madvise(mmap.MADV_DONTNEED)
