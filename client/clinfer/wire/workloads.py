"""WorkloadRequest and WorkloadResponse, with the tensors' bytes kept out of the protobuf library.

The library copies a bytes field twice each way. So it handles only the small fields here. Tensors are
spliced in beside them when a message is sent, and are views into the message when one is received.
A message's "head" is all of it but its tensors.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Generic, TypeVar

import numpy as np

from clinfer import strings
from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer.retention import KeptTensor
from clinfer.tensor_info import Array, DType
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire.alignment import ALIGNMENT, LARGE_BYTES
from clinfer.wire.fields import MAX_MESSAGE_BYTES, PREFIX_BYTES, Buffer, parse, prefix, split
from clinfer.wire.messages import dtype_from_proto, dtype_to_proto

Head = TypeVar("Head")

MAX_FIELDS = 16384
MAX_RANK = 32

_SMALL_ALIGNMENT = 16
_TENSORS = pb.WorkloadRequest.INPUTS_FIELD_NUMBER  # and WorkloadResponse.outputs
_DATA = pb.Tensor.DATA_FIELD_NUMBER
_KEPT_LAYOUTS = 16
_KEPT_LAYOUT_BYTES = 16384


def encode(head: bytes, tensors: Mapping[str, Array | str | KeptTensor]) -> list[Buffer]:
    """The pieces of a message. A tensor is an array, an id, or in a reply one that was kept."""
    parts: list[Buffer] = [head]
    size = len(head)
    for name, tensor in tensors.items():
        if isinstance(tensor, str):
            parts.append(_imported_field(name, tensor))
            size += len(parts[-1])
        elif isinstance(tensor, KeptTensor):
            parts.append(_kept_field(name, tensor))
            size += len(parts[-1])
        elif tensor.dtype.hasobject:
            data = strings.encode(name, tensor)
            parts += _inline_prefix(name, tensor.dtype, tensor.shape, size % ALIGNMENT, len(data)), data
            size += len(parts[-2]) + len(data)
        else:
            parts.append(_inline_prefix(name, tensor.dtype, tensor.shape, size % ALIGNMENT))
            size += len(parts[-1]) + tensor.nbytes
            parts.append(tensor.tobytes() if tensor.nbytes < 4096 else tensor.ravel().view(np.uint8).data)
    check_total(size)
    return parts


def _kept_field(name: str, kept: KeptTensor) -> bytes:
    tensor = pb.Tensor(name=name, dtype=dtype_to_proto(name, kept.dtype), shape=kept.shape, import_id=kept.id)
    return pb.WorkloadResponse(kept=[tensor]).SerializeToString()


@lru_cache(1024)
def _imported_field(name: str, import_id: str) -> bytes:
    return pb.WorkloadRequest(inputs=[pb.Tensor(name=name, import_id=import_id)]).SerializeToString()


@lru_cache(1024)
def _inline_prefix(name: str, dtype: DType, shape: tuple[int, ...], offset: int, size: int = 0) -> bytes:
    """All of a tensor's field that comes before its data, padded so that the data is aligned."""
    size = size or math.prod(shape) * dtype.itemsize
    step = ALIGNMENT if size >= LARGE_BYTES else _SMALL_ALIGNMENT
    # From one step of padding to two, its length takes the same number of bytes.
    tensor = pb.Tensor(name=name, dtype=dtype_to_proto(name, dtype), shape=shape, padding=bytes(step))
    tensor.padding += bytes(-(offset + 2 * PREFIX_BYTES + tensor.ByteSize()) % step)
    inner = tensor.SerializeToString() + prefix(_DATA, size)
    return prefix(_TENSORS, len(inner) + size) + inner


def head_of(message: Buffer) -> bytes:
    """Readable even if the tensors are not."""
    return split(message, _TENSORS, MAX_FIELDS)[0]


