"""Graph utilities: traversal, fresh names, topological sort and dead-code elimination."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from clinfer.errors import InvalidModelError
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.graph.graph import Graph, Node


class Names:
    """Hands out names that are not in use yet."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {"", *taken}
        self._suffixes: Counter[str] = Counter()

    def fresh(self, preferred: str) -> str:
        name = preferred
        while name in self._taken:
            self._suffixes[preferred] += 1
            name = f"{preferred}_{self._suffixes[preferred]}"
        self._taken.add(name)
        return name


def walk(graph: Graph) -> Iterator[Graph]:
    """The graph and all the subgraphs inside it."""
    yield graph
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            yield from walk(subgraph)


def all_nodes(graph: Graph) -> Iterator[Node]:
    return (node for each in walk(graph) for node in each.nodes)


def names_in(node: Node) -> set[str]:
    """Its name, and those of the nodes in its subgraphs."""
    return {node.name, *(inner.name for graph in node.subgraphs for inner in all_nodes(graph))}


def all_constants(graph: Graph) -> Iterator[Array]:
    return (value for each in walk(graph) for value in each.constants.values())


def constants_by_name(graph: Graph) -> dict[str, Array]:
    """The constants of the graph and of its subgraphs."""
    return {name: value for each in walk(graph) for name, value in each.constants.items()}


def tensors_by_name(graph: Graph) -> dict[str, TensorInfo]:
    """The tensors of the graph and of its subgraphs."""
    return {name: info for each in walk(graph) for name, info in each.tensors.items()}


def names_in_use(graph: Graph) -> Names:
    """For making names that no tensor or node has, in the graph or in its subgraphs."""
    groups = ((*g.inputs, *g.constants, *g.producers, *(node.name for node in g.nodes)) for g in walk(graph))
    return Names(name for group in groups for name in group)


def with_subgraphs(node: Node, change: Callable[[Graph], Graph]) -> Node:
    """The node with `change` applied to each of its subgraphs."""
    changed = {key: change(value) for key, value in node.attributes.items() if isinstance(value, Graph)}
    return replace(node, attributes={**node.attributes, **changed}) if changed else node


def topologically_sorted(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Kahn's algorithm. Among nodes that are ready, the given order is kept."""
    producer = {name: index for index, node in enumerate(nodes) for name in node.outputs}
    sources = {
        index: [producer[name] for name in node.reads if name in producer] for index, node in enumerate(nodes)
    }
    if all(source < index for index, before in sources.items() for source in before):
        return tuple(nodes)

    sorter = TopologicalSorter(sources)
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = " -> ".join(repr(nodes[index].name) for index in error.args[1][:10])
        raise InvalidModelError(f"the graph has a cycle, so no order can run it: {cycle}") from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        first = heapq.heappop(ready)
        ordered.append(nodes[first])
        sorter.done(first)
    return tuple(ordered)


def prune(graph: Graph) -> Graph:
    """The graph without the nodes and constants that no output depends on."""
    needed = set(graph.outputs)
    nodes = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
            nodes.append(node)
    needed.update(graph.inputs, (name for node in nodes for name in node.outputs))
    return replace(
        graph,
        nodes=tuple(reversed(nodes)),
        constants={name: value for name, value in graph.constants.items() if name in needed},
        tensors={name: info for name, info in graph.tensors.items() if name in needed},
    )
