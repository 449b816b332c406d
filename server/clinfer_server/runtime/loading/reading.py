"""From a model's file to its simplified graph, in a compile worker."""

import contextlib
import logging
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer_server.backends.worker.compile_pool import CompilePool
from clinfer_server.formats.metadata import Metadata
from clinfer_server.formats.reader import ModelSource, Reader, open_model
from clinfer_server.graph import Graph
from clinfer_server.graph.structure import all_nodes
from clinfer_server.passes import simplify, spill_constants
from clinfer_server.passes.expansion.nchwc_block_size import check_block_size
from clinfer_server.passes.expansion.quantised import INEXACT
from clinfer_server.passes.spill import IN_MEMORY
from clinfer_server.passes.state.attention import expand_appending, with_sized_windows
from clinfer_server.runtime.loading.state import StateWishes, with_own_state

log = logging.getLogger(__name__)


class ReadGraph(NamedTuple):
    graph: Graph
    expanded: set[str]
    """The names of the file's nodes that were replaced by their expansions."""
    metadata: Metadata


def read_graph(
    pool: CompilePool,
    source: ModelSource,
    hints: Mapping[str, str],
    folder: Path,
    fused: Collection[str] = (),
    *,
    signature: str | None,
    backends: Sequence[str],
    state: StateWishes | None = None,
) -> ReadGraph:
    """The simplified graph, with its weights in a nameless file in `folder` if that can be written.

    If `opencl` is the first backend, ONNX Runtime's fused operators become ONNX's own, unless a hint sends
    them elsewhere or they are named in `fused`. Those with an inexact expansion are left to `cpu`.
    """
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    read = open_model(source, folder)
    return pool.call(
        partial(_simplified, read, signature, dict(hints), set(fused), folder.absolute(), backends, state)
    )


def _simplified(
    read: Reader,
    signature: str | None,
    hints: Mapping[str, str],
    fused: set[str],
    folder: Path,
    backends: Sequence[str],
    state: StateWishes | None,
) -> ReadGraph:
    graph, metadata = with_own_state(read(signature), is_wanted=state is not None)
    names = [node.name for node in graph.nodes]
    if unknown := sorted(hints.keys() - names):
        raise InvalidArgumentError(f"a hint names node {unknown[0]!r}; the first nodes are {names[:20]}")
    check_block_size(graph)
    pairs = state.zeroed(graph) if state else {}
    graph = with_sized_windows(graph, pairs)
    before = _operators(graph)
    if backends[0] == "opencl":
        inexact = {node.name for node in all_nodes(graph) if node.op in INEXACT and "cpu" in backends}
        wishes = dict.fromkeys(inexact, "cpu") | dict(hints)
        keep = fused | {name for name, backend in wishes.items() if backend != "opencl"}
        graph = expand_appending(graph, keep, pairs if state and state.in_place else {})
    expanded = {name for name, _, _ in before - _operators(graph)}
    return ReadGraph(_spilled(simplify(graph, keep=hints), folder), expanded, metadata)


def _operators(graph: Graph) -> set[tuple[str, str, str]]:
    return {(node.name, node.domain, node.op) for node in all_nodes(graph)}


def _spilled(graph: Graph, folder: Path) -> Graph:
    try:
        return spill_constants(graph, folder)
    except ResourceExhaustedError as error:
        log.warning("the weights stay in host memory too: %s", error)
    with contextlib.suppress(ResourceExhaustedError):  # or else each job gets a copy of them
        graph = spill_constants(graph, IN_MEMORY)
    return graph
