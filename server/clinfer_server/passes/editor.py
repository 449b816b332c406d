"""A mutable graph with use-def chains, in which a pass replaces a node in constant time."""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.structure import Names, names_in_use, prune, topologically_sorted, with_subgraphs

_Position: TypeAlias = list["Node | _Position"]
"""A position in the node order: one node, none, or the positions of the nodes that replaced it."""


class Editor:
    """Passes are shown only the nodes that they may change: standard operators that are not in `keep`."""

    def __init__(self, graph: Graph, keep: Collection[str], outer: "Editor | None" = None) -> None:
        self.opsets = graph.opsets
        self.outputs = frozenset(graph.outputs)
        self.own_constants = dict(graph.constants)
        self.constants: ChainMap[str, Array] = ChainMap(self.own_constants)
        self.tensors: ChainMap[str, TensorInfo] = ChainMap(dict(graph.tensors))
        if outer:
            self.constants.maps += outer.constants.maps
            self.tensors.maps += outer.tensors.maps
        self._names: Names = outer._names if outer else names_in_use(graph)
        self._graph = graph
        self._keep = keep
        self._producers: dict[str, Node] = {}
        self._readers: defaultdict[str, dict[Node, None]] = defaultdict(dict)
        self._order: _Position = []
        self._position_of: dict[Node, _Position] = {}
        self._fill(self._order, graph.nodes)

    def is_editable(self, node: Node, ops: Collection[str] = ()) -> bool:
        return (not ops or node.op in ops) and not node.domain and node.name not in self._keep

    def nodes(self, *ops: str) -> Iterator[Node]:
        """The nodes with one of these operators, or all. Each is as earlier changes have left it."""
        return (node for node in self.all_nodes() if self.is_editable(node, ops))

    def all_nodes(self) -> Iterator[Node]:
        return _nodes_in(self._order)

    def producer(self, name: str, *ops: str) -> Node | None:
        node = self._producers.get(name)
        return node if node and self.is_editable(node, ops) else None

    def any_producer(self, name: str) -> Node | None:
        return self._producers.get(name)

    def readers(self, name: str) -> Collection[Node]:
        return self._readers[name].keys()

    def is_used(self, name: str) -> bool:
        return bool(self._readers[name]) or name in self.outputs

    def has_one_reader(self, name: str) -> bool:
        """Whether one node reads the tensor and nothing else sees it."""
        return len(self._readers[name]) == 1 and name not in self.outputs

    def sole_reader(self, name: str, *ops: str) -> Node | None:
        if not self.has_one_reader(name):
            return None
        [node] = self._readers[name]
        return node if self.is_editable(node, ops) else None

    def rank(self, name: str) -> int | None:
        info = self.tensors.get(name)
        return None if info is None or info.shape is None else len(info.shape)

    def fresh(self, preferred: str) -> str:
        return self._names.fresh(preferred)

    def set_constant(self, name: str, value: Array) -> str:
        self.constants[name] = value
        self.tensors[name] = TensorInfo(name, value.dtype, value.shape)
        return name

    def add_constant(self, preferred: str, value: Array) -> str:
        return self.set_constant(self.fresh(preferred), value)

    def new_node(
        self, near: Node, op: str, inputs: Sequence[str], output: str = "", **attributes: Any
    ) -> Node:
        """A node named after `near`, for `replace` to put in."""
        name = self.fresh(f"{near.name}/{op}")
        return Node(name, op, tuple(inputs), (output or self.fresh(f"{name}_output"),), attributes)

    def replace(self, old: Node, *new: Node) -> None:
        """Replace one node by any number of others."""
        position = self._position_of.pop(old)
        position.clear()
        for name in old.reads:
            del self._readers[name][old]
        for name in old.outputs:
            if self._producers.get(name) is old:
                del self._producers[name]
        self._fill(position, new)
        for name in old.reads:
            # Weights that were folded into others are freed at once, which keeps a load's peak low.
            if not self.is_used(name):
                self.own_constants.pop(name, None)

    def drop_if_unused(self, node: Node) -> None:
        if not any(map(self.is_used, node.outputs)):
            self.replace(node)

    def redirect(self, name: str, source: str) -> None:
        """Make every node that reads `name` read `source`."""
        for node in tuple(self._readers[name]):
            self.replace(node, _reading(node, {name: source}))

    def finish(self) -> Graph:
        nodes = topologically_sorted(list(self.all_nodes()))
        return prune(
            replace(self._graph, nodes=nodes, constants=self.own_constants, tensors=self.tensors.maps[0])
        )

    def _fill(self, position: _Position, nodes: Sequence[Node]) -> None:
        for node in nodes:
            # A lone node takes the position itself, so that replacing it again and again nests nothing.
            if len(nodes) == 1:
                self._link(node, position)
            else:
                own: _Position = []
                position.append(own)
                self._link(node, own)

    def _link(self, node: Node, position: _Position) -> None:
        position.append(node)
        self._position_of[node] = position
        for name in node.reads:
            self._readers[name][node] = None
        self._producers.update((name, node) for name in node.outputs if name)


def _nodes_in(position: _Position) -> Iterator[Node]:
    for item in tuple(position):
        yield from [item] if isinstance(item, Node) else _nodes_in(item)


def _reading(node: Node, sources: Mapping[str, str]) -> Node:
    def redirected(graph: Graph) -> Graph:
        nodes = tuple(_reading(inner, sources) for inner in graph.nodes)
        return replace(graph, nodes=nodes, outputs=tuple(sources.get(name, name) for name in graph.outputs))

    if sources.keys().isdisjoint(node.reads):
        return node
    inputs = tuple(sources.get(name, name) for name in node.inputs)
    return with_subgraphs(replace(node, inputs=inputs), redirected)
