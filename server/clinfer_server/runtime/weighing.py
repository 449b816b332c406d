"""Moves nodes from `opencl` to `cpu` where the border between the two would cost more than it gains.

The choice follows from the graph, the kind of device and the number of cores. Nothing is timed or compiled,
so a validation and every load agree.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from clinfer.descriptions import Shape
from clinfer.errors import InvalidModelError
from clinfer.shapes import guess_shape, narrowed
from clinfer.tensor_info import TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.data_dependence import is_counted
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.graph.structure import all_nodes, names_in
from clinfer_server.passes.host_time import host_seconds
from clinfer_server.runtime.placement import PipelineSpec

_IMAGE_SIDE = 224


def weighed(spec: PipelineSpec) -> PipelineSpec:
    """The spec with those nodes in `moved`. One that has hints is placed as the user wrote it."""
    model, graph = spec.border_model, spec.graph
    if not (model and not spec.hints and _has_choice(spec) and _is_split(spec)):
        return spec
    spec = replace(spec, moved={})
    shapes = min(spec.shapes, key=lambda each: sum(map(math.prod, each.values())), default={})
    sized = spec.compile_pool.call(partial(_sized, graph, shapes))
    for find in (model.unprofitable_loops, model.unprofitable_counts, model.unprofitable_parts):
        spec = replace(spec, moved={**find(spec.partition(graph).parts, sized), **spec.moved})
    return spec


def with_fused_nodes(
    spec: PipelineSpec, expanded: Collection[str], read: Callable[[Collection[str]], Graph]
) -> PipelineSpec:
    """The spec for a graph in which `cpu` gets fused nodes as the file has them: it runs those quicker.

    `read` gives the graph again, without expanding the nodes that it is given.
    """
    if not (expanded and _has_choice(spec) and _is_split(spec)):
        return spec
    fused = _mostly_off_device(weighed(spec), expanded)
    while fused:
        reason = "most of its expansion would not run there"
        again = replace(spec, graph=read(fused), refused={("opencl", name): reason for name in fused})
        lacking = (
            node for node in again.graph.nodes if fused & names_in(node) and again.refusal("cpu", node)
        )
        if not (names := fused.intersection(name for node in lacking for name in names_in(node))):
            return again
        fused -= names
    return spec


def _has_choice(spec: PipelineSpec) -> bool:
    return next(iter(spec.backends)) == "opencl" and "cpu" in spec.backends


def _is_split(spec: PipelineSpec) -> bool:
    """Whether the graph has a border, or may gain by one."""
    waits = any(node.op == "Loop" or is_counted(node) for node in all_nodes(spec.graph))
    return waits or any(spec.refusal("opencl", node) for node in spec.graph.nodes)


def _mostly_off_device(spec: PipelineSpec, expanded: Collection[str]) -> set[str]:
    """Of the nodes that were expanded, those whose work is mostly not on `opencl`.

    An expansion's nodes have the name of the node that they replace, or one like "that name/Add".
    """
    balance: Counter[str] = Counter()

    def add(node: Node, graph: Graph, sign: int) -> None:
        for origin in _prefixes(node.name):
            balance[origin] += sign * round(host_seconds(node, graph, 1) * 1e9)
        for body in node.subgraphs:
            for each in body.nodes:
                add(each, body, sign)

    for node in spec.graph.nodes:
        add(node, spec.graph, 1 if node.name in spec.moved or spec.refusal("opencl", node) else -1)
    return {name for name in expanded if balance[name] > 0}


def _prefixes(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition("/")[0]


def _sized(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> Graph:
    """The graph without constants, inferred for those shapes or else for the smallest likely ones."""
    infos = [graph.tensors[name] for name in graph.inputs if name in graph.tensors]
    given = {name: tuple(shape) for name, shape in shapes.items()}
    inputs = {
        info.name: replace(info, shape=_smallest_shape(narrowed(info, infos, given)))
        for info in infos
        if info.shape is not None or info.name in given
    }
    with suppress(InvalidModelError):
        graph = infer_tensors(replace(graph, tensors={**graph.tensors, **inputs}))
    return replace(graph, constants={})


def _smallest_shape(info: TensorInfo) -> Shape:
    """One row of one token, as in a decoder's step. Only an image is never that small."""
    shape = info.shape or ()
    is_image = len(shape) == 4 and sum(not isinstance(size, int) for size in shape[1:]) == 2
    return guess_shape(info, _IMAGE_SIDE if is_image and info.dtype.kind in "fu" else 1)
