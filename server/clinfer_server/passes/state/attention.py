"""Expands GroupQueryAttention so that a sequence's cache is joined with its new entries, and no more.

In general the operator may overwrite entries, as it does after a prompt with padding. In place, that would
spoil the state for a step that fails. So this form fails a step whose mask has a zero.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from clinfer_server.graph import Graph, Node
from clinfer_server.passes.expansion import expand

_MARK = "only_appends"


def expand_appending(graph: Graph, keep: Collection[str], pairs: Mapping[str, str]) -> Graph:
    """As `expand`. `pairs` are the caches that start empty, and are to grow in place."""

    def marked(node: Node) -> Node:
        is_paired = [pairs.get(name) for name in node.inputs[3:5]] == list(node.outputs[1:3])
        if node.op == "GroupQueryAttention" and is_paired and not node.attributes.get("sliding_window_cache"):
            return replace(node, attributes={**node.attributes, _MARK: 1})
        return node

    def unmarked(node: Node) -> Node:
        others = {key: value for key, value in node.attributes.items() if key != _MARK}
        return replace(node, attributes=others) if _MARK in node.attributes else node

    if not pairs:
        return expand(graph, keep)
    graph = expand(replace(graph, nodes=tuple(map(marked, graph.nodes))), keep)
    return replace(graph, nodes=tuple(map(unmarked, graph.nodes)))


def with_sized_windows(graph: Graph, inputs: Collection[str]) -> Graph:
    """A sliding cache never grows, so where the file leaves its size open it gets that of its window."""
    tensors = dict(graph.tensors)
    for node in graph.nodes:
        if node.op == "GroupQueryAttention" and node.attributes.get("sliding_window_cache"):
            for info in (tensors[name] for name in node.inputs[3:5] if name in inputs and name in tensors):
                if info.shape and len(info.shape) == 4 and not isinstance(info.shape[2], int):
                    window = max(node.attributes.get("local_window_size", 1), 1)
                    tensors[info.name] = replace(info, shape=(*info.shape[:2], window, info.shape[3]))
    return replace(graph, tensors=tensors)
