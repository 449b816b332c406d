"""Canonicalises operands that ONNX Runtime treats as absent, such as an empty list of axes.

ONNX's inference and evaluator take them literally, so they are removed before either runs.
"""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.graph.graph import Graph, Node
from clinfer_server.graph.structure import with_subgraphs

_Known = Mapping[str, Array | TensorInfo]


def without_defaults(graph: Graph, outer: _Known | None = None) -> Graph:
    """Looks only at constants and the network's inputs, since it runs before inference."""
    if outer is None:
        outer = {name: graph.tensors[name] for name in graph.inputs if name in graph.tensors}
    known: _Known = ChainMap(graph.constants, outer)  # type: ignore[arg-type]
    nodes = (with_subgraphs(node, lambda inner: without_defaults(inner, known)) for node in graph.nodes)
    return replace(graph, nodes=tuple(_canonical(node, known, graph.opsets) for node in nodes))


def _canonical(node: Node, known: _Known, opsets: Mapping[str, int]) -> Node:
    if node.domain or node.op not in ("Resize", "Split", "SplitToSequence", "Squeeze", "Unsqueeze"):
        return node
    if isinstance(axes := node.attributes.get("axes"), tuple) and not axes:
        others = {key: value for key, value in node.attributes.items() if key != "axes"}
        return replace(node, op="Identity" if node.op == "Unsqueeze" else node.op, attributes=others)
    if len(node.inputs) != 2:
        return node
    second = known.get(node.inputs[1])
    is_empty = second is not None and second.shape == (0,)
    if node.op == "Split" and is_empty:
        count = {"num_outputs": len(node.outputs)} if opsets[""] >= 18 else {}
        return replace(node, inputs=node.inputs[:1], attributes={**node.attributes, **count})
    if node.op == "Squeeze":
        is_default = not node.inputs[1] or is_empty
    else:  # With a size, even of 1, ONNX would ignore keepdims. PyTorch's unbind counts on it.
        is_default = (
            node.op == "SplitToSequence" and isinstance(second, np.ndarray) and np.array_equal(second, 1)
        )
    return replace(node, inputs=node.inputs[:1]) if is_default else node
