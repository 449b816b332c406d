"""Rewrites a decoder so that its caches lie in pools, and are appended to in place.

A cache qualifies if the graph only joins it with new entries, and takes its shape. All those with one type
and entry size share a pool, so a step has as few inputs however many layers there are.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from clinfer.descriptions import Shape
from clinfer.tensor_info import Dimension, DType, TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.append_to_cache import DOMAIN, OP
from clinfer_server.graph.caches import find_caches
from clinfer_server.graph.emitter import Emitter
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.graph.structure import names_in_use, prune

_OLDEST_OPSET = 11


class InputAxis(NamedTuple):
    name: str
    axis: int


Count = InputAxis | int
"""How many entries a step adds."""


class Pool(NamedTuple):
    name: str
    dtype: DType
    planes: int
    entry_size: int


@dataclass(frozen=True)
class InPlace:
    """The inputs that stand for the caches."""

    caches: Mapping[str, int]
    """The model's own inputs, and the axis along which each grows."""
    pools: Sequence[Pool]
    starts: str


class _Cache(NamedTuple):
    past: str
    output: str
    concat: Node
    axis: int
    before: Shape
    """The sizes between the batch axis and the entries."""
    after: Shape


def entries_per_step(graph: Graph, name: str, output: str) -> Count | None:
    """By inference, or else one for each token."""
    if cache := _as_cache(graph, name, output):
        new = graph.tensors.get(cache.concat.inputs[1])
        if isinstance(size := new.shape[cache.axis] if new and new.shape else None, int):
            return size
        for each in graph.inputs if size else ():
            if each != name and size in (shape := graph.tensors[each].shape or ()):
                return InputAxis(each, shape.index(size))
    tokens = (graph.tensors[each] for each in graph.inputs if each in find_caches(graph).tokens)
    ids = (
        x for x in tokens if (x.dtype.kind == "i" and len(x.shape or ()) == 2) or x.name == "inputs_embeds"
    )
    return next((InputAxis(x.name, 1) for x in ids), None)


def with_pools(
    graph: Graph, pairs: Mapping[str, str], count: Count, mask: str | None
) -> tuple[Graph, InPlace | None]:
    """`mask` is an input whose last axis is thought to span the past and new entries."""
    outputs = list(pairs.values())
    found = (_as_cache(graph, name, output) for name, output in pairs.items() if outputs.count(output) == 1)
    caches = [x for x in found if x and entries_per_step(graph, x.past, x.output) == count]
    if not caches or graph.opsets.get("", 0) < _OLDEST_OPSET:
        return graph, None
    rewriter = _Rewriter(graph, caches, count, mask)
    return rewriter.graph(), InPlace(
        {x.past: x.axis for x in caches}, list(rewriter.pools.values()), rewriter.starts
    )


def _as_cache(graph: Graph, past: str, output: str) -> _Cache | None:
    node = graph.producers.get(output)
    while node and node.op == "Identity":
        node = graph.producers.get(node.inputs[0])
    if not (node and (node.op, node.domain) == ("Concat", "") and node.inputs[:-1] == (past,)):
        return None
    given, joined = graph.tensors[past], node.outputs[0]
    others = {each.op for each in graph.consumers[past] if each is not node}
    if not given.shape or others - {"Shape"} or past in (node.inputs[1], *graph.outputs):
        return None
    # One that nothing reads would be pruned with its output.
    if all(each.op == "Identity" for each in graph.consumers.get(joined, ())):
        return None
    axis, grown = node.attributes["axis"] % len(given.shape), graph.tensors[joined].shape or given.shape
    sizes = [a if isinstance(a, int) else b for a, b in zip(given.shape, grown, strict=True)]
    fixed = [*sizes[1:axis], *sizes[axis + 1 :]]
    has_rows = axis > 0 and (sizes[0] == 1 or not isinstance(sizes[0], int))
    is_open = not isinstance(given.shape[axis], int)
    if not (
        has_rows and is_open and given.dtype.char in "efbB" and all(isinstance(n, int) and n for n in fixed)
    ):
        return None
    return _Cache(
        past, output, node, axis, cast(Shape, (*sizes[1:axis],)), cast(Shape, (*sizes[axis + 1 :],))
    )


class _Rewriter(Emitter):
    def __init__(self, graph: Graph, caches: Collection[_Cache], count: Count, mask: str | None) -> None:
        super().__init__(names_in_use(graph), "caches")
        self._graph, self._mask = graph, mask
        self._caches = {cache.past: cache for cache in caches}
        self.pools: dict[tuple[DType, int], Pool] = {}
        self.starts = self.names.fresh("cache_starts")
        self._count = self.constant(np.array([count])) if isinstance(count, int) else self.size(*count)
        self._rows = self.size(self.starts, 0)
        self._past = self.emit("Sub", self.size(self.starts, 1), self._count)

    def graph(self) -> Graph:
        graph, caches = self._graph, self._caches
        for node in graph.nodes:
            if not (cache := caches.get(node.inputs[0]) if node.inputs else None):
                self.nodes.append(node)
            elif node is cache.concat:
                self._append(cache)
            else:
                self._shape(node, cache)
        made = self._new_inputs()
        gone = {cache.output for cache in caches.values()}
        rewritten = replace(
            graph,
            nodes=tuple(self.nodes),
            inputs=tuple({**dict.fromkeys(name for name in graph.inputs if name not in caches), **made}),
            outputs=tuple(name for name in graph.outputs if name not in gone),
            constants={**graph.constants, **self.constants},
            tensors={**graph.tensors, **made},
            opsets={**graph.opsets, DOMAIN: 1},
        )
        return infer_tensors(prune(rewritten))

    def _append(self, cache: _Cache) -> None:
        key = self._graph.tensors[cache.past].dtype, math.prod(cache.after)
        pool = self.pools.get(key) or Pool(self.names.fresh("cache_pool"), key[0], 0, key[1])
        self.pools[key] = pool._replace(planes=pool.planes + math.prod(cache.before))
        plane = self.constant(np.array([pool.planes], np.int32))
        inputs = pool.name, cache.concat.inputs[1], self.starts, self._count, plane
        attributes = {"axis": cache.axis, "sizes": (*cache.before, *cache.after)}
        self.nodes.append(Node(cache.concat.name, OP, inputs, cache.concat.outputs, attributes, DOMAIN))

    def _shape(self, node: Node, cache: _Cache) -> None:
        before, after = ([np.array([n], np.int64) for n in sizes] for sizes in (cache.before, cache.after))
        sizes: list[str | np.ndarray] = [self._rows, *before, self._past, *after]
        wanted = sizes[node.attributes.get("start") : node.attributes.get("end")]
        self.emit("Concat", *(wanted or [np.zeros(0, np.int64)]), output=node.outputs[0], axis=0)

    def _new_inputs(self) -> dict[str, TensorInfo]:
        """The mask and the starts get one name for their length, so that the proofs take them to be equal."""
        tensors = self._graph.tensors
        mask = tensors[self._mask] if self._mask else None
        total: Dimension = (mask and mask.shape and mask.shape[-1]) or "past and new entries"
        rows = (tensors[next(iter(self._caches))].shape or ())[0]
        infos = [
            *([replace(mask, shape=(*mask.shape[:-1], total))] if mask and mask.shape else []),
            TensorInfo(self.starts, np.dtype(np.int32), (rows, total)),
            *(
                TensorInfo(x.name, x.dtype, (x.planes, "pool entries", x.entry_size))
                for x in self.pools.values()
            ),
        ]
        return {info.name: info for info in infos}
