"""The operators that ONNX Runtime's highest level of optimisation writes, whose channels lie in blocks.

Each expands into the plain operator on the plain layout, so a graph's must all be expanded, or none.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.inference.onnxruntime_schemas import onnxruntime_block_size
from clinfer_server.graph.structure import constants_by_name, walk, with_subgraphs
from clinfer_server.passes.expansion.builder import Builder
from clinfer_server.passes.expansion.channels_last import channels_first, channels_to_end
from clinfer_server.passes.expansion.linear import fused_conv
from clinfer_server.passes.expansion.table import expansion

DOMAIN = "com.microsoft.nchwc"

_ELEMENTWISE = {
    *("Add", "Sum", "Mul", "Relu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "LeakyRelu"),
    *("Gelu", "FastGelu", "QuickGelu"),
}


def without_block_reshapes(graph: Graph) -> Graph | None:
    """The graph, less the Reshapes that let blocks broadcast. None if another node depends on the layout."""
    constants, blocked, reshapes = constants_by_name(graph), set[str](), set[Node]()
    for each in walk(graph):
        for node in each.nodes:
            is_blocked = [name in blocked for name in node.inputs]
            if node.domain == DOMAIN:
                if not _reads_its_layout(node, is_blocked, constants):
                    return None
            elif not any(is_blocked):
                continue
            elif _is_block_reshape(node, constants):
                reshapes.add(node)
            elif not all(is_blocked) or not (node.op in _ELEMENTWISE or _joins_channels(node)):
                return None
            blocked.update(node.outputs if node.op != "ReorderOutput" else ())
        if not blocked.isdisjoint(each.outputs):
            return None

    def rewritten(scope: Graph) -> Graph:
        nodes = (
            Node(node.name, "Identity", node.inputs[:1], node.outputs)
            if node in reshapes
            else with_subgraphs(node, rewritten)
            for node in scope.nodes
        )
        return replace(scope, nodes=tuple(nodes))

    return rewritten(graph)


def _reads_its_layout(node: Node, is_blocked: Sequence[bool], constants: Mapping[str, Array]) -> bool:
    """A convolution with less than a block of channels reads them plain."""
    is_plain = node.op == "ReorderInput"
    if node.op == "Conv" and len(node.inputs) > 1 and node.attributes.get("group", 1) == 1:
        shape = np.shape(constants.get(node.inputs[1], 0))
        is_plain = len(shape) > 1 and shape[1] < onnxruntime_block_size()
    wanted = [not is_plain, False, False, any(node.inputs[3:])]
    return list(is_blocked) == wanted[: len(is_blocked)]


def _is_block_reshape(node: Node, constants: Mapping[str, Array]) -> bool:
    shape = constants.get(node.inputs[-1]) if node.op == "Reshape" else None
    match None if shape is None else shape.tolist():
        case [0, _, 0, 0, *last]:
            return last in ([], [onnxruntime_block_size()])
    return False


def _joins_channels(node: Node) -> bool:
    return node.op == "Concat" and node.attributes.get("axis") == 1


@expansion(f"{DOMAIN}.ReorderInput")
def reorder_input(out: Builder, x: str, *, channels_last: int = 0) -> str:
    x = channels_first(out, x, 4) if channels_last else x
    missing = -out.fixed_size(x, 1) % onnxruntime_block_size()
    return out.emit("Pad", x, pads=[0, 0, 0, 0, 0, missing, 0, 0]) if missing else x


@expansion(f"{DOMAIN}.ReorderOutput")
def reorder_output(out: Builder, x: str, *, channels: int, channels_last: int = 0) -> str | None:
    if not 0 <= (padding := out.fixed_size(x, 1) - channels) < onnxruntime_block_size():
        return None
    y = out.emit("Slice", x, starts=[0], ends=[channels], axes=[1]) if padding else x
    return channels_to_end(out, y, 4) if channels_last else y


def plain_weights(packed: Array, block: int) -> Array:
    """Packed weights lie as [filter block, channel block, height, width, channel, filter]."""
    filters, channels, *window = packed.shape
    inner = block if channels >= block else 1
    blocks = packed.reshape(filters // block, channels // inner, *window, inner, block)
    return blocks.transpose(0, 5, 1, 4, 2, 3).reshape(packed.shape)


@expansion(f"{DOMAIN}.Conv")
def conv(out: Builder, x: str, weights: str, bias: str = "", residual: str = "", **attributes: Any) -> str:
    plain = out.constant(plain_weights(out.value(weights), onnxruntime_block_size()))
    return fused_conv(out, x, plain, bias, residual, **attributes)


@expansion(*(f"{DOMAIN}.{op}" for op in ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")))
def pool(out: Builder, x: str, **window: Any) -> str:
    return out.emit(out.node.op, x, **window)


@expansion(f"{DOMAIN}.Upsample")
def upsample(
    out: Builder,
    x: str,
    *,
    scales: Sequence[int],
    mode: str = "nearest",
    coordinate_transformation_mode: str = "asymmetric",
) -> str | None:
    factors = np.array(scales, np.float32)
    if out.opset >= 11:
        how = {"coordinate_transformation_mode": coordinate_transformation_mode, "nearest_mode": "floor"}
        return out.emit_many("Resize", x, np.zeros(0, np.float32), factors, outputs=1, mode=mode, **how)[0]
    if coordinate_transformation_mode != "asymmetric":
        return None
    return out.emit("Resize" if out.has("Resize") else "Upsample", x, factors, mode=mode)
