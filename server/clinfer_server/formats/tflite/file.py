"""Parses a TFLite flatbuffer into plain tensors, operators and subgraphs."""

import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
import tflite

from clinfer.errors import InvalidModelError, UnsupportedError
from clinfer.tensor_info import Array, DType, Quantization
from clinfer_server.formats.tflite.sparse import densify
from clinfer_server.graph import limits

MALFORMED = (struct.error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What is raised on reading a field, an operand or an option that is missing or invalid."""


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


class _CaseOptions(tflite.ReshapeOptions):  # type: ignore[misc]
    """The `tflite` package is older than STABLEHLO_CASE. Its options are one vector, as RESHAPE's are."""

    BranchSubgraphIndicesAsNumpy = tflite.ReshapeOptions.NewShapeAsNumpy


_CASE, _CASE_OPTIONS = 209, 23
_OPERATORS = _names(tflite.BuiltinOperator) | {_CASE: "STABLEHLO_CASE"}
_TYPES = _names(tflite.TensorType)
_OPTIONS, _MORE_OPTIONS = _names(tflite.BuiltinOptions), _names(tflite.BuiltinOptions2)

RESOURCE = np.dtype([])
"""The type of a handle to a variable or a hash table."""

_DTYPES = {
    name: np.dtype(name.lower())
    for name in _TYPES.values()
    if name.lower() in np.sctypeDict and name != "BFLOAT16"
} | {
    "INT4": np.dtype(np.int8),
    "STRING": np.dtype(object),
    "RESOURCE": RESOURCE,
    "BFLOAT16": onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16),
}


@dataclass(frozen=True, eq=False)
class TfliteTensor:
    """None in `shape` is an open size. A variable is state that an operator keeps."""

    name: str
    dtype: DType
    shape: tuple[int | None, ...]
    quantization: Quantization | None
    data: Array | None
    is_variable: bool