class MessageLayout(Generic[Head]):
    """What a message says, and where its tensors' data lies. It fits any message that differs only there."""

    def __init__(self, message: Buffer, read_head: Callable[[bytes], Head]) -> None:
        head, fields = split(message, _TENSORS, MAX_FIELDS)
        self.head = read_head(head)
        self.size = len(message)
        self.skeleton: list[tuple[slice, bytes]] = []
        """The bytes around the data."""
        self._names: dict[str, None] = {}
        self._imports: dict[str, str] = {}
        self._arrays: dict[str, tuple[tuple[int, ...], DType, int]] = {}
        self._strings: dict[str, tuple[tuple[int, ...], slice]] = {}
        covered = 0
        for field in fields:
            if data := self._add_tensor(message, field):
                self._keep(message, slice(covered, data.start))
                covered = data.stop
        self._keep(message, slice(covered, self.size))
        self._has_data = bool(self._arrays or self._strings)
        self.whole = None if self._has_data or self.size > _KEPT_LAYOUT_BYTES else bytes(message)
        """The message, if it is short and has no data, so that no other fits."""

    def tensors(
        self, message: Buffer, *, aligned: bool = True, is_reply: bool = False
    ) -> Mapping[str, Array | str]:
        """Import ids, strings, and views of the message. With `aligned`, copies where those would not be."""
        if not self._has_data:
            return self._imports
        tensors: dict[str, Array | str] = {**self._imports}
        for name, (shape, dtype, offset) in self._arrays.items():
            array: Array = np.ndarray(shape, dtype, message, offset)
            tensors[name] = array.copy() if aligned and offset % dtype.alignment else array
        if self._strings:
            if not is_reply:
                strings.check_encoded((shape, at.stop - at.start) for shape, at in self._strings.values())
            for name, (shape, at) in self._strings.items():
                tensors[name] = strings.decode(name, shape, memoryview(message)[at])
            return {name: tensors[name] for name in self._names}
        return tensors

    def _add_tensor(self, message: Buffer, field: slice) -> slice | None:
        description, values = split(message, _DATA, 2 * MAX_RANK, field)
        tensor = parse(pb.Tensor, description)
        if tensor.name in self._names:
            raise InvalidArgumentError(f"tensor {tensor.name!r} is given twice")
        self._names[tensor.name] = None
        if tensor.HasField("import_id"):
            if values:
                raise InvalidArgumentError(f"tensor {tensor.name!r} has both data and an import id; give one")
            self._imports[tensor.name] = tensor.import_id
            return None
        data = values[-1] if values else slice(field.stop, field.stop)
        dtype = dtype_from_proto(tensor.name, tensor.dtype)
        shape = check_shape(f"tensor {tensor.name!r}", tensor.shape)
        if dtype.hasobject:
            self._strings[tensor.name] = shape, data
        else:
            check_size(tensor.name, dtype, shape, data.stop - data.start)
            self._arrays[tensor.name] = shape, dtype, data.start
        return data

    def _keep(self, message: Buffer, part: slice) -> None:
        if part.stop > part.start:
            self.skeleton.append((part, bytes(message[part])))


class Reader(Generic[Head]):
    """A caller repeats a few shapes and imports, so comparing with recent layouts saves the parsing."""

    def __init__(self, read_head: Callable[[bytes], Head]) -> None:
        self._read_head = read_head
        self._recent: tuple[MessageLayout[Head], ...] = ()  # replaced, never changed: threads share it

    def layout(self, message: Buffer) -> MessageLayout[Head]:
        size = len(message)
        for layout in self._recent:
            if layout.size == size:
                if layout.whole == message:
                    return layout
                for part, expected in layout.skeleton:
                    if message[part] != expected:
                        break
                else:
                    return layout
        layout = MessageLayout(message, self._read_head)
        if sum(len(kept) for _, kept in layout.skeleton) <= _KEPT_LAYOUT_BYTES:
            self._recent = (layout, *self._recent[: _KEPT_LAYOUTS - 1])
        return layout


def check_total(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise ResourceExhaustedError(
            f"inline tensors may total {MAX_MESSAGE_BYTES} bytes, got {size}; use shared memory"
        )


def check_shape(what: str, sizes: Sequence[int]) -> tuple[int, ...]:
    shape = tuple(sizes[: MAX_RANK + 1])
    # An empty tensor has no bytes to vouch for its other sizes.
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >> 56:
        raise InvalidArgumentError(f"{what} cannot have the shape {list(shape)}")
    return shape


def check_size(name: str, dtype: DType, shape: tuple[int, ...], size: int) -> None:
    if size != (expected := math.prod(shape) * dtype.itemsize):
        raise InvalidArgumentError(
            f"tensor {name!r} of {dtype} {list(shape)} needs {expected} bytes, got {size}"
        )
