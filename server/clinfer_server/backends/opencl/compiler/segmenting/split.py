"""The split itself. Each node goes to the first segment that has its inputs, so that segments are few."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import TensorProto

from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.opencl.compiler.segmenting.counted import COUNTED, mask_of
from clinfer_server.backends.opencl.compiler.segmenting.on_host import nodes_on_host
from clinfer_server.backends.opencl.compiler.segmenting.read_back import values_to_read_back
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.data_dependence import is_counted
from clinfer_server.graph.emitter import Emitter
from clinfer_server.graph.structure import names_in_use


@dataclass(frozen=True, eq=False)
class SegmentGraph(Graph):
    """The nodes of one segment: some for the device, or a single one that the host runs."""

    is_on_host: bool = False
    counted: frozenset[str] = frozenset()
    """The inputs whose open sizes follow from counts. Those stay open in every template, and may be 0."""
    unread: frozenset[str] = frozenset()
    """The inputs of which it needs only the shape."""
    read_back: frozenset[str] = frozenset()
    """The inputs whose values an earlier segment computes, and which decide a shape."""
    counts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each output that is a count, those that it trims."""
    masks: Mapping[str, str] = field(default_factory=dict)
    """For each count, the mask that it counts, or "". Counts of one mask are equal."""
    outlines: Mapping[str, str] = field(default_factory=dict)
    """Empty outputs that stand for a tensor of which only the shape is needed: its shape, then a 0."""
    conditions: Mapping[str, str] = field(default_factory=dict)
    """Empty outputs that stand for a condition on sizes, which is known before any kernel has run. Their
    first size is 1 if it fails, and 2 if it holds."""


def split(graph: Graph, counted: Collection[str] = ()) -> list[SegmentGraph]:
    """The segments in running order. `counted` are the inputs whose sizes follow from counts."""
    return _Splitter(graph, counted).segments()


def _reads_only_shape(node: Node) -> bool:
    return not node.domain and node.op in ("Shape", "Size")


