"""The protocol's datatypes, and its two encodings of a tensor's elements."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from clinfer import strings
from clinfer.descriptions import Shape
from clinfer.errors import InvalidArgumentError, ResourceExhaustedError, UnsupportedError
from clinfer.tensor_info import Array, DType
from clinfer.wire.fields import Buffer
from clinfer.wire.workloads import check_shape, check_size
from clinfer_server.serving.oip import inference_pb2 as pb

# A datatype's NumPy type, and its field in InferTensorContents.
_TYPES: dict[str, tuple[DType, str | None]] = {
    "BOOL": (np.dtype("bool"), "bool_contents"),
    "UINT8": (np.dtype("uint8"), "uint_contents"),
    "UINT16": (np.dtype("uint16"), "uint_contents"),
    "UINT32": (np.dtype("uint32"), "uint_contents"),
    "UINT64": (np.dtype("uint64"), "uint64_contents"),
    "INT8": (np.dtype("int8"), "int_contents"),
    "INT16": (np.dtype("int16"), "int_contents"),
    "INT32": (np.dtype("int32"), "int_contents"),
    "INT64": (np.dtype("int64"), "int64_contents"),
    "FP16": (np.dtype("float16"), None),
    "FP32": (np.dtype("float32"), "fp32_contents"),
    "FP64": (np.dtype("float64"), "fp64_contents"),
    "BF16": (np.dtype(ml_dtypes.bfloat16), None),
    "BYTES": (np.dtype("object"), "bytes_contents"),
}
_DATATYPES = {dtype: datatype for datatype, (dtype, _) in _TYPES.items()}
_MOST_CLASSES = 1 << 20

Input = pb.ModelInferRequest.InferInputTensor


def datatype_of(name: str, dtype: DType) -> str:
    if dtype not in _DATATYPES:
        raise UnsupportedError(f"tensor {name!r} is {dtype}, for which this protocol has no datatype")
    return _DATATYPES[dtype]


def layout_of(tensor: Input) -> tuple[DType, Shape]:
    if tensor.datatype not in _TYPES:
        raise InvalidArgumentError(
            f"input {tensor.name!r}: expected a datatype among {list(_TYPES)}, got {tensor.datatype!r}"
        )
    return _TYPES[tensor.datatype][0], check_shape(f"input {tensor.name!r}", tensor.shape)


def from_raw(name: str, dtype: DType, shape: Shape, data: memoryview) -> Array:
    """Numbers are a view, which may not be aligned."""
    if dtype.hasobject:
        return strings.decode(name, shape, data)
    check_size(name, dtype, shape, len(data))
    return np.ndarray(shape, dtype, data)


def from_contents(tensor: Input) -> Array:
    dtype, shape = layout_of(tensor)
    field, count = _TYPES[tensor.datatype][1], math.prod(shape)
    given = {described.name: len(values) for described, values in tensor.contents.ListFields()}
    if given != ({field: count} if count else {}):
        raise InvalidArgumentError(
            f"input {tensor.name!r} of {tensor.datatype} {list(shape)}: expected {count} elements in "
            f"{field or 'raw_input_contents'}, got {given or 'none'}"
        )
    values = getattr(tensor.contents, field) if field else ()
    if dtype.hasobject:
        return strings.from_utf8(tensor.name, shape, values)
    try:
        return np.fromiter(values, dtype, count).reshape(shape)
    except OverflowError as error:
        raise InvalidArgumentError(f"input {tensor.name!r}: {error}") from None


def to_raw(name: str, array: Array) -> Buffer:
    return strings.encode(name, array) if array.dtype.hasobject else array.ravel().view(np.uint8).data


def top_classes(name: str, scores: Array, count: int, labels: Sequence[str], *, by_row: bool) -> Array:
    """The highest scores, as "score:index" or "score:index:label"."""
    if count < 0 or scores.dtype.kind not in "fiu":
        raise InvalidArgumentError(
            f"output {name!r}: classification needs numbers and a count above 0, "
            f"got {scores.dtype} and {count}"
        )
    rows = scores.shape[:1] if by_row else ()
    scores = scores.reshape(*rows, math.prod(scores.shape[len(rows) :]))
    if math.prod(rows) * min(count, scores.shape[-1]) > _MOST_CLASSES:
        raise ResourceExhaustedError(f"output {name!r}: a reply lists at most {_MOST_CLASSES} classes")
    is_float = scores.dtype.kind == "f"
    best = np.argsort(-scores if is_float else ~scores, kind="stable")[..., :count]
    pairs = zip(np.take_along_axis(scores, best, -1).flat, map(int, best.flat), strict=True)
    texts = [
        ":".join(
            [format(score, "f" if is_float else "d"), str(index), *filter(None, labels[index : index + 1])]
        )
        for score, index in pairs
    ]
    return np.array(texts, object).reshape(best.shape)
