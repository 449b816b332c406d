"""Composite operators as graphs of simpler ones, from the function bodies in ONNX's specification."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx

from clinfer.tensor_info import TensorInfo
from clinfer_server.graph.from_onnx import from_function
from clinfer_server.graph.graph import Graph, Node
from clinfer_server.graph.onnx_proto import schema_of, to_node, to_type
from clinfer_server.graph.structure import prune


def function_body(
    node: Node, input_infos: Sequence[TensorInfo | None], opsets: Mapping[str, int]
) -> Graph | None:
    """The node as a graph of simpler operators, or None if ONNX defines none for it.

    `input_infos` lines up with `node.inputs`, with None for one that is left out. The graph's inputs and
    outputs match the node's present ones by position. It has names and opsets of its own, and its
    `tensors` describes its inputs and constants.
    """
    schema = schema_of(node, opsets)
    if schema is None:
        return None
    call = to_node(node, opsets)
    types = [to_type(info) if info else onnx.TypeProto() for info in input_infos]
    serialized = _definition(schema, opsets.get(node.domain, 1), call, types)
    if not serialized:
        return None
    defaults = [each.default_value for each in schema.attributes.values() if each.default_value.type]
    body = prune(from_function(onnx.FunctionProto.FromString(serialized), call, defaults))
    present = (info for name, info in zip(node.inputs, input_infos, strict=True) if name)
    inputs = {name: replace(info, name=name) for name, info in zip(body.inputs, present, strict=True) if info}
    return replace(body, tensors={**body.tensors, **inputs}, opsets={**opsets, **body.opsets})


def _definition(schema: Any, opset: int, call: onnx.NodeProto, types: Sequence[onnx.TypeProto]) -> bytes:
    def nearest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_function:
        return bytes(schema.get_function_with_opset_version(nearest(schema.function_opset_versions)))
    if not schema.has_context_dependent_function:
        return b""
    version = nearest(schema.context_dependent_function_opset_versions)
    context = call.SerializeToString(), [each.SerializeToString() for each in types]
    return bytes(schema.get_context_dependent_function_with_opset_version(version, *context))
