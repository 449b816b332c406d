"""A graph that a pass changes node by node, each change at a cost that does not grow with the graph."""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.structure import Names, in_running_order, prune, walk, with_subgraphs


class Editor:
    """Passes are shown only the nodes that they may change: standard operators that are not in `keep`."""

    def __init__(self, graph: Graph, keep: Collection[str], outer: "Editor | None" = None) -> None:
        self.opsets = graph.opsets
        self.outputs = frozenset(graph.outputs)
        self.constants: ChainMap[str, Array] = ChainMap(dict(graph.constants))
        self.tensors: ChainMap[str, TensorInfo] = ChainMap(dict(graph.tensors))
        if outer:
            self.constants.maps += outer.constants.maps
            self.tensors.maps += outer.tensors.maps
        self._names: Names = outer._names if outer else Names(_all_names(graph))
        self._graph = graph
        self._keep = keep
        self._producers: dict[str, Node] = {}
        self._readers: defaultdict[str, dict[Node, None]] = defaultdict(dict)
        # Whatever replaces a node takes its place in the order.
        self._places: list[list[Node]] = [[] for _ in graph.nodes]
        self._place_of: dict[Node, list[Node]] = {}
        for node, place in zip(graph.nodes, self._places, strict=True):
            self._link(node, place)

    def nodes(self, *ops: str) -> Iterator[Node]:
        """The nodes with one of these operators, or all. Each is as earlier changes have left it."""
        return (node for node in self.all_nodes() if self._is_open(node, ops))

    def all_nodes(self) -> Iterator[Node]:
        return (node for place in self._places for node in tuple(place) if node in self._place_of)

    def producer(self, name: str, *ops: str) -> Node | None:
        node = self._producers.get(name)
        return node if node and self._is_open(node, ops) else None

    def any_producer(self, name: str) -> Node | None:
        return self._producers.get(name)

    def readers(self, name: str) -> Collection[Node]:
        return self._readers[name].keys()

    def is_used(self, name: str) -> bool:
        return bool(self._readers[name]) or name in self.outputs

    def is_private(self, name: str) -> bool:
        """Whether one node reads the tensor and nothing else sees it."""
        return len(self._readers[name]) == 1 and name not in self.outputs

    def sole_reader(self, name: str, *ops: str) -> Node | None:
        if not self.is_private(name):
            return None
        [node] = self._readers[name]
        return node if self._is_open(node, ops) else None

    def rank(self, name: str) -> int | None:
        info = self.tensors.get(name)
        return None if info is None or info.shape is None else len(info.shape)

    def fresh(self, wish: str) -> str:
        return self._names.fresh(wish)

    def set_constant(self, name: str, value: Array) -> str:
        self.constants[name] = value
        self.tensors[name] = TensorInfo(name, value.dtype, value.shape)
        return name

    def add_constant(self, wish: str, value: Array) -> str:
        return self.set_constant(self.fresh(wish), value)

    def new_node(
        self, near: Node, op: str, inputs: Sequence[str], output: str = "", **attributes: Any
    ) -> Node:
        """A node named after `near`, for `replace` to put in."""
        name = self.fresh(f"{near.name}/{op}")
        return Node(name, op, tuple(inputs), (output or self.fresh(f"{name}_output"),), attributes)

    def replace(self, old: Node, *new: Node) -> None:
        """Put any number of nodes in the place of one."""
        place = self._place_of.pop(old)
        place.remove(old)
        for name in old.reads:
            del self._readers[name][old]
        for name in old.outputs:
            if self._producers.get(name) is old:
                del self._producers[name]
        for node in new:
            self._link(node, place)
        for name in old.reads:
            # Weights that were folded into others are freed at once, which keeps a load's peak low.
            if not self.is_used(name):
                self.constants.maps[0].pop(name, None)

    def drop_if_unused(self, node: Node) -> None:
        if not any(map(self.is_used, node.outputs)):
            self.replace(node)

    def redirect(self, name: str, source: str) -> None:
        """Make every node that reads `name` read `source`."""
        for node in tuple(self._readers[name]):
            self.replace(node, _reading(node, {name: source}))

    def finish(self) -> Graph:
        nodes = in_running_order(list(self.all_nodes()))
        return prune(
            replace(self._graph, nodes=nodes, constants=self.constants.maps[0], tensors=self.tensors.maps[0])
        )

    def _is_open(self, node: Node, ops: Collection[str]) -> bool:
        return (not ops or node.op in ops) and not node.domain and node.name not in self._keep

    def _link(self, node: Node, place: list[Node]) -> None:
        place.append(node)
        self._place_of[node] = place
        for name in node.reads:
            self._readers[name][node] = None
        self._producers.update((name, node) for name in node.outputs if name)


def _all_names(graph: Graph) -> Iterator[str]:
    for each in walk(graph):
        yield from (*each.inputs, *each.constants, *each.producers, *(node.name for node in each.nodes))


def _reading(node: Node, sources: Mapping[str, str]) -> Node:
    def redirected(graph: Graph) -> Graph:
        nodes = tuple(_reading(inner, sources) for inner in graph.nodes)
        return replace(graph, nodes=nodes, outputs=tuple(sources.get(name, name) for name in graph.outputs))

    inputs = tuple(sources.get(name, name) for name in node.inputs)
    return with_subgraphs(replace(node, inputs=inputs), redirected)