class _Splitter:
    """Segments for the device have even levels, and those for the host odd ones."""

    def __init__(self, graph: Graph, counted: Collection[str]) -> None:
        self._names = names_in_use(graph)
        self._counts: dict[str, Sequence[str]] = {}
        self._channels_last: dict[str, str] = {}
        self._views: set[str] = set()
        """Tensors that are made in the segment that reads them, where they cost nothing."""
        self._graph = self._bounded(graph)
        self._read_back = values_to_read_back(self._graph)
        self._counted, self._on_host = set(counted), nodes_on_host(self._graph)
        self._levels: dict[Node, int] = {}
        self._on_sizes: set[Node] = set()
        """Shape arithmetic is repeated in each segment that needs it, where its results are sizes."""
        self._assign_levels()

    def segments(self) -> list[SegmentGraph]:
        """They are made from the last, so that each knows what later ones read."""
        graph, by_level = self._graph, defaultdict(list)
        for node, level in self._levels.items():
            by_level[level].append(node)
        self._values, self._shapes = {*graph.outputs, *self._counts}, set[str]()
        self._values.update(name for trimmed in self._counts.values() for name in trimmed)
        self._conditions: set[str] = set()
        segments: list[SegmentGraph] = []
        for level in sorted(by_level, reverse=True):
            if level % 2:
                segments += map(self._for_host, reversed(by_level[level]))
            elif (segment := self._for_device(by_level[level])).outputs:
                segments.append(segment)
        return segments[::-1]

    def _bounded(self, graph: Graph) -> Graph:
        """New nodes have the name of the one that they stand for, which is what profiles and errors show."""
        nodes, tensors, out = [], dict(graph.tensors), Emitter(self._names)
        for node in graph.nodes:
            out.prefix, out.nodes = node.name, []
            if is_counted(node):
                count = self._names.fresh(f"{node.name}/count")
                self._counts[count] = COUNTED[node.op](node, out, count)
            elif (node.domain, node.op) == ("", "RoiAlign") and node.inputs[0] not in graph.constants:
                self._sample_channels_last(node, out, tensors)
            nodes += [replace(each, name=node.name) for each in out.nodes] or [node]
        constants = {**graph.constants, **out.constants}
        return replace(graph, nodes=tuple(nodes), constants=constants, tensors=tensors)

    def _sample_channels_last(self, node: Node, out: Emitter, tensors: dict[str, TensorInfo]) -> None:
        """Tensors pass between segments in row-major order, and RoiAlign's vectors run along the channels."""
        features, order = node.inputs[0], (0, 2, 3, 1)
        if features not in self._channels_last:
            name = self._channels_last[features] = out.emit("Transpose", features, perm=order)
            if (info := tensors.get(features)) and info.shape and len(info.shape) == len(order):
                tensors[name] = TensorInfo(name, info.dtype, tuple(info.shape[axis] for axis in order))
        restored = out.emit("Transpose", self._channels_last[features], perm=(0, 3, 1, 2))
        self._views.add(restored)
        out.nodes.append(replace(node, inputs=(restored, *node.inputs[1:])))

    def _assign_levels(self) -> None:
        trimmed = {name for names in self._counts.values() for name in names}
        ready: dict[str, int] = {}
        known = set(self._graph.constants)
        for node in self._graph.nodes:
            on_host, read_back = node in self._on_host, self._read_back.get(node, set())
            level = max((ready.get(name, 0) + 2 * (name in read_back) for name in node.reads), default=0)
            self._levels[node] = level = level + on_host
            is_plain = not (on_host or is_counted(node))
            if is_plain and (_reads_only_shape(node) or known.issuperset(node.reads)):
                self._on_sizes.add(node)
                known.update(node.outputs)
            follows_count = on_host or read_back or not self._counted.isdisjoint(node.reads)
            for name in filter(None, node.outputs):
                ready[name] = level + (2 if name in trimmed else on_host)
                if follows_count or name in trimmed:
                    self._counted.add(name)

    def _for_host(self, node: Node) -> SegmentGraph:
        values = set(node.reads)
        if node.op == "If" and self._graph.producers.get(condition := node.inputs[0]) in self._on_sizes:
            self._conditions.add(condition)
            values = {name for body in node.subgraphs for name in body.captures}
        self._values |= values
        return replace(
            self._segment([node], node.outputs, self._graph.constants),
            is_on_host=True,
            declared=self._graph.declared,
        )

    def _for_device(self, own: Sequence[Node]) -> SegmentGraph:
        made = [name for node in own for name in node.outputs if name]
        values = [name for name in made if name in self._values]
        out = Emitter(self._names, own[0].name)
        outlines = {
            _empty(out, out.emit("Shape", name)): name
            for name in made
            if name in self._shapes and name not in self._values
        }
        conditions = {_empty(out, _one_or_two(out, name)): name for name in made if name in self._conditions}
        outputs = [*values, *outlines, *conditions]
        nodes = self._needed(own, [*values, *outlines.values(), *conditions.values()])
        nodes += (replace(node, name=nodes[-1].name) for node in out.nodes)
        segment = self._segment(nodes, outputs, {**self._graph.constants, **out.constants})
        unread = {name for name in segment.inputs if all(map(_reads_only_shape, segment.consumers[name]))}
        self._shapes |= unread
        self._values.update(name for name in segment.inputs if name not in unread)
        return replace(
            segment,
            unread=frozenset(unread),
            read_back=frozenset(name for node in nodes for name in self._read_back.get(node, ())),
            counts={name: self._counts[name] for name in values if name in self._counts},
            masks={name: mask_of(self._graph.producers[name]) for name in values if name in self._counts},
            outlines=outlines,
            conditions=conditions,
        )

    def _needed(self, own: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
        """The nodes behind the outputs, among the level's own and the shape arithmetic of any level."""
        allowed, wanted, nodes = {*own, *self._on_sizes}, set(outputs), []
        for node in reversed(self._graph.nodes):
            if (node in allowed or not self._views.isdisjoint(node.outputs)) and not wanted.isdisjoint(
                node.outputs
            ):
                wanted.update(node.reads)
                nodes.append(node)
        return nodes[::-1]

    def _segment(
        self, nodes: Sequence[Node], outputs: Sequence[str], constants: Mapping[str, Array]
    ) -> SegmentGraph:
        graph = self._graph
        made = dict.fromkeys(name for node in nodes for name in node.outputs)
        read = dict.fromkeys(name for node in nodes for name in node.reads if name not in made)
        inputs = tuple(name for name in read if name not in constants)
        return SegmentGraph(
            tuple(nodes),
            inputs,
            tuple(outputs),
            {name: constants[name] for name in read if name in constants},
            {name: graph.tensors[name] for name in (*read, *made) if name in graph.tensors},
            graph.opsets,
            counted=frozenset(self._counted.intersection(inputs)),
        )


def _one_or_two(out: Emitter, condition: str) -> str:
    number = out.emit("Cast", out.emit("Reshape", condition, np.array([1], np.int64)), to=TensorProto.INT64)
    return out.emit("Add", number, np.array([1], np.int64))


def _empty(out: Emitter, sizes: str) -> str:
    return out.emit("ConstantOfShape", out.emit("Concat", sizes, np.array([0], np.int64), axis=0))
