"""Estimates how long ONNX Runtime takes for a node, from shapes alone.

The rates are a quick processor's and an unknown size counts as 1, so the estimate is low rather than high.
"""

import math

from clinfer_server.graph import Graph, Node
from clinfer_server.graph.declarations import as_declared

_FLOPS_OF_A_CORE = 200e9
_BYTE_RATE_OF_A_CORE = 50e9
_CORES_THAT_SATURATE_MEMORY = 2
_NODE_SECONDS = 0.5e-6

_MOVE_NO_DATA = ("Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze")


def host_seconds(node: Node, graph: Graph, cores: int) -> float:
    """A node with subgraphs counts as one pass through the quickest of them."""
    if any(node.subgraphs):
        return min(sum(host_seconds(each, body, cores) for each in body.nodes) for body in node.subgraphs)
    computing = _flops(node, graph) / (_FLOPS_OF_A_CORE * cores)
    moving = _moved_bytes(node, graph) / (_BYTE_RATE_OF_A_CORE * min(cores, _CORES_THAT_SATURATE_MEMORY))
    return _NODE_SECONDS + max(computing, moving)


def tensor_bytes(name: str, graph: Graph) -> int:
    return math.prod(_shape(name, graph)) * graph.tensors[name].dtype.itemsize if name in graph.tensors else 0


def _shape(name: str, graph: Graph) -> list[int]:
    """It has at least one axis."""
    shape = as_declared(graph.tensors[name], graph).shape if name in graph.tensors else None
    return [max(size, 1) if isinstance(size, int) else 1 for size in shape or (1,)]


def _moved_bytes(node: Node, graph: Graph) -> int:
    if node.op in _MOVE_NO_DATA:
        return 0
    written = sum(tensor_bytes(name, graph) for name in node.outputs)
    reads_a_part = node.op.startswith(("Gather", "Slice"))
    return written + (written if reads_a_part else sum(tensor_bytes(name, graph) for name in node.inputs))


def _flops(node: Node, graph: Graph) -> float:
    """Those of products. Memory limits any other node."""
    operands = node.inputs[::3] if node.op.startswith("QLinear") else node.inputs
    if len(operands) < 2 or not node.outputs:
        return 0
    x, weights, y = (_shape(name, graph) for name in (*operands[:2], node.outputs[0]))
    if node.op == "ConvTranspose":
        products = math.prod(x) * math.prod(weights[1:])
    elif "Conv" in node.op:
        products = math.prod(y) * math.prod(weights[1:])
    elif "Gemm" in node.op:
        products = math.prod(x) * y[-1]
    elif "MatMul" in node.op:
        products = math.prod(y) * x[-1]
    elif node.op in ("GRU", "LSTM", "RNN"):
        products = math.prod(x[:-1]) * sum(math.prod(_shape(name, graph)) for name in operands[1:3])
    else:
        return 0
    is_8_bit = operands[0] in graph.tensors and graph.tensors[operands[0]].dtype.itemsize == 1
    return products / 2 if is_8_bit else 2 * products
