"""Spills a graph's weights to mapped files, so that the device's copy is the only resident one."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from clinfer.errors import ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer_server.graph import Graph
from clinfer_server.graph.pages import map_file, mapping_of, release_pages
from clinfer_server.graph.structure import all_constants, with_subgraphs

_LARGE_BYTES = 4096
_ALIGNMENT = 128

IN_MEMORY = Path("memfd:")
"""In place of a folder: the weights stay resident, but other processes can map them."""


def spill_constants(graph: Graph, folder: Path | None = None) -> Graph:
    """The graph with its large constants in unlinked files in `folder`, mapped read-only.

    The result shares no heap memory with `graph`, whose constants may be views that keep a whole model
    file in memory. A file goes when the last of its arrays does.
    """
    numbers = (value for value in all_constants(graph) if not value.dtype.hasobject)
    large = {id(value): value for value in numbers if value.nbytes >= _LARGE_BYTES}
    if resident := {key: value for key, value in large.items() if mapping_of(value) is None}:
        try:
            large |= _written(resident, folder)
        except OSError as error:
            raise ResourceExhaustedError(
                f"cannot write the model's weights to {folder or tempfile.gettempdir()}: {error.strerror}"
            ) from None
    graph = _with_constants(large, graph)
    release_pages(graph)
    return graph


def _written(arrays: Mapping[int, Array], folder: Path | None) -> dict[int, Array]:
    """Views of the same bytes, such as tied weights and their reshape, are written once."""
    offsets: dict[int, int] = {}
    written: dict[object, int] = {}
    with _nameless_file(folder) as file:
        for key, value in arrays.items():
            memory = (value.ctypes.data, value.nbytes) if value.flags.c_contiguous else key
            if memory not in written:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                written[memory] = file.tell()
                file.write(value.ravel().view(np.uint8).data)
            offsets[key] = written[memory]
        mapping = map_file(file)
    return {key: np.ndarray(value.shape, value.dtype, mapping, offsets[key]) for key, value in arrays.items()}


def _nameless_file(folder: Path | None) -> IO[bytes]:
    if folder is IN_MEMORY:
        return os.fdopen(os.memfd_create("weights"), "w+b")
    return tempfile.TemporaryFile(dir=folder)


def _with_constants(spilled: Mapping[int, Array], graph: Graph) -> Graph:
    constants = {
        name: spilled[id(value)] if id(value) in spilled else value.copy()
        for name, value in graph.constants.items()
    }
    nodes = tuple(with_subgraphs(node, partial(_with_constants, spilled)) for node in graph.nodes)
    return replace(graph, nodes=nodes, constants=constants)
