"""Validates a graph and infers its types, whatever format it was read from."""

from collections.abc import Mapping

import onnx

from clinfer.errors import InvalidModelError, UnsupportedError
from clinfer_server.graph import Graph, Node, limits
from clinfer_server.graph.declarations import with_declarations
from clinfer_server.graph.defaults import without_defaults
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.graph.onnx_proto import schema_of, to_node
from clinfer_server.graph.structure import all_nodes, with_subgraphs


def validated(graph: Graph) -> Graph:
    """The graph with its tensors' types inferred. An unknown operator passes: a backend may know it."""
    _check_declared(graph, graph.inputs, "input")
    for node in all_nodes(graph):
        check_node(node, graph.opsets)
    graph = with_declarations(infer_tensors(without_defaults(graph)), graph)
    _check_declared(graph, graph.outputs, "output")
    for info in graph.tensors.values():
        limits.check_shape(info.name, info.shape or ())
    return graph


def _check_declared(graph: Graph, names: tuple[str, ...], role: str) -> None:
    for name in names:
        if name not in graph.tensors:
            raise InvalidModelError(
                f"{role} {name!r} has no element type; declare one when exporting the model"
            )
        limits.check_shape(name, graph.tensors[name].shape or ())


def check_node(node: Node, opsets: Mapping[str, int]) -> None:
    if node.domain not in opsets:
        raise InvalidModelError(
            f"{node} is in the domain {node.domain!r}, for which the model names no opset"
        )
    schema = schema_of(node, opsets)
    if schema is None:
        return
    # An older opset is fine for an operator that has not changed since.
    oldest = schema_of(node, {**opsets, "": limits.OLDEST_OPSET})
    if oldest and oldest.since_version > schema.since_version:
        raise UnsupportedError(
            f"{node} is from ONNX opset {opsets['']}, and the oldest supported is {limits.OLDEST_OPSET}; "
            "upgrade the model with onnx.version_converter"
        )
    if schema.deprecated:
        return
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = dict(opsets)
    # Subgraphs are checked separately: here ONNX would not know the tensors that they capture.
    alone = with_subgraphs(node, lambda _: Graph((), (), (), {}, {}, opsets))
    try:
        onnx.checker.check_node(to_node(alone, opsets), context)
    except onnx.checker.ValidationError as error:
        raise InvalidModelError(f"{node} is not valid: {str(error).splitlines()[0]}") from None
    takes_list = schema.inputs and schema.inputs[-1].option == schema.FormalParameterOption.Variadic
    if takes_list and not all(node.inputs[len(schema.inputs) - 1 :]):  # ONNX's checker lets this pass
        raise InvalidModelError(f"{node} is not valid: an input in its list has no name")
