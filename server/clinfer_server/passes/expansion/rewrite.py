"""Replaces each node that has an expansion, in subgraphs too."""

from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import replace

from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.graph.structure import Names, all_nodes, names_in_use, with_subgraphs
from clinfer_server.passes.expansion.builder import Builder
from clinfer_server.passes.expansion.table import EXPANSIONS


def expand(graph: Graph, keep: Collection[str] = ()) -> Graph:
    """The graph with its fused nodes expanded, except those named in `keep`."""
    if not any(_full_name(node) in EXPANSIONS for node in all_nodes(graph)):
        return graph
    return infer_tensors(_expanded(graph, keep, names_in_use(graph), {}, {}))


def _full_name(node: Node) -> str:
    return f"{node.domain}.{node.op}" if node.domain else node.op


def _expanded(
    graph: Graph,
    keep: Collection[str],
    names: Names,
    outer_tensors: Mapping[str, TensorInfo],
    outer_values: Mapping[str, Array],
) -> Graph:
    constants = dict(graph.constants)
    tensors = ChainMap(dict(graph.tensors), dict(outer_tensors))
    values = ChainMap(constants, dict(outer_values))
    nodes: list[Node] = []
    for node in graph.nodes:
        out = Builder(node, names, tensors, values, graph.opsets.get("", 1))
        expansion = None if node.name in keep else EXPANSIONS.get(_full_name(node))
        results = expansion(out, *node.inputs, **node.attributes) if expansion else None
        if results is None:
            nodes.append(with_subgraphs(node, lambda inner: _expanded(inner, keep, names, tensors, values)))
            continue
        for name, result in zip(
            node.outputs, [results] if isinstance(results, str) else results, strict=False
        ):
            if name:
                out.emit("Identity", result, output=name)
        nodes += out.nodes
        constants |= out.constants
    return replace(graph, nodes=tuple(nodes), constants=constants)
