"""The Open Inference Protocol's inference in JSON, with Triton's binary tensors.

A request is restated as gRPC's ModelInferRequest with raw tensors, so both mean the same.
"""

import math
import struct
from functools import lru_cache
from itertools import chain
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer.wire.fields import Buffer
from clinfer.wire.workloads import MAX_FIELDS
from clinfer_server.serving.failures import public
from clinfer_server.serving.http.replies import dumps, elements
from clinfer_server.serving.http.requests import Schema, read_json
from clinfer_server.serving.oip import inference, tensors
from clinfer_server.serving.oip import inference_pb2 as pb
from clinfer_server.serving.workload import RegionPart, Result, Workload

MAX_JSON_ELEMENTS = 1 << 24
"""Of a reply."""

_KEPT_HEADS = 1024
_KEPT_HEAD_BYTES = 2048
_SIZE = "binary_data_size"
_KINDS: dict[str, tuple[set[type], str]] = {
    "b": ({bool}, "true or false"),
    "i": ({int}, "whole numbers"),
    "u": ({int}, "whole numbers"),
    "O": ({str}, "strings"),
}
_FLOATS: tuple[set[type], str] = {int, float}, "numbers"

_Parameters = dict[str, Any] | None


class _Output(Schema):
    name: str
    parameters: _Parameters = None


class _Input(_Output):
    datatype: str
    shape: Annotated[list[Annotated[int, Field(ge=-(2**63), lt=2**63)]], Field(fail_fast=True)]
    data: Any = None


class _Request(Schema):
    id: str | None = None
    parameters: _Parameters = None
    inputs: Annotated[list[_Input], Field(max_length=MAX_FIELDS, fail_fast=True)]
    outputs: Annotated[list[_Output], Field(max_length=MAX_FIELDS, fail_fast=True)] | None = None


class Inference:
    """One request. `json_bytes` is the length of its JSON if tensors follow, and then that of the reply's."""

    def __init__(self, model: str, version: str, json_bytes: int | None) -> None:
        self._model, self._version = model, version
        self.json_bytes = json_bytes

    def read(self, body: Buffer) -> "tuple[Workload, Inference]":
        try:
            self._head, binary = self._parts(memoryview(body))
            return self._head.workload(binary), self
        except Exception as exception:
            return Workload(self._model, error=public(exception)), self

    def reply(self, result: Result) -> list[Buffer]:
        text, *binary = self._head.reply(result)
        self.json_bytes = len(text) if binary else None
        return [text, *binary]

    def _parts(self, body: memoryview) -> "tuple[_Head, memoryview]":
        if (end := len(body) if self.json_bytes is None else self.json_bytes) > len(body):
            raise InvalidArgumentError(
                f"Inference-Header-Content-Length is {end}, but the body has {len(body)} bytes"
            )
        read = _recent_head if end < len(body) and end <= _KEPT_HEAD_BYTES else _Head
        return read(self._model, self._version, body[:end].tobytes()), body[end:]


