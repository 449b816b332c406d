"""Spells out what a Loop may leave unsaid, and the fallback backends get wrong if it does."""

from dataclasses import replace

import numpy as np

from clinfer.tensor_info import TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.structure import Names, names_in_use, with_subgraphs


def explicit_loops(graph: Graph, names: Names | None = None) -> Graph:
    """The graph in which each Loop has a condition, and its body knows the rank of its first two inputs."""
    names = names or names_in_use(graph)
    constants = dict(graph.constants)
    nodes: list[Node] = []
    for node in graph.nodes:
        node = with_subgraphs(node, lambda inner: explicit_loops(inner, names))
        if (node.domain, node.op) == ("", "Loop"):
            turns, condition, *carried = (*node.inputs, *[""] * (2 - len(node.inputs)))
            if not condition:
                constants[condition := names.fresh("always")] = np.array(True)
            node = with_subgraphs(replace(node, inputs=(turns, condition, *carried)), _with_scalar_counters)
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes), constants=constants)


def _with_scalar_counters(body: Graph) -> Graph:
    counters = zip(body.inputs, (np.int64, np.bool_), strict=False)
    scalars = {name: TensorInfo(name, np.dtype(dtype), ()) for name, dtype in counters}
    ranked = {name: info for name, info in body.tensors.items() if info.shape is not None}
    return replace(body, tensors={**body.tensors, **scalars, **ranked})
