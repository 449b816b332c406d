"""Corrections for the cases in which ONNX's inference gives a shape other than the computed one.

They edit the copy of a model that inference sees, which is never run.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper

from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.graph.graph import Graph, Node
from clinfer_server.graph.inference.surrogates import UNKNOWN
from clinfer_server.graph.onnx_proto import graphs_in
from clinfer_server.graph.structure import all_nodes, constants_by_name

_BETTER_RULES = {
    "Reshape": 14,  # finds a rank when the target is computed
    "Flatten": 11,  # takes a negative axis, as surrogates need
    # With ceil_mode, older rules count a last window that would start in the padding.
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), 22),
}
"""The opset from which an operator's inference is better, though the operator is the same."""

_SIZE_TYPES = (TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT, TensorProto.DOUBLE)


def use_better_rules(model: onnx.ModelProto, opset: int) -> None:
    """Put each node that has a better rule in a function, since a function may have an opset of its own."""
    functions: dict[bytes, onnx.FunctionProto] = {}
    for node in _standard_nodes(model):
        if (version := _BETTER_RULES.get(node.op_type, 0)) <= opset:
            continue
        inputs = [f"input{index}" for index in range(len(node.input))]
        outputs = [f"output{index}" for index in range(len(node.output))]
        body = onnx.NodeProto(op_type=node.op_type, input=inputs, output=outputs, attribute=node.attribute)
        if (key := body.SerializeToString()) not in functions:
            name, opsets = f"{node.op_type}{len(functions)}", [helper.make_opsetid("", version)]
            functions[key] = helper.make_function(__name__, name, inputs, outputs, [body], opsets)
        node.domain, node.op_type = __name__, functions[key].name
    model.functions.extend(functions.values())
    model.opset_import.add(domain=__name__, version=1)


def hide_narrow_casts(model: onnx.ModelProto) -> None:
    """Stop data propagation at a Cast to a narrow type, which it would treat as keeping every value."""
    for node in _standard_nodes(model):
        if node.op_type == "Cast" and (to := helper.get_node_attr_value(node, "to")) not in _SIZE_TYPES:
            node.CopyFrom(helper.make_node("RandomUniformLike", node.input, node.output, dtype=to))


def open_wrong_sizes(model: onnx.ModelProto, graph: Graph, found: Mapping[str, TensorInfo]) -> bool:
    """Make inference leave open the sizes that it got wrong in `found`. False if there were none."""
    constants = constants_by_name(graph)
    wrong = {node.name for node in all_nodes(graph) if _is_inferred_wrongly(node, constants, found)}
    nodes = [node for node in _standard_nodes(model) if node.name in wrong] if wrong else []
    for node in nodes:
        node.CopyFrom(_of_open_size(node))
    return bool(nodes)


def _of_open_size(node: onnx.NodeProto) -> onnx.NodeProto:
    """A node whose result has the same type and rank, and no known size."""
    if node.op_type == "Range":
        return helper.make_node("Unique", node.input[:1], node.output)
    return helper.make_node("Tile", [node.input[0], UNKNOWN.name], node.output)


def _standard_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (node for graph in graphs_in(model.graph) for node in graph.node if not node.domain)


def _is_inferred_wrongly(node: Node, constants: Mapping[str, Array], found: Mapping[str, TensorInfo]) -> bool:
    if node.domain:
        return False
    if node.op == "ConvTranspose":
        # Inference adds the output padding to a size that automatic padding has already fixed.
        is_automatic = node.attributes.get("auto_pad", "").startswith("SAME")
        if is_automatic and any(node.attributes.get("output_padding", ())):
            return True
        # It drops the axes from the first one that output_shape makes smaller than the input's.
        shapes = (found[name].shape for name in (node.inputs[0], *node.outputs) if name in found)
        return len({len(shape) for shape in shapes if shape}) > 1
    if node.op == "Range":
        return _is_range_length_wrong(*map(constants.get, node.inputs))
    if node.op not in ("Resize", "Upsample") or node.inputs[0] not in found:
        return False
    # Inference multiplies in float64, where 10 times the float32 nearest to 0.7 is less than 7.
    shape = found[node.inputs[0]].shape
    scales = np.ravel(constants.get(node.inputs[:3][-1], node.attributes.get("scales", ())))
    if not shape or scales.dtype.kind != "f":
        return False
    for axis, scale in zip(node.attributes.get("axes", range(len(shape))), scales.tolist(), strict=False):
        size = shape[axis % len(shape)]
        if isinstance(size, int) and np.floor(np.float32(size * scale)) != np.floor(size * scale):
            return True
    return False


def _is_range_length_wrong(*bounds: Array | None) -> bool:
    """Inference subtracts a Range's ends in float32, where 1.1 less 0.1 is not above 1."""
    numbers = [
        each.item() for each in bounds if each is not None and each.size == 1 and each.dtype == np.float32
    ]
    if len(numbers) != 3:
        return False
    start, limit, delta = np.array(numbers)
    with np.errstate(all="ignore"):
        return bool(np.ceil(np.float32(limit - start) / delta) != np.ceil((limit - start) / delta))
