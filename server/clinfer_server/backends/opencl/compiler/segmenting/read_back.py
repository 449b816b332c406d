"""Finds the shapes that depend on values which only the device computes, such as a k that counts scores.

The host reads those values between two segments. To the second they are small inputs, like any others that
decide a shape.
"""

import math
from typing import cast

from clinfer.descriptions import Shape
from clinfer_server.backends.opencl.compiler.ir.derived import MAX_HOST_ELEMENTS
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.data_dependence import deciding_inputs, is_counted

_PRODUCTS = ("Conv", "Gemm", "MatMul")
"""Parts of the names of operators that are matrix products."""


def values_to_read_back(graph: Graph) -> dict[Node, set[str]]:
    """For each node that has any, its deciding inputs that follow from a product or from a large input."""
    on_device = {name for name in graph.inputs if _is_large(graph, name)}
    found = {}
    for node in graph.nodes:
        is_plain = not (node.domain or is_counted(node) or any(node.subgraphs))
        if is_plain and (names := on_device.intersection(deciding_inputs(node, graph)) - {*graph.inputs}):
            found[node] = names
        is_product = any(part in node.op for part in _PRODUCTS)
        if node.op not in ("Shape", "Size") and (is_product or not on_device.isdisjoint(node.reads)):
            on_device.update(filter(None, node.outputs))
    return found


def _is_large(graph: Graph, name: str) -> bool:
    info = graph.tensors.get(name)
    return bool(info and info.is_fixed and math.prod(cast(Shape, info.shape)) > MAX_HOST_ELEMENTS)
