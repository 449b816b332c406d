"""Serves the tensor under a map. scikit-learn's exports end in ZipMap, and may start with DictVectorizer."""

from collections.abc import Iterator

import onnx
from onnx import TensorProto, helper

from clinfer.tensor_info import Labels

_ML = "ai.onnx.ml"


def replace_maps(graph: onnx.GraphProto) -> dict[str, Labels]:
    """Make such inputs and outputs tensors, in place. Returns their keys, in the order of the last axis."""
    return dict((*_replace_inputs(graph), *_replace_outputs(graph)))


def _replace_inputs(graph: onnx.GraphProto) -> Iterator[tuple[str, Labels]]:
    for value in (each for each in graph.input if each.type.HasField("map_type")):
        readers = [node for node in graph.node if value.name in node.input]
        if [(node.domain, node.op_type) for node in readers] == [(_ML, "DictVectorizer")]:
            keys = _make_identity(readers[0])
            element = value.type.map_type.value_type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(element, [1, len(keys)]))
            yield value.name, keys


def _replace_outputs(graph: onnx.GraphProto) -> Iterator[tuple[str, Labels]]:
    """Any reader but Identity would need the map, and its ZipMap then stays."""
    needed = {name for node in graph.node if node.op_type != "Identity" for name in node.input}
    for node in [each for each in graph.node if (each.domain, each.op_type) == (_ML, "ZipMap")]:
        copies = set(node.output)
        for each in graph.node:
            if each.op_type == "Identity" and copies.intersection(each.input):
                copies.update(each.output)
        if copies & needed:
            continue
        keys = _make_identity(node)
        for value in (*graph.value_info, *graph.output):
            if value.name in copies:
                value.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
        yield from ((value.name, keys) for value in graph.output if value.name in copies)


def _make_identity(node: onnx.NodeProto) -> Labels:
    """Returns the keys that the node had."""
    texts = tuple(text.decode(errors="replace") for each in node.attribute for text in each.strings)
    numbers = tuple(number for each in node.attribute for number in each.ints)
    node.op_type, node.domain = "Identity", ""
    node.ClearField("attribute")
    return texts or numbers
