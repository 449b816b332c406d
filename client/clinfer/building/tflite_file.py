"""Reads a TFLite file's inputs and outputs. Numbers of fields are those of TFLite's FlatBuffers schema."""

import struct
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from clinfer.errors import InvalidArgumentError, InvalidModelError, UnsupportedError
from clinfer.tensor_info import Quantization, TensorInfo

_SUBGRAPHS, _SIGNATURES = 2, 7
_TENSORS, _INPUTS, _OUTPUTS = 0, 1, 2
_SHAPE, _TYPE, _NAME, _QUANTIZATION, _OPEN_SHAPE = 0, 1, 3, 4, 7
_SCALE, _ZERO_POINT, _AXIS = 2, 3, 6
_SIGNATURE_INPUTS, _SIGNATURE_OUTPUTS, _KEY, _SUBGRAPH = 0, 1, 2, 4
_ALIAS, _TENSOR = 0, 1
_DTYPES = {
    0: "float32",
    1: "float16",
    2: "int32",
    3: "uint8",
    4: "int64",
    5: "object",
    6: "bool",
    7: "int16",
    9: "int8",
    10: "float64",
    12: "uint64",
    15: "uint32",
    16: "uint16",
    17: "int8",
}


class _Table:
    """A FlatBuffers table. A field that is left out reads as zero, or as empty."""

    def __init__(self, data: bytes, reference: int) -> None:
        self._data = data
        self._start = self._follow(reference)

    def number(self, field: int, form: str) -> int:
        return self._read(form, at) if (at := self._position(field)) else 0

    def numbers(self, field: int, form: str) -> tuple[Any, ...]:
        start, length = self._vector(field)
        return struct.unpack_from(f"<{length}{form}", self._data, start)

    def text(self, field: int) -> str:
        return bytes(self.numbers(field, "B")).decode(errors="replace")

    def table(self, field: int) -> "_Table | None":
        return _Table(self._data, at) if (at := self._position(field)) else None

    def tables(self, field: int) -> list["_Table"]:
        start, length = self._vector(field)
        return [_Table(self._data, start + 4 * index) for index in range(length)]

    def _read(self, form: str, position: int) -> int:
        return int(struct.unpack_from(f"<{form}", self._data, position)[0])

    def _follow(self, position: int) -> int:
        return position + self._read("I", position)

    def _position(self, field: int) -> int:
        offsets, entry = self._start - self._read("i", self._start), 4 + 2 * field
        offset = self._read("H", offsets + entry) if entry < self._read("H", offsets) else 0
        return offset and self._start + offset

    def _vector(self, field: int) -> tuple[int, int]:
        if not (at := self._position(field)):
            return 0, 0
        return self._follow(at) + 4, self._read("I", self._follow(at))


def is_tflite(contents: bytes) -> bool:
    return contents[4:8] == b"TFL3"


def inputs_and_outputs(contents: bytes, wanted: str) -> tuple[list[TensorInfo], list[TensorInfo]]:
    """Of the `wanted` signature, or else of the first subgraph. They are named as a server names them."""
    try:
        model = _Table(contents, 0)
        signature = _signature(model, wanted)
        subgraph = model.tables(_SUBGRAPHS)[signature.number(_SUBGRAPH, "I") if signature else 0]
        tensors = subgraph.tables(_TENSORS)
        inputs, outputs = (dict.fromkeys(subgraph.numbers(field, "i")) for field in (_INPUTS, _OUTPUTS))
        infos: dict[int, TensorInfo] = {}
        for index in inputs | outputs:
            infos[index] = _info(tensors[index], {info.name for info in infos.values()}, index in inputs)
        first, second = (
            _with_aliases(
                {index: infos[index] for index in indices}, signature.tables(field) if signature else []
            )
            for indices, field in ((inputs, _SIGNATURE_INPUTS), (outputs, _SIGNATURE_OUTPUTS))
        )
    except (struct.error, IndexError):
        raise InvalidModelError(
            "the TFLite file is truncated or damaged; download or copy it again"
        ) from None
    if not second:
        raise InvalidModelError("the model has no outputs")
    return first, second


def _signature(model: _Table, wanted: str) -> _Table | None:
    signatures = {each.text(_KEY): each for each in model.tables(_SIGNATURES)}
    if not wanted:
        return next((each for each in signatures.values() if not each.number(_SUBGRAPH, "I")), None)
    if wanted not in signatures:
        raise InvalidArgumentError(
            f"the model has no signature {wanted!r}; it has {list(signatures) or 'none'}"
        )
    return signatures[wanted]


def _info(tensor: _Table, taken: set[str], is_input: bool) -> TensorInfo:
    name = stem = tensor.text(_NAME) or "tensor"
    if name in taken:
        name = next(each for number in count(1) if (each := f"{stem}_{number}") not in taken)
    if (kind := tensor.number(_TYPE, "b")) not in _DTYPES:
        raise UnsupportedError(f"{name!r} has TFLite's type {kind}, which a layer cannot take or give")
    dtype = np.dtype(_DTYPES[kind])
    sizes = tensor.numbers(_OPEN_SHAPE, "i") or tensor.numbers(_SHAPE, "i")
    # A result of unknown rank is written like a scalar.
    shape = tuple(None if size < 0 else size for size in sizes) if sizes or is_input else None
    return TensorInfo(name, dtype, shape, _quantization(tensor) if dtype.kind in "iu" else None)


def _quantization(tensor: _Table) -> Quantization | None:
    table = tensor.table(_QUANTIZATION)
    if not (table and (scale := table.numbers(_SCALE, "f"))):
        return None
    axis = table.number(_AXIS, "i") if len(scale) > 1 else None
    return Quantization(scale, table.numbers(_ZERO_POINT, "q") or (0,) * len(scale), axis)


def _with_aliases(infos: dict[int, TensorInfo], entries: list[_Table]) -> list[TensorInfo]:
    names = {info.name for info in infos.values()}
    aliases = {
        each.number(_TENSOR, "I"): alias for each in entries if (alias := each.text(_ALIAS)) not in names
    }
    return [replace(info, alias=aliases.get(index)) for index, info in infos.items()]
