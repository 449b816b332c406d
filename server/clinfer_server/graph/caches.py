"""Finds a decoder's key-value caches, and the inputs that bring its new tokens, by how its values flow.

A cache is an input that comes out again, with new entries appended along an open axis. Only warm-up and
the choice among valid kernels rely on this, so a mistake costs a compile and never a result.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from clinfer_server.graph.append_to_cache import NEW, POOL, STARTS, is_append
from clinfer_server.graph.graph import Graph, Node
from clinfer_server.graph.onnx_proto import schema_of

_LEAST_RANK = 3
_MOVES = frozenset(
    {"Cast", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
)
"""Their results hold elements of their first input."""
_SUMMARIES = ("CumSum", "Reduce", "Shape", "Size")
"""A mask reaches the new entries only through these, as a length or as positions."""


class Cache(NamedTuple):
    axis: int
    """The one that grows."""
    output: str
    """Empty for an input of `AppendToCache`, which has room for the new entries already."""
    is_sliding: bool = False
    """Whether it drops old entries to keep its size, and so is never empty."""


class Caches(NamedTuple):
    by_input: Mapping[str, Cache]
    tokens: frozenset[str]
    """The inputs that have an element for each new entry."""
    switches: Mapping[str, bool]
    """Each input that picks a branch, with its value for the only branch that appends to the caches."""


class _Copy(NamedTuple):
    """What is known of a tensor that holds an input's elements."""

    input: str
    is_as_given: bool = True
    """Whether its axes are still the input's."""
    has_grown: bool = False
    axis: int | None = None
    """The input's axis that it grew along, if that is known."""
    has_slid: bool = False


_NONE = Caches({}, frozenset(), {})
_found: WeakKeyDictionary[Graph, Caches] = WeakKeyDictionary()


def find_caches(graph: Graph) -> Caches:
    if (caches := _found.get(graph)) is None:
        caches = _found[graph] = _find(graph)
    return caches


def _find(graph: Graph) -> Caches:
    infos = (graph.tensors[name] for name in graph.inputs if name in graph.tensors)
    candidates = [x.name for x in infos if len(x.shape or ()) >= _LEAST_RANK and not x.is_fixed]
    if not candidates:
        return _NONE
    flow = _Flow(graph, candidates)
    if appends := list(filter(is_append, graph.nodes)):
        pooled = {node.inputs[index]: Cache(1, "") for node in appends for index in (POOL, STARTS)}
        given = flow.sources_of([appends[0].inputs[NEW]])
        return Caches(pooled, frozenset(x for x in given if not _is_mask(graph, x, appends[0])), {})
    grown = ((name, copy) for name in graph.outputs if (copy := flow.copies.get(name)) and copy.has_grown)
    axes = ((copy, _axis(graph, copy, name), name) for name, copy in grown)
    caches = {copy.input: Cache(axis, name, copy.has_slid) for copy, axis, name in axes if axis is not None}
    # Only the first layer's entries are made without another cache, and so without the mask.
    first_layer = (sources for name in caches if (sources := flow.appended.get(name)))
    tokens = frozenset().union(*(each for each in first_layer if each.isdisjoint(caches)))
    if not tokens:
        return _NONE
    switches = {name: value for (name, value), own in flow.branches.items() if own.issuperset(caches)}
    return Caches(caches, tokens, switches)


def _is_mask(graph: Graph, name: str, append: Node) -> bool:
    """Whether the input is as long as the caches."""
    starts, own = (graph.tensors[each].shape or () for each in (append.inputs[STARTS], name))
    return not isinstance(starts[1], int) and starts[1] in own


def _axis(graph: Graph, copy: _Copy, output: str) -> int | None:
    """Where the graph hides it: the open axis that the output names differently, or else the usual one."""
    shape = graph.tensors[copy.input].shape or ()
    open_axes = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    if copy.axis is not None:
        return axis if (axis := copy.axis % len(shape)) in open_axes else None
    declared = graph.declared.get(output, ())
    renamed = [axis for axis in open_axes if shape[axis] not in declared]
    return renamed[0] if len(renamed) == 1 else usual if (usual := len(shape) - 2) in open_axes else None


class _Flow:
    def __init__(self, graph: Graph, candidates: Iterable[str]) -> None:
        self.copies = {name: _Copy(name) for name in candidates}
        self.appended: dict[str, frozenset[str]] = {}
        """For an input, those that the entries which it is first joined with are made from."""
        self.branches: dict[tuple[str, bool], set[str]] = {}
        """For an input and its value, the inputs that only its branch appends to."""
        self._inputs = frozenset(graph.inputs)
        self._sources = {name: frozenset([name]) for name in graph.inputs}
        self._follow(graph)

    def _follow(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.op == "If":
                self._follow_branches(node)
                continue
            sources = frozenset() if node.op.startswith(_SUMMARIES) else self.sources_of(node.reads)
            self._sources.update(dict.fromkeys(node.outputs, sources))
            if any(name in self.copies for name in node.inputs):
                for output, copy in self._copies_from(node, graph):
                    self.copies[output] = copy
                    if copy.has_grown and (others := sources - {copy.input}):
                        self.appended.setdefault(copy.input, others)

    def _follow_branches(self, node: Node) -> None:
        grown: dict[bool, set[str]] = {}
        for is_then, key in ((True, "then_branch"), (False, "else_branch")):
            self._follow(branch := node.attributes[key])
            grown[is_then] = set()
            for inner, outer in zip(branch.outputs, node.outputs, strict=False):
                self._sources[outer] = self.sources_of([inner, outer])
                if (copy := self.copies.get(inner)) and copy.has_grown:
                    self.copies[outer] = copy
                    grown[is_then].add(copy.input)
        if (condition := node.inputs[0]) in self._inputs:
            self.branches |= {(condition, value): grown[value] - grown[not value] for value in grown}

    def sources_of(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset().union(*(self._sources.get(name, ()) for name in names))

    def _copies_from(self, node: Node, graph: Graph) -> Iterable[tuple[str, _Copy]]:
        if node.op == "Where":  # It writes new entries over padding.
            padded = (copy for name in node.inputs[1:] if (copy := self.copies.get(name)) and copy.has_grown)
            return zip(node.outputs, padded, strict=False)
        if not (node.op in _MOVES or node.op in ("Concat", "GatherElements", "Pad")):
            return self._past_to_present(node, graph)
        if (copy := self.copies.get(node.inputs[0])) is None:
            return ()
        if node.op in _MOVES:
            copy = copy._replace(is_as_given=copy.is_as_given and node.op in ("Cast", "Identity"))
        elif node.op == "Concat" and len(node.inputs) > 1 and not copy.has_grown:
            copy = copy._replace(has_grown=True, axis=node.attributes["axis"] if copy.is_as_given else None)
        elif node.op == "Pad":
            copy = copy._replace(has_grown=True)
        elif node.op == "GatherElements":
            copy = copy._replace(has_slid=True)
        return [(name, copy) for name in node.outputs]

    def _past_to_present(self, node: Node, graph: Graph) -> Iterable[tuple[str, _Copy]]:
        """An attention operator's schema calls its caches `past` and `present`, with the same endings."""
        if schema := schema_of(node, graph.opsets):
            given = {formal.name: name for formal, name in zip(schema.inputs, node.inputs, strict=False)}
            for formal, name in zip(schema.outputs, node.outputs, strict=False):
                past = given.get(formal.name.replace("present", "past"), "")
                if name and formal.name.startswith("present") and (copy := self.copies.get(past)):
                    yield name, copy._replace(has_grown=True)
