"""Rewrites int8 weights as uint8, with zero points that are 128 higher.

Without VNNI, ONNX Runtime's x86 kernels add pairs of uint8 by int8 products in 16 bits, which saturate. Its
own option against that misses newer opsets, and fails on a weight or a zero point with two readers.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from clinfer_server.graph import Graph, Node
from clinfer_server.graph.emitter import Emitter

_ZERO_POINTS: dict[str, Mapping[int, int]] = {
    "ConvInteger": {1: 3},
    "DequantizeLinear": {0: 2},  # it is fused with the product that reads it
    "DynamicQuantizeLSTM": {1: 9, 2: 11},
    "DynamicQuantizeMatMul": {1: 3},
    "MatMulInteger": {1: 3},
    "MatMulIntegerToFloat": {1: 5},
    "QAttention": {1: 7},
    "QGemm": {3: 5},
    "QLinearConv": {3: 5},
    "QLinearMatMul": {3: 5},
}
"""For each weight's position among an operator's inputs, that of its zero point."""
_OFFSET = 128


def with_unsigned_weights(node: Node, graph: Graph, out: Emitter) -> Node:
    def is_signed(name: str) -> bool:
        known = graph.constants.get(name, graph.tensors.get(name))
        return known is not None and known.dtype == np.int8

    def unsigned(name: str) -> str:
        if (value := graph.constants.get(name)) is not None:
            return out.constant(value.view(np.uint8) ^ np.uint8(_OFFSET))
        raised = out.emit("Add", out.emit("Cast", name, to=TensorProto.INT32), np.int32(_OFFSET))
        return out.emit("Cast", raised, to=TensorProto.UINT8)

    if node.op not in _ZERO_POINTS:
        return node
    inputs, zero_shape = list(node.inputs), tuple[int, ...]()
    if node.op == "DequantizeLinear":
        # It fuses only constant scales, and itself makes the codes after a QuantizeLinear unsigned.
        producer = graph.producers.get(inputs[0])
        if inputs[1] not in graph.constants or (producer and producer.op == "QuantizeLinear"):
            return node
        zero_shape = graph.constants[inputs[1]].shape
    elif is_signed(inputs[0]):  # products of two int8 are widened first
        return node
    for weight, zero in _ZERO_POINTS[node.op].items():
        if is_signed(inputs[weight]):
            inputs += [""] * (zero + 1 - len(inputs))
            inputs[weight] = unsigned(inputs[weight])
            given = inputs[zero]
            inputs[zero] = unsigned(given) if given else out.constant(np.full(zero_shape, _OFFSET, np.uint8))
    return replace(node, inputs=tuple(inputs))
