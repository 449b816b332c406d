"""ONNX's element types and its operators' signatures, from the table that tools/write_onnx_spec.py writes."""

import difflib
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from clinfer.errors import InvalidModelError
from clinfer.tensor_info import DType

_TYPES, _IR_VERSIONS, *_OPERATORS = map(
    json.loads, files("clinfer.building").joinpath("onnx_spec.jsonl").read_text().splitlines()
)
_CODES: dict[str, int] = {name: code for code, name, _ in _TYPES}
_NAMES = {code: name for name, code in _CODES.items()}

BITS: Mapping[int, int] = {code: bits for code, _, bits in _TYPES}
"""Of one element in a file, by its type's code."""


class Signature(NamedTuple):
    """Inputs and outputs with the same label have the same type. An output of one type has its code."""

    inputs: Sequence[str]
    outputs: Sequence[str | int]
    attributes: Mapping[str, int]
    """The code of each one's type."""


def signatures(opset: int) -> dict[str, Signature]:
    if not 1 <= opset <= len(_IR_VERSIONS):
        raise InvalidModelError(f"expected an ONNX opset from 1 to {len(_IR_VERSIONS)}, got {opset}")
    return {op: Signature(*parts) for op, since, *parts in _OPERATORS if since <= opset}


def similar_operators(op: str) -> list[str]:
    return difflib.get_close_matches(op, {row[0] for row in _OPERATORS})


def ir_version(opset: int) -> int:
    return int(_IR_VERSIONS[opset - 1])


def element_code(dtype: DType) -> int:
    name = "object" if dtype.kind == "U" else dtype.name
    if name not in _CODES:
        raise InvalidModelError(f"ONNX has no element type for {dtype}")
    return _CODES[name]


def element_type(code: int) -> DType:
    if code not in _NAMES:
        raise InvalidModelError(f"ONNX has no element type with the code {code}")
    try:
        return np.dtype(_NAMES[code])
    except TypeError:
        raise InvalidModelError(f"NumPy lacks the type {_NAMES[code]}; import ml_dtypes first") from None
