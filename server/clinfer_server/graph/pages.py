"""Giving back the memory of constants that live in a mapped file."""

import mmap

import numpy as np

from clinfer_server.graph.graph import Graph
from clinfer_server.graph.structure import walk


def release_pages(graph: Graph) -> None:
    """Drop the graph's spilled constants from resident memory. They are read back if they are used again."""
    mappings = {_owner(value) for each in walk(graph) for value in each.constants.values()}
    for mapping in mappings:
        if mapping is not None:
            mapping.madvise(mmap.MADV_DONTNEED)


def _owner(value: object) -> mmap.mmap | None:
    while isinstance(value, np.ndarray):
        value = value.base
    return value if isinstance(value, mmap.mmap) else None
