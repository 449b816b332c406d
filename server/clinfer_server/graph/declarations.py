"""The shapes that a file declares. They may be wrong, so they only describe outputs to the user."""

from contextlib import suppress
from dataclasses import replace

from clinfer.errors import InvalidModelError
from clinfer.tensor_info import Dimension, TensorInfo
from clinfer_server.graph.graph import Graph
from clinfer_server.graph.inference import infer_tensors, size_names
from clinfer_server.graph.structure import tensors_by_name, walk

_Shape = tuple[Dimension, ...]


def with_declarations(inferred: Graph, read: Graph) -> Graph:
    """The `inferred` graph, with the shapes that it was `read` with as its `declared` ones.

    Exporters write the sizes of the one input that they traced, so an output keeps only its rank, the sizes
    that it names after an input's, and what follows from the ranks of the tensors before it.
    """
    declared = {name: info.shape for name, info in tensors_by_name(read).items() if info.shape is not None}
    ranked, names = _inferred_with_declared_ranks(inferred, declared), size_names(inferred)
    for name in read.outputs:
        shape = ranked[name].shape if name in ranked else None
        if name in declared:
            named = tuple(size if size in names else None for size in declared[name])
            shape = _filled(shape, named) if shape and len(shape) == len(named) else named
        if shape is not None:
            declared[name] = shape
    return replace(inferred, declared=declared)


def as_declared(info: TensorInfo, graph: Graph) -> TensorInfo:
    """The tensor as inferred, and as the graph's file declares it where inference cannot tell."""
    return replace(info, shape=_filled(info.shape, graph.declared.get(info.name)))


def _inferred_with_declared_ranks(graph: Graph, declared: dict[str, _Shape]) -> dict[str, TensorInfo]:
    """The graph's tensors, inferred again with the declared rank wherever inference lost the rank."""
    lost = [info for each in walk(graph) for info in each.tensors.values() if info.shape is None]
    ranked = {
        info.name: replace(info, shape=(None,) * len(declared[info.name]))
        for info in lost
        if info.name in declared
    }
    if ranked.keys() - graph.outputs and any(info.name in graph.outputs for info in lost):
        with suppress(InvalidModelError):
            return dict(infer_tensors(graph, assuming=ranked).tensors)
    return {}


def _filled(shape: _Shape | None, other: _Shape | None) -> _Shape | None:
    """`shape`, with its unknown sizes taken from `other` if their ranks agree."""
    if shape is None:
        return other
    if other is None or len(shape) != len(other):
        return shape
    return tuple(second if first is None else first for first, second in zip(shape, other, strict=True))
