"""WorkloadRequest and WorkloadResponse, with the tensors' bytes kept out of the protobuf library.

The library copies a bytes field twice each way. So it handles only the small fields here. Tensors are
spliced in beside them when a message is sent, and are views into the message when one is received.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeAlias, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer.tensor_info import Array, DType
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire.messages import dtype_from_proto, dtype_to_proto

Buffer: TypeAlias = bytes | memoryview
M = TypeVar("M", bound=Message)

MAX_MESSAGE_BYTES = 2**31 - 1
MAX_FIELDS = 16384
MAX_DESCRIPTION_BYTES = 65536
"""For a tensor's name, type and shape."""

_ALIGNMENT = 16
_LENGTH_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_TENSORS = pb.WorkloadRequest.INPUTS_FIELD_NUMBER  # and WorkloadResponse.outputs
_DATA = pb.Tensor.DATA_FIELD_NUMBER
_PREFIX_BYTES = 6


def encode(head: bytes, tensors: Mapping[str, Array | str]) -> list[Buffer]:
    """The pieces of a message: `head` is its other fields, and a tensor is an array or an import id."""
    parts: list[Buffer] = [head]
    size = len(head)
    for name, tensor in tensors.items():
        if isinstance(tensor, str):
            parts.append(_imported_field(name, tensor))
            size += len(parts[-1])
        else:
            parts.append(_inline_prefix(name, tensor.dtype, tensor.shape, size % _ALIGNMENT))
            size += len(parts[-1]) + tensor.nbytes
            parts.append(tensor.ravel().view(np.uint8).data)
    if size > MAX_MESSAGE_BYTES:
        raise ResourceExhaustedError(
            f"inline tensors may total {MAX_MESSAGE_BYTES} bytes, got {size}; use shared memory"
        )
    return parts


def decode(kind: type[M], message: Buffer) -> tuple[M, dict[str, Array | str]]:
    """The message without its tensors, and each tensor as an aligned array or an import id."""
    head, fields = _split(memoryview(message), _TENSORS, MAX_FIELDS)
    tensors: dict[str, Array | str] = {}
    for field in fields:
        description, data = _split(field, _DATA, 128)
        if len(description) > MAX_DESCRIPTION_BYTES:
            raise InvalidArgumentError(f"a tensor's name and shape may take {MAX_DESCRIPTION_BYTES} bytes")
        name, layout = _read_description(description)
        if name in tensors:
            raise InvalidArgumentError(f"tensor {name!r} is given twice")
        if not isinstance(layout, str):
            tensors[name] = array_over(name, *layout, data[-1] if data else b"")
        elif data:
            raise InvalidArgumentError(f"tensor {name!r} has both data and an import id; give one")
        else:
            tensors[name] = layout
    return parse(kind, head), tensors


def request_id(message: Buffer) -> int:
    """Readable even if the request's tensors are not."""
    return parse(pb.WorkloadRequest, _split(memoryview(message), _TENSORS, MAX_FIELDS)[0]).id


def parse(kind: type[M], message: Buffer) -> M:
    try:
        return kind.FromString(bytes(message))
    except DecodeError:
        raise InvalidArgumentError(f"the message is not a valid {kind.DESCRIPTOR.full_name}") from None


def array_over(name: str, dtype: DType, shape: tuple[int, ...], data: Buffer) -> Array:
    """A view of the bytes, or a copy if they are not aligned."""
    expected = math.prod(shape) * dtype.itemsize
    if len(data) != expected or (shape and min(shape) < 0):
        raise InvalidArgumentError(
            f"tensor {name!r} of {dtype} {list(shape)} needs "
            + ("sizes of 0 or more" if min(shape, default=0) < 0 else f"{expected} bytes, got {len(data)}")
        )
    try:
        array: Array = np.ndarray(shape, dtype, data)
    except ValueError as error:
        raise InvalidArgumentError(f"tensor {name!r} cannot have the shape {list(shape)}: {error}") from None
    return array if array.flags.aligned else array.copy()


@lru_cache(1024)
def _read_description(description: bytes) -> tuple[str, str | tuple[DType, tuple[int, ...]]]:
    tensor = parse(pb.Tensor, description)
    if tensor.HasField("import_id"):
        return tensor.name, tensor.import_id
    return tensor.name, (dtype_from_proto(tensor.name, tensor.dtype), tuple(tensor.shape))


@lru_cache(1024)
def _imported_field(name: str, import_id: str) -> bytes:
    return pb.WorkloadRequest(inputs=[pb.Tensor(name=name, import_id=import_id)]).SerializeToString()


@lru_cache(1024)
def _inline_prefix(name: str, dtype: DType, shape: tuple[int, ...], offset: int) -> bytes:
    """All of a tensor's field that comes before its data, padded so that the data is aligned."""
    tensor = pb.Tensor(name=name, dtype=dtype_to_proto(name, dtype), shape=shape, padding=b"\0")
    tensor.padding += bytes(-(offset + 2 * _PREFIX_BYTES + tensor.ByteSize()) % _ALIGNMENT)
    size = math.prod(shape) * dtype.itemsize
    inner = tensor.SerializeToString() + _field_prefix(_DATA, size)
    return _field_prefix(_TENSORS, len(inner) + size) + inner


def _field_prefix(number: int, length: int) -> bytes:
    """The length always takes five bytes, which protobuf allows, so padding does not change it."""
    digits = [length >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)]
    return bytes([number << 3 | _LENGTH_DELIMITED, *digits, length >> 28 & 0x7F])


def _split(message: memoryview, number: int, max_fields: int) -> tuple[bytes, list[memoryview]]:
    """A copy of the message without the fields of that number, and a view of each of their values."""
    rest: list[memoryview] = []
    values: list[memoryview] = []
    position, end = 0, len(message)
    for _ in range(max_fields + 1):
        if position == end:
            return b"".join(rest), values
        start = position
        key, position = _varint(message, position)
        if key & 7 in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[key & 7]
        else:
            length, position = _varint(message, position)
            if key & 7 == _LENGTH_DELIMITED:
                position += length
        if position > end:
            raise InvalidArgumentError("the message is not valid protobuf: a field runs past its end")
        if key == number << 3 | _LENGTH_DELIMITED:
            values.append(message[position - length : position])
        else:
            rest.append(message[start:position])
    raise InvalidArgumentError(f"the message has more than {max_fields} fields")


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = shift = 0
    for byte in message[position : position + 10]:
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise InvalidArgumentError("the message is not valid protobuf: a number does not end")
