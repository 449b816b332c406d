"""Translations of variables and hash tables. The file sets their first values once, at load."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.formats.tflite.builder import Value
from clinfer_server.formats.tflite.call import TfliteCall, Translation

_ML, _ML_OPSET = "ai.onnx.ml", 2


@dataclass(frozen=True)
class Handle:
    """What a tensor of the type RESOURCE holds."""

    key: Hashable


def _call_once(call: TfliteCall) -> list[Value]:
    call.b.totals.is_initialising = True
    call.inline(call.b, call.subgraph("Init"), [])
    call.b.totals.is_initialising = False
    return []


def _store(call: TfliteCall) -> list[Value]:
    if not call.b.totals.is_initialising:
        call.refuse("a table that is filled after the file is initialised")
    if not all(isinstance(value, np.ndarray) for value in call.values[1:]):
        call.refuse("a first value that is not a constant")
    call.b.totals.resources[call.values[0].key] = call.values[1:]
    return []


def _assign(call: TfliteCall) -> list[Value]:
    totals = call.b.totals
    if totals.is_initialising:
        return _store(call)
    if call.b is not totals.variables.main:
        call.refuse("a variable that is assigned in a branch or a loop")
    totals.variables.assigned[call.values[0].key] = call[1]
    return []


def _read(call: TfliteCall) -> Value:
    key, variables = call.values[0].key, call.b.totals.variables
    if key in variables.assigned:
        return variables.assigned[key]
    first = _stored(call)[0]
    return first if call.b.totals.is_initialising else variables.read(key, call.tensor(0).name, first)


def _stored(call: TfliteCall) -> list[Array]:
    if call.values[0].key not in call.b.totals.resources:
        call.refuse("a resource that the file does not initialise")
    return list(call.b.totals.resources[call.values[0].key])


def _table(call: TfliteCall) -> dict[Any, Any]:
    """Of two equal keys, the first counts."""
    keys, values = (each.ravel().tolist() for each in _stored(call))
    call.b.totals.count_constant(len(keys) + len(values))
    return dict(zip(reversed(keys), reversed(values), strict=True))


def _find(call: TfliteCall) -> Value:
    table, default = _table(call), call[2]
    if not isinstance(default, np.ndarray):
        call.refuse("a default that is computed at run time")
    key, value = ("string" if each.dtype.hasobject else "int64" for each in (call.tensor(1), call.result))
    attributes = {f"keys_{key}s": [*table], f"values_{value}s": [*table.values()]}
    call.b.totals.opsets[_ML] = _ML_OPSET
    return call.b.op(
        "LabelEncoder", call[1], domain=_ML, **attributes, **{f"default_{value}": default.item(0)}
    )


def _variable(call: TfliteCall) -> Any:
    return Handle((call.options["Container"] or b"", call.options["SharedName"] or b""))


def _hashtable(call: TfliteCall) -> Any:
    return Handle(call.options["TableId"])


RESOURCES: dict[str, Translation] = {
    "ASSIGN_VARIABLE": _assign,
    "CALL_ONCE": _call_once,
    "HASHTABLE": _hashtable,
    "HASHTABLE_FIND": _find,
    "HASHTABLE_IMPORT": _store,
    "HASHTABLE_SIZE": lambda call: np.array([len(_table(call))], np.int64),
    "READ_VARIABLE": _read,
    "VAR_HANDLE": _variable,
}
