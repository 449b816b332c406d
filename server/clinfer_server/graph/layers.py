"""Finds a graph's repeated layers: runs of nodes that differ only in their weights, inputs and outputs."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

from clinfer_server.graph.graph import Graph, Node
from clinfer_server.graph.pages import content_key

_MOST_PERIODS = 4
"""The lengths of a layer that are tried."""

_Origin = tuple[int, int]
"""Where a tensor first appears: a node's position, and its place among that node's inputs and outputs."""


@dataclass(frozen=True)
class Layers:
    """The nodes of each layer, and the tensors that first appear in it, each in corresponding order.

    From the third on, a layer reads its own tensors, those of the layer before, and those that come before
    the second. The nodes after the last read as one more layer would.
    """

    nodes: Sequence[Sequence[Node]]
    tensors: Sequence[Sequence[str]]

    def shortened(self, graph: Graph, kept: int) -> Graph:
        """The graph with only its first layers and its last, `kept` in all. It keeps every input."""
        dropped = {node for nodes in self.nodes[kept - 1 : -1] for node in nodes}
        gone = {name for names in self.tensors[kept - 1 : -1] for name in names}
        renamed = dict(zip(self.tensors[-2], self.tensors[kept - 2], strict=True))
        last = {
            node: replace(node, inputs=tuple(renamed.get(name, name) for name in node.inputs))
            for node in self.nodes[-1]
        }
        return replace(
            graph,
            nodes=tuple(last.get(node, node) for node in graph.nodes if node not in dropped),
            outputs=tuple(name for name in graph.outputs if name not in gone),
            constants={name: value for name, value in graph.constants.items() if name not in gone},
        )


def find_layers(graph: Graph, least: int) -> Layers | None:
    """The longest run of `least` or more layers, in a graph with no subgraph."""
    if len(graph.nodes) < least or any(any(node.subgraphs) for node in graph.nodes):
        return None
    search = _Search(graph)
    runs = (search.longest_run(period) for period in search.periods(least))
    for starts in sorted(runs, key=lambda starts: -len(starts) * starts.step):
        if len(starts) >= least and (layers := search.layers(starts)):
            return layers
    return None


class _Search:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._nodes = graph, graph.nodes
        self._origins: dict[str, _Origin] = {}
        for position, node in enumerate(graph.nodes):
            for place, name in enumerate((*node.inputs, *node.outputs)):
                self._origins.setdefault(name, (position, place))
        self._origins[""] = (-1, 0)
        self._ports = Counter(graph.outputs)
        numbers: dict[Hashable, int] = {}
        self._kinds = [numbers.setdefault(self._kind(node), len(numbers)) for node in graph.nodes]

    def periods(self, least: int) -> Iterator[int]:
        """The commonest distances from a node to the next of its kind, among the kinds that recur least."""
        positions: dict[int, list[int]] = {}
        for position, kind in enumerate(self._kinds):
            positions.setdefault(kind, []).append(position)
        recurring = [each for each in positions.values() if len(each) >= least]
        rarest = min(map(len, recurring), default=0)
        gaps = Counter(b - a for each in recurring if len(each) < 2 * rarest for a, b in pairwise(each))
        return (gap for gap, _ in gaps.most_common(_MOST_PERIODS))

    def longest_run(self, period: int) -> range:
        """The position of each layer's first node."""
        best, end, position = 0, 0, 0
        for repeats, run in groupby(self._repeats(i, period) for i in range(len(self._nodes) - period)):
            position += (length := len(list(run)))
            if repeats and length > best:
                best, end = length, position + period
        return range(end - (best // period + 1) * period, end, period)

    def layers(self, starts: range) -> Layers | None:
        period, second = starts.step, starts[1]

        def wiring(start: int) -> list[Hashable]:
            origins = (self._origins[x] for node in self._nodes[start : start + period] for x in node.inputs)
            return [(i, place) if i < second else (i - start, place, "relative") for i, place in origins]

        third = wiring(starts[2])
        read_after = (self._origins[name][0] for node in self._nodes[starts.stop :] for name in node.inputs)
        if any(wiring(start) != third for start in starts[3:]) or any(
            second <= position < starts[-1] for position in read_after
        ):
            return None
        # The first layer also brings in what all of them share, so the third tells which tensors repeat.
        own = [(i - starts[2], place) for i, place in self._origins.values() if 0 <= i - starts[2] < period]
        nodes = [self._nodes[start : start + period] for start in starts]
        tensors = [[(*each[i].inputs, *each[i].outputs)[place] for i, place in own] for each in nodes]
        repeating = [name for names in tensors[1:] for name in names]
        first_seen = {name for name, (i, _) in self._origins.items() if second <= i < starts.stop}
        return Layers(nodes, tensors) if sorted(repeating) == sorted(first_seen) else None

    def _repeats(self, position: int, period: int) -> bool:
        """Whether the node a period later is of this kind, and reads the same or corresponding tensors."""
        if self._kinds[position] != self._kinds[position + period]:
            return False
        pairs = zip(self._nodes[position].inputs, self._nodes[position + period].inputs, strict=True)
        origins = ((self._origins[a], self._origins[b]) for a, b in pairs if a != b)
        return all(later == (i + period, place) for (i, place), later in origins)

    def _kind(self, node: Node) -> Hashable:
        attributes = (
            (key, content_key(value) if hasattr(value, "dtype") else repr(value))
            for key, value in node.attributes.items()
        )
        return (
            node.op,
            node.domain,
            tuple(attributes),
            tuple(map(self._operand, node.inputs)),
            tuple(name and self._ports[name] for name in node.outputs),
        )

    def _operand(self, name: str) -> Hashable:
        if (value := self._graph.constants.get(name)) is not None:
            return value.dtype, value.shape, self._ports[name]
        return name and (name in self._graph.producers or self._ports[name] + 2)
