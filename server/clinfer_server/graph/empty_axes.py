"""Leaves out an empty list of axes where it means the same as none, so that later code sees one form."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace

from clinfer.tensor_info import TensorInfo
from clinfer_server.graph.graph import Graph, Node
from clinfer_server.graph.structure import with_subgraphs


def without_empty_axes(graph: Graph, outer: Mapping[str, TensorInfo] | None = None) -> Graph:
    """It goes by the shapes of constants and of the network's inputs, which need no inference."""
    certain = {name: TensorInfo(name, value.dtype, value.shape) for name, value in graph.constants.items()}
    if outer is None:
        certain |= {name: graph.tensors[name] for name in graph.inputs if name in graph.tensors}
    known = ChainMap(certain, outer or {})  # type: ignore[arg-type]
    nodes = (with_subgraphs(node, lambda inner: without_empty_axes(inner, known)) for node in graph.nodes)
    return replace(graph, nodes=tuple(_tidied(node, known) for node in nodes))


def _tidied(node: Node, known: Mapping[str, TensorInfo]) -> Node:
    if node.domain or node.op not in ("Resize", "Squeeze", "Unsqueeze"):
        return node
    if isinstance(axes := node.attributes.get("axes"), tuple) and not axes:
        others = {key: value for key, value in node.attributes.items() if key != "axes"}
        return replace(node, op="Identity" if node.op == "Unsqueeze" else node.op, attributes=others)
    if node.op == "Squeeze" and len(node.inputs) == 2:
        name = node.inputs[1]
        if not name or (name in known and known[name].shape == (0,)):
            return replace(node, inputs=node.inputs[:1])
    return node
