"""Takes the large weights out of a serialised ONNX model, so that protobuf never copies them.

Parsing a model whole copies each weight into the message and again out of it, which is most of the time
and memory of a load. Only the framing of three messages is read here; protobuf parses all the rest.
"""

from itertools import count, islice

import onnx
from google.protobuf.message import DecodeError

from clinfer.errors import InvalidArgumentError, InvalidModelError
from clinfer.wire.fields import OverrunError, fields, key_of
from clinfer_server.graph import limits

_GRAPH = key_of(onnx.ModelProto.GRAPH_FIELD_NUMBER)
_INITIALIZER = key_of(onnx.GraphProto.INITIALIZER_FIELD_NUMBER)
_NODE = key_of(onnx.GraphProto.NODE_FIELD_NUMBER)
_RAW_DATA = key_of(onnx.TensorProto.RAW_DATA_FIELD_NUMBER)
_LARGE_BYTES = 1 << 16
_MAX_TENSOR_FIELDS = 2 * limits.MAX_RANK

NOT_A_MODEL = "the file is not an ONNX or TFLite model, or it is damaged; download or export it again"


def parse_model(data: memoryview) -> tuple[onnx.ModelProto, dict[str, memoryview]]:
    """The model, and by name the bytes of those initializers that were left empty in it."""
    model = onnx.ModelProto()
    weights: dict[str, memoryview] = {}
    try:
        for index, (key, start, value, end) in enumerate(fields(data)):
            limits.check_entry_count(index)
            if key == _GRAPH:
                _parse_graph(data[value:end], model.graph, weights)
            else:
                model.MergeFromString(bytes(data[start:end]))
    except (DecodeError, InvalidArgumentError) as error:
        if isinstance(error, OverrunError) and error.key == _GRAPH:
            raise InvalidModelError(
                f"the ONNX file is truncated: it has {len(data):,} bytes of at least {error.end:,}; "
                "download or copy it again"
            ) from None
        raise InvalidModelError(NOT_A_MODEL) from None
    return model, weights


def _parse_graph(data: memoryview, graph: onnx.GraphProto, weights: dict[str, memoryview]) -> None:
    nodes = count(1)
    for index, (key, start, value, end) in enumerate(fields(data)):
        limits.check_entry_count(index)
        if key == _NODE:
            limits.check_node_count(next(nodes))
        if key == _INITIALIZER and end - value > _LARGE_BYTES and (parts := _split(data[value:end])):
            tensor = graph.initializer.add()
            tensor.MergeFromString(parts[0])
            weights[tensor.name] = parts[1]
        else:
            graph.MergeFromString(bytes(data[start:end]))


def _split(tensor: memoryview) -> tuple[bytes, memoryview] | None:
    """A tensor's other fields and its raw data, if it has any."""
    for key, start, value, end in islice(fields(tensor), _MAX_TENSOR_FIELDS):
        if key == _RAW_DATA:
            return b"".join((tensor[:start], tensor[end:])), tensor[value:end]
    return None