class TfliteOptions:
    """An operator's options by their names in the schema. With no table, every option is 0."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __getitem__(self, name: str) -> Any:
        return getattr(self._table, name)() if self._table else 0

    def vector(self, name: str) -> list[int]:
        """Of up to two numbers for each axis."""
        return list(self.array(name)[: 2 * limits.MAX_RANK + 1].tolist())

    def array(self, name: str) -> Array:
        return _vector(self[f"{name}AsNumpy"])

    @property
    def subgraphs(self) -> list[int]:
        """Those that the operator runs."""
        if isinstance(self._table, _CaseOptions):
            return self.vector("BranchSubgraphIndices")
        fields = (name for name in dir(self._table) if name.endswith("SubgraphIndex"))
        return [self[name] for name in fields]


@dataclass(frozen=True)
class TfliteOperator:
    """None in `inputs` is an optional one that is left out."""

    code: str
    inputs: tuple[TfliteTensor | None, ...]
    outputs: tuple[TfliteTensor, ...]
    options: TfliteOptions
    custom_options: memoryview
    intermediates: tuple[TfliteTensor, ...]
    """They give the quantisation of values inside a fused operator."""


@dataclass(frozen=True)
class Subgraph:
    inputs: tuple[TfliteTensor, ...]
    outputs: tuple[TfliteTensor, ...]
    operators: tuple[TfliteOperator, ...]
    tensors: Mapping[int, TfliteTensor]


@dataclass(frozen=True)
class Signature:
    """A subgraph that can be called by name, with a key for each of its tensors that has one."""

    subgraph: int
    inputs: Mapping[TfliteTensor, str]
    outputs: Mapping[TfliteTensor, str]


def _vector(value: Array | int) -> Array:
    """The generated accessors give 0 for a vector that is absent."""
    return value if isinstance(value, np.ndarray) else np.zeros(0, np.uint8)


class TfliteFile:
    """A subgraph is parsed when it is first asked for, so one that is not served cannot fail a load."""

    def __init__(self, data: memoryview) -> None:
        self._model = tflite.Model.GetRootAs(data)
        self.data = data
        # Tables can share their parts, so a small file could describe an endless model.
        self._budget = 4 * len(data)
        self._entries = 0
        self._dense_elements = 0
        self._buffers = self._tables(self._model, "Buffers")
        self._codes = [self._code(table) for table in self._tables(self._model, "OperatorCodes")]
        self._subgraph_tables = dict(enumerate(self._tables(self._model, "Subgraphs")))
        self._subgraphs: dict[int, Subgraph] = {}
        self._signatures = {
            self._text(table.SignatureKey()): table for table in self._tables(self._model, "SignatureDefs")
        }
        self.signatures = {key: table.SubgraphIndex() for key, table in self._signatures.items()}
        """Each one's subgraph."""

    def subgraph(self, index: int) -> Subgraph:
        if index not in self._subgraphs:
            table = self._subgraph_tables[index]
            tensors = dict(enumerate(map(self._tensor, self._tables(table, "Tensors"))))
            operators = tuple(self._operator(each, tensors) for each in self._tables(table, "Operators"))
            inputs = tuple(tensors[index] for index in self._numbers(table.InputsAsNumpy()))
            outputs = tuple(tensors[index] for index in self._numbers(table.OutputsAsNumpy()))
            self._subgraphs[index] = Subgraph(inputs, outputs, operators, tensors)
        return self._subgraphs[index]

    def signature(self, key: str) -> Signature:
        table, tensors = self._signatures[key], self.subgraph(self.signatures[key]).tensors
        inputs, outputs = (
            {tensors[each.TensorIndex()]: self._text(each.Name()) for each in self._tables(table, field)}
            for field in ("Inputs", "Outputs")
        )
        return Signature(self.signatures[key], inputs, outputs)

    def metadata_buffers(self) -> Iterator[tuple[str, memoryview]]:
        for table in self._tables(self._model, "Metadata"):
            yield self._text(table.Name()), self._buffer(table.Buffer()).data

    def _tables(self, owner: Any, field: str) -> list[Any]:
        count = getattr(owner, f"{field}Length")()
        self._spend(count)
        self._entries += count
        limits.check_entry_count(self._entries)
        return [getattr(owner, field)(index) for index in range(count)]

    def _buffer(self, index: int) -> Array:
        buffer = self._buffers[index]
        if buffer.Offset() > 1:  # a model over 2 GB keeps its buffers after the flatbuffer
            return np.frombuffer(self.data, np.uint8, buffer.Size(), buffer.Offset())
        return _vector(buffer.DataAsNumpy())

    def _spend(self, count: int) -> None:
        self._budget -= count
        if self._budget < 0:
            raise ValueError("it describes more than its size allows")

    def _numbers(self, vector: Array | int) -> tuple[Any, ...]:
        self._spend(len(_vector(vector)))
        return tuple(_vector(vector).tolist())

    def _text(self, value: bytes | None) -> str:
        self._spend(len(value or b""))
        return (value or b"").decode(errors="replace")

    def _code(self, table: Any) -> str:
        code = max(table.BuiltinCode(), table.DeprecatedBuiltinCode())
        if code == tflite.BuiltinOperator.CUSTOM:
            return f"custom {self._text(table.CustomCode())}"
        return _OPERATORS.get(code, f"builtin {code}")

    def _operator(self, table: Any, tensors: dict[int, TfliteTensor]) -> TfliteOperator:
        if table.BuiltinOptions2Type():
            kind, stored = _MORE_OPTIONS.get(table.BuiltinOptions2Type()), table.BuiltinOptions2()
        else:
            kind, stored = _OPTIONS.get(table.BuiltinOptionsType()), table.BuiltinOptions()
        options = None
        is_case = table.BuiltinOptions2Type() == _CASE_OPTIONS
        if stored and (is_case or kind not in (None, "NONE")):
            options = _CaseOptions() if is_case else getattr(tflite, str(kind))()
            options.Init(stored.Bytes, stored.Pos)
        return TfliteOperator(
            self._codes[table.OpcodeIndex()],
            tuple(None if index == -1 else tensors[index] for index in self._numbers(table.InputsAsNumpy())),
            tuple(tensors[index] for index in self._numbers(table.OutputsAsNumpy())),
            TfliteOptions(options),
            _vector(table.CustomOptionsAsNumpy()).data,
            tuple(tensors[index] for index in self._numbers(table.IntermediatesAsNumpy())),
        )

    def _tensor(self, table: Any) -> TfliteTensor:
        name, kind = self._text(table.Name()), _TYPES.get(table.Type(), str(table.Type()))
        if kind not in _DTYPES:
            raise UnsupportedError(f"tensor {name!r} has the TFLite type {kind}, which is not supported")
        sizes = self._numbers(table.ShapeAsNumpy())
        signature = self._numbers(table.ShapeSignatureAsNumpy()) or sizes
        shape = tuple(None if size < 0 else size for size in signature)
        limits.check_shape(name, shape)
        data = self._constant(table, name, kind, sizes, is_empty=0 in shape and None not in shape)
        quantization = (
            self._quantization(table.Quantization(), _DTYPES[kind], sizes) if "INT" in kind else None
        )
        return TfliteTensor(
            name, _DTYPES[kind], shape if data is None else sizes, quantization, data, table.IsVariable()
        )

    def _constant(
        self, table: Any, name: str, kind: str, shape: tuple[int, ...], *, is_empty: bool
    ) -> Array | None:
        raw = self._buffer(table.Buffer())
        if kind == "RESOURCE" or not (raw.size or is_empty):
            return None
        limits.check_shape(name, shape)
        if kind == "INT4" or table.Sparsity():
            self._dense_elements += math.prod(shape)
            limits.check_expansion(self._dense_elements - 2 * len(self.data))
        if kind == "INT4":
            pairs = raw[: (math.prod(shape) + 1) // 2].view(np.int8)
            raw = np.stack([pairs << 4 >> 4, pairs >> 4], axis=1).ravel()[: math.prod(shape)]
        values = self._strings(raw) if kind == "STRING" else raw.view(_DTYPES[kind])
        if table.Sparsity():
            return densify(values, shape, table.Sparsity())
        if values.size != math.prod(shape):
            raise InvalidModelError(
                f"the model is damaged: tensor {name!r} has {values.size} values for the shape {list(shape)}"
            )
        return values.reshape(shape)

    def _strings(self, raw: Array) -> Array:
        """Their count, where each starts and where the last ends, all in 32 bits, and then their bytes."""
        count = int(raw[:4].view(np.uint32).sum())
        bounds = pairwise(self._numbers(raw[4 : 8 + 4 * count].view(np.uint32)))
        return np.array([self._text(raw[start:end].tobytes()) for start, end in bounds], object)

    def _quantization(self, table: Any, dtype: DType, shape: tuple[int, ...]) -> Quantization | None:
        if table and table.DetailsType():
            raise UnsupportedError("the model uses blockwise or custom quantisation, which is not supported")
        scale = self._numbers(table.ScaleAsNumpy()) if table else ()
        if not any(scale):
            return None
        zero_point = self._numbers(table.ZeroPointAsNumpy()) or (0,)
        if dtype.itemsize <= 2 and np.array(zero_point).astype(dtype).tolist() != list(zero_point):
            raise ValueError("a tensor's zero point does not fit its type")
        if len(scale) == 1:
            return Quantization(scale, zero_point[:1])
        # Older converters give a bias the axis of its weights.
        axis = 0 if len(shape) == 1 else table.QuantizedDimension()
        if axis < 0 or shape[axis] != len(scale) or len(zero_point) not in (1, len(scale)):
            raise ValueError("a tensor's scales do not fit its shape")
        return Quantization(scale, zero_point * (len(scale) // len(zero_point)), axis)
