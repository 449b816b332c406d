"""Takes the large weights out of a serialised ONNX model, so that protobuf never copies them.

Parsing a model whole copies each weight into the message and again out of it, which is most of the time
and memory of a load. Only the framing of three messages is read here; protobuf parses all the rest.
"""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import onnx

from clinfer.errors import InvalidModelError
from clinfer_server.graph import limits

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | _DELIMITED
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER << 3 | _DELIMITED
_NODE = onnx.GraphProto.NODE_FIELD_NUMBER << 3 | _DELIMITED
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER << 3 | _DELIMITED

_LARGE = 1 << 16
_MAX_TENSOR_FIELDS = 2 * limits.MAX_RANK

NOT_A_MODEL = "the file is not an ONNX or TFLite model, or it is damaged; download or export it again"


class _Field(NamedTuple):
    tag: int
    whole: memoryview
    payload: memoryview


def parse_model(data: memoryview) -> tuple[onnx.ModelProto, dict[str, memoryview]]:
    """The model, and by name the bytes of those initializers that were left empty in it."""
    model = onnx.ModelProto()
    weights: dict[str, memoryview] = {}
    for index, field in enumerate(_fields(data)):
        limits.check_entry_count(index)
        if field.tag == _GRAPH:
            _parse_graph(field.payload, model.graph, weights)
        else:
            model.MergeFromString(bytes(field.whole))
    return model, weights


def _parse_graph(data: memoryview, graph: onnx.GraphProto, weights: dict[str, memoryview]) -> None:
    nodes = count(1)
    for index, field in enumerate(_fields(data)):
        limits.check_entry_count(index)
        if field.tag == _NODE:
            limits.check_node_count(next(nodes))
        if field.tag == _INITIALIZER and len(field.payload) > _LARGE and (parts := _split(field.payload)):
            tensor = graph.initializer.add()
            tensor.MergeFromString(parts[0])
            weights[tensor.name] = parts[1]
        else:
            graph.MergeFromString(bytes(field.whole))


def _split(tensor: memoryview) -> tuple[bytes, memoryview] | None:
    """A tensor's other fields and its raw data, if it has any."""
    start = 0
    for _, field in zip(range(_MAX_TENSOR_FIELDS), _fields(tensor), strict=False):
        end = start + len(field.whole)
        if field.tag == _RAW_DATA:
            return b"".join((tensor[:start], tensor[end:])), field.payload
        start = end
    return None


def _fields(message: memoryview) -> Iterator[_Field]:
    start = 0
    while start < len(message):
        tag, position = _varint(message, start)
        if tag & 7 == _DELIMITED:
            length, position = _varint(message, position)
        elif tag & 7 == _VARINT:
            length = _varint(message, position)[1] - position
        elif tag & 7 in (_FIXED32, _FIXED64):
            length = 4 if tag & 7 == _FIXED32 else 8
        else:
            raise InvalidModelError(NOT_A_MODEL)
        end = position + length
        if end > len(message):
            raise InvalidModelError(
                f"the ONNX file is truncated: it has {len(message):,} bytes of at least {end:,}; "
                "download or copy it again"
                if tag == _GRAPH
                else NOT_A_MODEL
            )
        yield _Field(tag, message[start:end], message[position:end])
        start = end


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise InvalidModelError(NOT_A_MODEL)
