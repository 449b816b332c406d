"""Converts arrays, tensors' descriptions and attributes to ONNX's messages."""

import operator
from typing import Any

import numpy as np

from clinfer.building import spec
from clinfer.building.onnx_pb2 import AttributeProto, TensorProto, TypeProto, ValueInfoProto
from clinfer.tensor_info import Array, Dimension, TensorInfo

FLOAT, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS = range(1, 9)
_MESSAGE_FIELDS = {GRAPH: "g", 11: "sparse_tensor", 13: "tp"}


def to_tensor(name: str, value: Array) -> TensorProto:
    tensor = TensorProto(name=name, data_type=spec.element_code(value.dtype), dims=value.shape)
    if value.dtype.kind in "OU":
        tensor.string_data.extend(map(_encoded, value.flat))
    elif (bits := spec.BITS[tensor.data_type]) < 8:
        digits = np.unpackbits(value.reshape(-1, 1).view(np.uint8), axis=1, count=bits, bitorder="little")
        tensor.raw_data = np.packbits(digits, bitorder="little").tobytes()
    else:
        tensor.raw_data = value.astype(value.dtype.newbyteorder("<"), copy=False).tobytes()
    return tensor


def to_value_info(info: TensorInfo) -> ValueInfoProto:
    tensor = TypeProto.Tensor(elem_type=spec.element_code(info.dtype))
    if info.shape is not None:
        tensor.shape.CopyFrom(TypeProto.Shape(dim=map(_to_dimension, info.shape)))
    return ValueInfoProto(name=info.name, type=TypeProto(tensor_type=tensor))


def from_type(name: str, proto: TypeProto) -> TensorInfo:
    tensor = proto.tensor_type
    shape = tuple(map(_from_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return TensorInfo(name, spec.element_type(tensor.elem_type), shape)


def to_attribute(name: str, kind: int, value: Any) -> AttributeProto:
    """Raises TypeError or ValueError if the value is not of that kind."""
    attribute = AttributeProto(name=name, type=kind)
    if kind == INT:
        is_type = isinstance(value, np.dtype | type)
        attribute.i = spec.element_code(np.dtype(value)) if is_type else operator.index(value)
    elif kind == INTS:
        attribute.ints.extend(map(operator.index, value))
    elif kind == FLOAT:
        attribute.f = float(value)
    elif kind == FLOATS:
        attribute.floats.extend(map(float, value))
    elif kind == STRING:
        attribute.s = _encoded(value)
    elif kind == STRINGS and not isinstance(value, str):
        attribute.strings.extend(map(_encoded, value))
    elif kind == TENSOR:
        attribute.t.CopyFrom(to_tensor("", np.asarray(value)))
    elif kind in _MESSAGE_FIELDS and hasattr(value, "SerializeToString"):
        getattr(attribute, _MESSAGE_FIELDS[kind]).MergeFromString(value.SerializeToString())
    else:
        raise TypeError(f"attribute {name!r} cannot be a {type(value).__name__}")
    return attribute


def _encoded(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


def _to_dimension(size: Dimension) -> TypeProto.Dimension:
    return (
        TypeProto.Dimension(dim_param=size) if isinstance(size, str) else TypeProto.Dimension(dim_value=size)
    )


def _from_dimension(proto: TypeProto.Dimension) -> Dimension:
    return proto.dim_value if proto.HasField("dim_value") else proto.dim_param or None
