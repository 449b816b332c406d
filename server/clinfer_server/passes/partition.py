"""Partitions a graph among backends into few, large parts, by greedy list scheduling."""

import heapq
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from clinfer.errors import UnsupportedError
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.structure import prune

RefusalCheck = Callable[[str, Node], str | None]
"""Why the named backend cannot run the node, or None if it can."""


@dataclass(frozen=True)
class Part:
    backend: str
    graph: Graph


class Partition(NamedTuple):
    """Parts in execution order, and why each node that missed its first choice of backend did."""

    parts: Sequence[Part]
    fallbacks: Mapping[str, str]


@dataclass(frozen=True)
class _NodeGroup:
    backend: str
    nodes: set[Node]


def partition(
    graph: Graph, backends: Sequence[str], hints: Mapping[str, str], refusal: RefusalCheck
) -> Partition:
    """Give each node to its hinted backend, or else to the first in `backends` that takes it.

    Shape arithmetic is the exception: it is cheap anywhere, so it joins its neighbours.
    """
    graph = prune(graph)
    refusal = cache(refusal)
    chosen, fallbacks = _choose(graph, backends, hints, refusal)
    movable = {node for node in _shape_arithmetic(graph) if node.name not in hints}

    def fits(node: Node, backend: str) -> bool:
        return chosen[node] == backend or (node in movable and refusal(backend, node) is None)

    starts = [backend for backend in backends if backend in chosen.values()]
    groups = min((_grow(graph, first, chosen, fits) for first in starts), key=len, default=[])
    _sink(graph, groups, movable, fits)
    while span := _untyped_boundary(graph, groups):
        groups[span] = [_merge(groups[span], backends, refusal, fallbacks)]
    return Partition(_parts(graph, groups), fallbacks)


def _choose(
    graph: Graph, backends: Sequence[str], hints: Mapping[str, str], refusal: RefusalCheck
) -> tuple[dict[Node, str], dict[str, str]]:
    chosen, fallbacks = {}, {}
    for node in graph.nodes:
        reasons = []
        for backend in dict.fromkeys((hints.get(node.name, backends[0]), *backends)):
            reason = refusal(backend, node) if backend in backends else "not in this network's backends"
            if reason is None:
                chosen[node] = backend
                break
            reasons.append(f"{backend}: {reason}")
        else:
            raise UnsupportedError(f"none of the backends can run {node}. {'; '.join(reasons)}")
        if reasons:
            fallbacks[node.name] = "; ".join(reasons)
    return chosen, fallbacks


def _reads_only_shape(node: Node) -> bool:
    return not node.domain and node.op in ("Shape", "Size")


def _shape_arithmetic(graph: Graph) -> list[Node]:
    """The nodes whose results follow from shapes and constants alone."""
    known = set(graph.constants)
    nodes = []
    for node in graph.nodes:
        if _reads_only_shape(node) or known.issuperset(node.reads):
            known.update(node.outputs)
            nodes.append(node)
    return nodes


def _grow(
    graph: Graph, backend: str, chosen: Mapping[Node, str], fits: Callable[[Node, str], bool]
) -> list[_NodeGroup]:
    """Stay on a backend for as long as it has a node that is ready, then follow the oldest ready node."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    missing = {node: sum(name in graph.producers for name in node.reads) for node in graph.nodes}
    ready = [position[node] for node in graph.nodes if not missing[node]]
    groups = []
    while ready:
        group, passed = _NodeGroup(backend, set()), []
        while ready:
            node = graph.nodes[heapq.heappop(ready)]
            if not fits(node, backend):
                passed.append(position[node])
                continue
            group.nodes.add(node)
            for reader in _readers(graph, node):
                missing[reader] -= 1
                if not missing[reader]:
                    heapq.heappush(ready, position[reader])
        if group.nodes:
            groups.append(group)
        if ready := sorted(passed):
            backend = chosen[graph.nodes[ready[0]]]
    return groups


def _readers(graph: Graph, node: Node) -> list[Node]:
    return [reader for name in node.outputs for reader in graph.consumers.get(name, ())]


def _sink(
    graph: Graph, groups: list[_NodeGroup], movable: Collection[Node], fits: Callable[[Node, str], bool]
) -> None:
    """Sink movable nodes to their first reader, so that at most a shape crosses a partition boundary."""
    group_of = _group_indices(groups)
    for node in reversed(graph.nodes):
        if node not in movable:
            continue
        target = min((group_of[reader] for reader in _readers(graph, node)), default=group_of[node])
        sources = graph.consumers[node.inputs[0]] if _reads_only_shape(node) else None
        adds_copy = sources is not None and groups[target].nodes.isdisjoint(sources)
        if not adds_copy and fits(node, groups[target].backend):
            groups[group_of[node]].nodes.remove(node)
            groups[target].nodes.add(node)
            group_of[node] = target

    joined: list[_NodeGroup] = []
    for group in groups:
        if joined and joined[-1].backend == group.backend:
            joined[-1].nodes.update(group.nodes)
        elif group.nodes:
            joined.append(group)
    groups[:] = joined


def _group_indices(groups: Sequence[_NodeGroup]) -> dict[Node, int]:
    return {node: index for index, group in enumerate(groups) for node in group.nodes}


def _untyped_boundary(graph: Graph, groups: Sequence[_NodeGroup]) -> slice | None:
    """Groups that must become one, because what passes between them is not a tensor of a known type."""
    group_of = _group_indices(groups)
    for name, producer in graph.producers.items():
        last = max((group_of[reader] for reader in graph.consumers.get(name, ())), default=0)
        if name not in graph.tensors and last > group_of[producer]:
            return slice(group_of[producer], last + 1)
    return None


def _merge(
    groups: Sequence[_NodeGroup], backends: Sequence[str], refusal: RefusalCheck, fallbacks: dict[str, str]
) -> _NodeGroup:
    nodes = {node for group in groups for node in group.nodes}
    backend = next((name for name in backends if not any(refusal(name, node) for node in nodes)), None)
    reason = "it lies between the two ends of a value that is not a tensor of a known type"
    if backend is None:
        stuck = min((node for node in nodes if refusal(groups[0].backend, node)), key=str)
        raise UnsupportedError(f"none of the backends can run {stuck} with its neighbours: {reason}")
    for group in groups:
        if group.backend != backend:
            fallbacks.update({node.name: f"{group.backend}: {reason}" for node in group.nodes})
    return _NodeGroup(backend, nodes)


def _parts(graph: Graph, groups: Sequence[_NodeGroup]) -> list[Part]:
    group_of = _group_indices(groups)
    members: list[list[Node]] = [[] for _ in groups]
    for node in graph.nodes:
        members[group_of[node]].append(node)
    results = set(graph.outputs)
    parts = []
    for group, nodes in zip(groups, members, strict=True):
        made = dict.fromkeys(name for node in nodes for name in node.outputs if name)
        read = dict.fromkeys(name for node in nodes for name in node.reads if name not in made)
        part = replace(
            graph,
            nodes=tuple(nodes),
            inputs=tuple(name for name in read if name not in graph.constants),
            outputs=tuple(
                name
                for name in made
                if name in results or not group.nodes.issuperset(graph.consumers.get(name, ()))
            ),
            constants={name: graph.constants[name] for name in read if name in graph.constants},
            tensors={name: graph.tensors[name] for name in (*read, *made) if name in graph.tensors},
        )
        parts.append(Part(group.backend, part))
    return parts
