"""Surrogates: standard nodes that replace, for inference only, an operator that has no rule in ONNX."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from clinfer.tensor_info import TensorInfo
from clinfer_server.graph.append_to_cache import NEW, STARTS, is_append
from clinfer_server.graph.graph import Graph, Node
from clinfer_server.graph.inference.block_weights import block_weight_surrogates
from clinfer_server.graph.inference.onnxruntime_schemas import onnxruntime_signatures, signature_of
from clinfer_server.graph.onnx_proto import schema_of

UNKNOWN = TensorInfo(f"{__name__}.unknown", np.dtype(np.int64), None)
"""An input that surrogates read, of which not even the rank is known."""

_KEEP_SHAPE = {
    "": ("GroupNormalization", "LayerNormalization", "SimplifiedLayerNormalization"),
    "com.microsoft": (
        *("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "BiasSoftmax", "RotaryEmbedding"),
        *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
        *("DequantizeLinear", "QuantizeLinear", "QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"),
    ),
}
"""Their first result has the shape of their first input."""

_WITH_ACTIVATION = {("com.microsoft", "FusedConv"): "Conv", ("com.microsoft", "FusedGemm"): "Gemm"}

_ELEMENT_TYPES = {f"tensor({name.lower()})": code for name, code in TensorProto.DataType.items()}

_Type = str | int | None
"""The name of a tensor that has the type, an element type's code, or None if it is not known."""


def surrogates(node: Node, graph: Graph) -> Iterator[Node]:
    """Nodes whose results have the types of this one's: by its schema, or else as the file declares."""
    if op := _WITH_ACTIVATION.get((node.domain, node.op)):
        yield replace(node, domain="", op=op, inputs=node.inputs[:3])
        return
    if is_append(node):
        first, row = (f"{__name__}.{part} of {node.name}" for part in ("first", "row"))
        yield Node("", "Constant", (), (first,), {"value": np.array(0)})
        yield Node("", "Gather", (node.inputs[STARTS], first), (row,))
        yield Node("", "Gather", (node.inputs[NEW], row), node.outputs, {"axis": node.attributes["axis"]})
        return
    if nodes := block_weight_surrogates(node, graph):
        yield from nodes
        return
    for index, name in enumerate(node.outputs):
        kind = _by_constraints(node, index, graph) or _by_definition(node)
        if not kind and name in graph.tensors:
            kind = helper.np_dtype_to_tensor_dtype(graph.tensors[name].dtype)
        if not (name and kind):
            continue
        keeps_shape = index == 0 and node.op in _KEEP_SHAPE.get(node.domain, ()) and any(node.inputs[:1])
        like = node.inputs[0] if keeps_shape else UNKNOWN.name
        if isinstance(kind, int):
            yield Node("", "RandomUniformLike", (like,), (name,), {"dtype": kind})
        elif kind == like:
            yield Node("", "Neg", (like,), (name,))  # Inference would propagate values through an Identity.
        else:
            shape = f"{__name__}.shape of {name}"
            yield Node("", "Shape", (like,), (shape,))
            yield Node("", "Reshape", (kind, shape if keeps_shape else like), (name,))


def _by_constraints(node: Node, index: int, graph: Graph) -> _Type:
    schema = schema_of(node, graph.opsets)
    types = signature_of(schema) if schema else onnxruntime_signatures().get((node.domain, node.op))
    if not (types and types.outputs):
        return None
    # The last parameter may be variadic.
    wanted = types.outputs[min(index, len(types.outputs) - 1)]
    alike = (name for name, kind in zip(node.inputs, types.inputs, strict=False) if name and kind == wanted)
    return _ELEMENT_TYPES.get(wanted) or next(alike, None)


def _by_definition(node: Node) -> _Type:
    """The type that the operator's documentation gives, where its type constraints leave a choice."""
    match node.domain, node.op:
        case "com.microsoft", "QGemm":
            return next(filter(None, node.inputs[8:]), TensorProto.FLOAT)
        case "com.microsoft", "QuantizeLinear":
            return TensorProto.UINT8
        case "com.microsoft", "MatMulInteger16":
            return TensorProto.INT32
        case "com.microsoft", "MurmurHash3":
            return TensorProto.UINT32 if node.attributes.get("positive", 1) else TensorProto.INT32
        case "com.microsoft", "GridSample" | "GroupQueryAttention" | "MultiHeadAttention":
            return next(iter(node.inputs), None)
        case "", "SimplifiedLayerNormalization" | "LayerNormalization":
            return TensorProto.FLOAT
    return None