class RawInference(Inference):
    """A body that is nothing but the bytes of a network's one input. The outputs are binary."""

    def __init__(self, model: str, version: str, metadata: pb.ModelMetadataResponse) -> None:
        super().__init__(model, version, 0)
        self._inputs = metadata.inputs

    def _parts(self, body: memoryview) -> "tuple[_Head, memoryview]":
        if len(self._inputs) != 1:
            raise InvalidArgumentError(
                f"a body with no JSON is for a network with one input; this one has {len(self._inputs)}"
            )
        (tensor,) = self._inputs
        dtype, _ = tensors.layout_of(tensors.Input(datatype=tensor.datatype))
        if dtype.hasobject:
            shape, body = [1] * len(tensor.shape), memoryview(struct.pack("<I", len(body)) + body)
        else:
            shape = _filled(list(tensor.shape), len(body) // dtype.itemsize)
        given = {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": shape,
            "parameters": {_SIZE: len(body)},
        }
        text = dumps({"inputs": [given], "parameters": {"binary_data_output": True}})
        return _recent_head(self._model, self._version, text), body


def _filled(shape: list[int], count: int) -> list[int]:
    """The open size is what the elements need. Of two, the first axis is a batch of one."""
    if shape.count(-1) == 2 and shape[0] == -1:
        shape[0] = 1
    if shape.count(-1) > 1:
        raise InvalidArgumentError(
            f"the input's shape is {shape}, so a request needs JSON that gives its sizes"
        )
    return [count // max(-math.prod(shape), 1) if size == -1 else size for size in shape]


class _Head:
    """A request's JSON. Callers who send binary tensors repeat theirs, so what it says is kept."""

    def __init__(self, model: str, version: str, text: bytes) -> None:
        given = read_json(_Request, text)
        request = pb.ModelInferRequest(model_name=model, model_version=version, id=given.id or "")
        _set_parameters(request.parameters, given.parameters)
        self._inline: list[slice | memoryview] = []
        """Each inline input's place among the binary tensors, or its own bytes."""
        self._binary_bytes = 0
        for each in given.inputs:
            tensor = request.inputs.add(name=each.name, datatype=each.datatype, shape=each.shape)
            _set_parameters(tensor.parameters, each.parameters)
            self._place(each, tensor)
        self._is_binary = _flag(given.parameters, "binary_data_output", False)
        self._binary_outputs = {}
        for output in given.outputs or ():
            _set_parameters(request.outputs.add(name=output.name).parameters, output.parameters)
            self._binary_outputs[output.name] = _flag(output.parameters, "binary_data", self._is_binary)
        self._grpc = inference.Head(request.SerializeToString())

    def _place(self, given: _Input, tensor: tensors.Input) -> None:
        parameters = given.parameters or {}
        size = parameters.get(_SIZE)
        if (given.data is not None) + (size is not None) + ("shared_memory_region" in parameters) != 1:
            raise InvalidArgumentError(
                f"input {given.name!r} needs exactly one of data, and the parameters {_SIZE} and "
                "shared_memory_region"
            )
        if given.data is not None:
            self._inline.append(memoryview(tensors.to_raw(given.name, _array(tensor, given.data))))
        elif size is not None:
            if type(size) is not int or size < 0:
                raise InvalidArgumentError(f"input {given.name!r}: {_SIZE} must be a count, got {size!r}")
            self._inline.append(slice(self._binary_bytes, self._binary_bytes + size))
            self._binary_bytes += size

    def workload(self, binary: memoryview) -> Workload:
        if len(binary) != self._binary_bytes:
            raise InvalidArgumentError(
                f"the inputs' {_SIZE} add up to {self._binary_bytes}, but {len(binary)} bytes follow the "
                "JSON, whose length is in the header Inference-Header-Content-Length"
            )
        return self._grpc.workload([binary[at] if isinstance(at, slice) else at for at in self._inline])

    def reply(self, result: Result) -> list[Buffer]:
        """The JSON, then the binary tensors."""
        request = self._grpc.request
        outputs, binary, count = [], [], 0
        for name, output in result.outputs.items():
            assert output.dtype is not None
            described: dict[str, object] = {
                "name": name,
                "datatype": tensors.datatype_of(name, output.dtype),
                "shape": output.shape,
            }
            outputs.append(described)
            if isinstance(output, RegionPart):
                continue  # with any parameters, Triton's C++ client would look for its bytes
            if self._binary_outputs.get(name, self._is_binary):
                binary.append(tensors.to_raw(name, output))
                described["parameters"] = {_SIZE: len(binary[-1])}
            elif (count := count + output.size) > MAX_JSON_ELEMENTS:
                raise ResourceExhaustedError(
                    f"a reply may have {MAX_JSON_ELEMENTS:,} elements in JSON; ask for binary_data_output"
                )
            else:
                described["data"] = elements(output)
        reply = {"model_name": request.model_name, "model_version": result.version, "outputs": outputs}
        return [dumps({"id": request.id, **reply} if request.id else reply), *binary]


_recent_head = lru_cache(_KEPT_HEADS)(_Head)


def _set_parameters(target: Any, parameters: _Parameters) -> None:
    for key, value in (parameters or {}).items():
        if isinstance(value, bool):
            target[key].bool_param = value
        elif isinstance(value, int) and -(2**63) <= value < 2**64:
            setattr(target[key], "int64_param" if value < 2**63 else "uint64_param", value)
        elif isinstance(value, float | str):
            setattr(target[key], "string_param" if isinstance(value, str) else "double_param", value)
        elif value is not None:
            raise InvalidArgumentError(f"parameter {key!r} must be a string, a boolean or a 64-bit number")


def _flag(parameters: _Parameters, key: str, default: bool) -> bool:
    if not isinstance(value := (parameters or {}).get(key, default), bool):
        raise InvalidArgumentError(f"parameter {key!r} must be true or false")
    return value


def _array(tensor: tensors.Input, data: Any) -> Array:
    """From a flat or nested list. NumPy alone would read "1" as 1 and 1.5 as a whole number."""
    (dtype, shape), flat = tensors.layout_of(tensor), data if isinstance(data, list) else [data]
    what = f"input {tensor.name!r} of {tensor.datatype} {list(shape)}"
    while (types := set(map(type, flat))) == {list}:
        if len(set(map(len, flat))) > 1:
            raise InvalidArgumentError(f"{what}: its rows differ in length")
        flat = list(chain.from_iterable(flat))
    allowed, expected = _KINDS.get(dtype.kind, _FLOATS)
    if not types <= allowed:
        stray = next(value for value in flat if type(value) not in allowed)
        raise InvalidArgumentError(f"{what}: expected {expected}, got {repr(stray)[:100]}")
    if len(flat) != math.prod(shape):
        raise InvalidArgumentError(f"{what}: expected {math.prod(shape)} elements, got {len(flat)}")
    try:
        with np.errstate(over="raise"):
            return np.array(flat, dtype if dtype.kind in _KINDS else np.float64).astype(dtype, copy=False)
    except (OverflowError, FloatingPointError):
        raise InvalidArgumentError(f"{what}: a value is out of its range") from None
