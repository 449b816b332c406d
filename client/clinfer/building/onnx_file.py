"""Reads an ONNX file's inputs and outputs, and makes one file of a model and its external weights."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError, EncodeError, Message

from clinfer.building import spec
from clinfer.building.messages import from_type
from clinfer.building.onnx_pb2 import ModelProto, TensorProto, ValueInfoProto
from clinfer.errors import InvalidModelError, NotFoundError, ResourceExhaustedError
from clinfer.external_data import read_external_data
from clinfer.tensor_info import TensorInfo
from clinfer.wire.fields import MAX_MESSAGE_BYTES

NOT_A_MODEL = "the file is not an ONNX or TFLite model, or it is damaged; download or export it again"

_EXTERNAL = 1
_TOO_LARGE = (
    "with its weights, the model is over the 2 GiB that one ONNX file can hold; give `clinfer serve` its "
    "path, and join such models in a Triton ensemble"
)


def as_one_file(path: Path) -> bytes:
    model = parse(read_file(path))
    embed_weights(model, path)
    return serialize(model)


def read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise NotFoundError(f"there is no model file at {str(path)!r}")
        if path.stat().st_size > MAX_MESSAGE_BYTES:
            raise ResourceExhaustedError(_TOO_LARGE)
        return path.read_bytes()
    except OSError as error:
        raise InvalidModelError(f"cannot read {str(path)!r}: {error.strerror}") from None


def parse(contents: bytes) -> ModelProto:
    try:
        model = ModelProto.FromString(contents)
    except DecodeError:
        raise InvalidModelError(NOT_A_MODEL) from None
    if not model.graph.output:
        raise InvalidModelError(NOT_A_MODEL)
    return model


def serialize(model: ModelProto) -> bytes:
    try:
        contents = model.SerializeToString()
    except (EncodeError, ValueError):
        raise ResourceExhaustedError(_TOO_LARGE) from None
    if len(contents) > MAX_MESSAGE_BYTES:
        raise ResourceExhaustedError(_TOO_LARGE)
    return contents


def embed_weights(model: ModelProto, path: Path | None) -> bool:
    """Copy the external weights, which lie beside `path`, into the model. Returns whether it had any."""
    tensors = [each for each in _tensors_in(model) if each.data_location == _EXTERNAL]
    sizes = [-(-math.prod(each.dims) * spec.BITS.get(each.data_type, 0) // 8) for each in tensors]
    if sum(sizes) > MAX_MESSAGE_BYTES:
        raise ResourceExhaustedError(_TOO_LARGE)
    for tensor, size in zip(tensors, sizes, strict=True):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        tensor.raw_data = bytes(read_external_data(tensor.name, entries, path, size))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return bool(tensors)


def inputs_and_outputs(model: ModelProto) -> tuple[list[TensorInfo], list[TensorInfo]]:
    graph = model.graph
    stored = {each.name for each in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    return [_info(each) for each in graph.input if each.name not in stored], [*map(_info, graph.output)]


def _info(value: ValueInfoProto) -> TensorInfo:
    """A map, or a sequence of maps, is served as the tensor of its values."""
    kind = value.type
    names = (value.name, *(size.dim_param for size in kind.tensor_type.shape.dim))
    if not all(isinstance(name, str) for name in names):  # protobuf gives bytes for what is not UTF-8
        raise InvalidModelError(NOT_A_MODEL)
    if kind.sequence_type.elem_type.HasField("map_type"):
        return TensorInfo(value.name, np.dtype(np.float32), None)
    if kind.HasField("map_type"):
        return replace(from_type(value.name, kind.map_type.value_type), shape=None)
    if not kind.tensor_type.elem_type:
        raise InvalidModelError(
            f"{value.name!r} is not declared as a tensor; export the model with plain ones"
        )
    info = from_type(value.name, kind)
    shape = info.shape and tuple(None if isinstance(s, int) and s < 0 else s for s in info.shape)
    return replace(info, shape=shape)


def _tensors_in(message: Message) -> Iterator[TensorProto]:
    """At any depth: in subgraphs, functions and attributes too."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if isinstance(value, Message) else value:
                yield from _tensors_in(each)
