"""What differs between versions of ONNX's operators, for writing nodes into a file of any opset."""

from collections.abc import Hashable

import onnx

from clinfer_server.graph import Graph, Node
from clinfer_server.graph.onnx_proto import schema_of
from clinfer_server.graph.structure import all_nodes

_SUFFICIENT_OPSET = 11
"""The first that has Range, negative axes and dynamic quantisation."""

_PREFERRED_OPSET = 21


def working_opset(graph: Graph) -> int:
    """The opset to expand in: the file's, or a newer one in which its nodes mean the same."""
    own = graph.opsets.get("", 1)
    if own >= _SUFFICIENT_OPSET:
        return own
    standard = {node.op: node for node in all_nodes(graph) if not node.domain}.values()
    if not standard:
        return _PREFERRED_OPSET
    for opset in range(_SUFFICIENT_OPSET, own, -1):
        if all(_signature(node, own) == _signature(node, opset) for node in standard):
            return opset
    return own


def _signature(node: Node, opset: int) -> Hashable:
    """Up to opset 11, a version with the same signature only admits more types or values."""
    if (schema := schema_of(node, {"": opset})) is None:
        return None
    defaults = {name: each.default_value.SerializeToString() for name, each in schema.attributes.items()}
    # Dropout's mask became boolean.
    outputs = tuple(each.type_str for each in schema.outputs[1:])
    return schema.deprecated, len(schema.inputs), outputs, frozenset(defaults.items())


def input_names(op: str, opset: int | None = None) -> list[str]:
    """The operator's formal inputs in this opset, or in the newest."""
    schema = onnx.defs.get_schema(op, opset) if opset else onnx.defs.get_schema(op)
    return [each.name for each in schema.inputs]
