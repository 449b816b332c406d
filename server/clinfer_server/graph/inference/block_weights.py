"""Surrogates for Microsoft's operators on block weights, whose shapes count packed bytes."""

import numpy as np

from clinfer_server.graph.graph import Graph, Node


def block_weight_surrogates(node: Node, graph: Graph) -> list[Node]:
    """The same operator on unpacked weights; nothing for another operator, or a form that is not known."""
    if (
        node.domain != "com.microsoft"
        or len(node.outputs) != 1
        or len(list(filter(None, node.inputs[:3]))) < 3
    ):
        return []
    attributes, weights = node.attributes, f"{__name__}.weights of {node.outputs[0]}"
    if node.op == "MatMulNBits":
        shape = attributes.get("K"), attributes.get("N")
        if all(isinstance(size, int) and size >= 0 for size in shape):
            return [_of_shape(weights, shape), Node("", "MatMul", (node.inputs[0], weights), node.outputs)]
    if node.op == "GatherBlockQuantized":
        data, indices, scales = node.inputs[:3]
        info, bits = graph.tensors.get(data), attributes.get("bits", 4)
        if info and info.shape and all(isinstance(size, int) for size in info.shape) and bits in (2, 4, 8):
            unpacked = (
                *info.shape[:-1],
                int(info.shape[-1] or 0) * (8 // bits if info.dtype == np.uint8 else 1),
            )
            sizes, typed = f"{weights} sizes", f"{weights} typed"
            return [
                _of_shape(weights, unpacked),
                Node("", "Shape", (weights,), (sizes,)),
                Node("", "Reshape", (scales, sizes), (typed,)),
                Node(
                    "", "Gather", (typed, indices), node.outputs, {"axis": attributes.get("gather_axis", 0)}
                ),
            ]
    return []


def _of_shape(name: str, shape: tuple[object, ...]) -> Node:
    return Node("", "RandomUniform", (), (name,), {"shape": shape})
