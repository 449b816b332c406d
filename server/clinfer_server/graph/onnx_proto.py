"""Graph -> ONNX protobuf, for ONNX's own inference and for the backends that take a model."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.graph.graph import Graph, Node

SHAPE_DATA_SIZE = 1024
"""A constant with more elements than this is a weight: its values decide no shape."""

_OLDEST_IR_VERSION = 4
"""The first in which an initializer need not be listed as an input."""


@lru_cache(maxsize=1024)
def _schema(op: str, version: int, domain: str) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op, version, domain) if onnx.defs.has(op, version, domain) else None


def schema_of(node: Node, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    """The operator's specification at the graph's opset, if ONNX has one."""
    return _schema(node.op, opsets.get(node.domain, 1), node.domain)


def has_inference(node: Node, opsets: Mapping[str, int]) -> bool:
    """Whether ONNX has a rule for the types of the node's results."""
    schema: Any = schema_of(node, opsets)
    return bool(schema and (schema.has_type_and_shape_inference_function or schema.has_function))


def _opaque_results(graph: Graph) -> list[str]:
    """The declared results of operators that ONNX does not define. Inference has to be told their types."""
    unknown = (node for node in graph.nodes if not schema_of(node, graph.opsets))
    return [name for node in unknown for name in node.outputs if name in graph.tensors]


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for inner in (each.g for node in graph.node for each in node.attribute if each.HasField("g")):
        yield from graphs_in(inner)


def to_model(graph: Graph, *, weights: bool = True) -> onnx.ModelProto:
    """The graph as a model. Without `weights`, large constants have a type and a shape but no data."""
    opsets = [helper.make_opsetid(domain, version) for domain, version in graph.opsets.items()]
    ir_version = max(helper.find_min_ir_version_for(opsets, ignore_unknown=True), _OLDEST_IR_VERSION)
    model = onnx.ModelProto(ir_version=ir_version, opset_import=opsets)
    _fill_graph(model.graph, graph, weights)
    return model


def to_node(node: Node, opsets: Mapping[str, int], *, weights: bool = True) -> onnx.NodeProto:
    proto = onnx.NodeProto(
        name=node.name, op_type=node.op, domain=node.domain, input=node.inputs, output=node.outputs
    )
    schema = schema_of(node, opsets)
    declared: Mapping[str, Any] = schema.attributes if schema and node.attributes else {}
    for name, value in node.attributes.items():
        if isinstance(value, Graph):
            body = proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            _fill_graph(body, value, weights)
            if node.domain:  # BeamSearch and its like check the names of their decoders' inputs and outputs
                _rename(
                    body, {new: old for new, old in value.file_names.items() if old not in value.captures}
                )
        elif isinstance(value, tuple) and not value:
            is_list = name in declared and declared[name].type.name.endswith("S")
            kind = declared[name].type.value if is_list else onnx.AttributeProto.INTS
            proto.attribute.add(name=name, type=kind)
        else:
            proto.attribute.append(helper.make_attribute(name, _attribute_value(value)))
    return proto


def to_type(info: TensorInfo) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(info.dtype), info.shape)


def to_tensor(name: str, value: Array, *, weights: bool = True) -> onnx.TensorProto:
    if weights or value.size <= SHAPE_DATA_SIZE:
        return numpy_helper.from_array(value, name)
    return onnx.TensorProto(
        name=name, data_type=helper.np_dtype_to_tensor_dtype(value.dtype), dims=value.shape
    )


def strings_of(proto: onnx.TensorProto) -> Array:
    """ONNX's own reader drops a last NUL, and pads every string to the longest."""
    return np.array([text.decode() for text in proto.string_data], object).reshape(proto.dims)


def _attribute_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_attribute_value(item) for item in value]
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value


def _rename(proto: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for graph in graphs_in(proto):
        values: Any = (*graph.input, *graph.output, *graph.value_info, *graph.initializer)
        for value in values:
            value.name = names.get(value.name, value.name)
        for tensors in (each for node in graph.node for each in (node.input, node.output)):
            tensors[:] = [names.get(name, name) for name in tensors]


def _fill_graph(proto: onnx.GraphProto, graph: Graph, weights: bool) -> None:
    def described(name: str) -> onnx.ValueInfoProto:
        info = graph.tensors.get(name)
        return onnx.ValueInfoProto(name=name, type=to_type(info) if info else None)

    proto.name = "graph"
    proto.node.extend(to_node(node, graph.opsets, weights=weights) for node in graph.nodes)
    proto.input.extend(map(described, graph.inputs))
    proto.output.extend(map(described, graph.outputs))
    for name, value in graph.constants.items():
        proto.initializer.add().CopyFrom(to_tensor(name, value, weights=weights))
    proto.value_info.extend(described(name) for name in _opaque_results(graph) if name not in graph.outputs)
