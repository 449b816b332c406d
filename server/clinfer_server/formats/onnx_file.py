"""Reads an ONNX file and its external weights, and checks its opsets."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from clinfer.errors import InvalidModelError, UnsupportedError
from clinfer.external_data import read_external_data
from clinfer.tensor_info import Array
from clinfer_server.formats.metadata import Metadata, Model, within_limit
from clinfer_server.formats.onnx_maps import replace_maps
from clinfer_server.formats.onnx_wire import NOT_A_MODEL, parse_model
from clinfer_server.graph import limits
from clinfer_server.graph.from_onnx import element_type, from_model
from clinfer_server.graph.onnx_proto import strings_of


def read_onnx(data: memoryview, source: Path | None) -> Model:
    """External weight files are looked for beside `source`, the model's path; with None they are refused."""
    return convert_onnx(*parse_model(data), source)


def convert_onnx(
    model: onnx.ModelProto, weights: Mapping[str, memoryview] | None = None, source: Path | None = None
) -> Model:
    if not model.graph.output:
        raise InvalidModelError(NOT_A_MODEL if not model.graph.node else "the model has no outputs")
    if not model.opset_import:
        raise InvalidModelError("the ONNX file names no opset, so it is probably truncated; copy it again")
    labels = replace_maps(model.graph)
    for value in (*model.graph.input, *model.graph.output):
        kind = value.type.WhichOneof("value")
        if kind not in ("tensor_type", None):
            raise UnsupportedError(
                f"{value.name!r} has the type {kind.removesuffix('_type')}, but a network's inputs and "
                "outputs must be tensors; export the model with plain tensors"
            )
    if labels and not any(entry.domain in ("", "ai.onnx") for entry in model.opset_import):
        model.opset_import.add(version=limits.OLDEST_OPSET)  # for the Identity in a map's place
    graph = from_model(model, partial(_read_tensor, weights=weights or {}, source=source))
    newest = onnx.defs.onnx_opset_version()
    if not all(0 < version < 1 << 31 for version in graph.opsets.values()):
        raise InvalidModelError(f"the model is damaged: it names the opsets {dict(graph.opsets)}")
    if graph.opsets.get("", newest) > newest:
        raise UnsupportedError(
            f"the model uses ONNX opset {graph.opsets['']}, and the newest known here is {newest}; "
            "export it with an older opset, or upgrade the onnx package"
        )
    properties = ((_text(entry.key), _text(entry.value)) for entry in model.metadata_props)
    return Model(graph, Metadata(within_limit(properties), within_limit(labels.items())))


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string field that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def _read_tensor(proto: onnx.TensorProto, weights: Mapping[str, memoryview], source: Path | None) -> Array:
    shape = tuple(proto.dims)
    limits.check_shape(proto.name, shape)
    dtype = element_type(proto.name, proto.data_type)
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        entries, most = (
            {each.key: each.value for each in proto.external_data},
            math.prod(shape) * dtype.itemsize,
        )
        data: memoryview | None = read_external_data(proto.name, entries, source, most)
    else:
        # A tensor in a subgraph or an attribute may have an initializer's name, and data of its own.
        has_data = any(field.name.endswith("_data") for field, _ in proto.ListFields())
        data = None if has_data else weights.get(proto.name)
    try:
        if dtype.hasobject:
            return strings_of(proto)
        if data is None:
            return numpy_helper.to_array(proto)
        if dtype.isbuiltin == 1:
            return np.frombuffer(data, dtype).reshape(shape)
        # ONNX knows how the types that NumPy lacks are packed.
        return numpy_helper.to_array(
            onnx.TensorProto(dims=shape, data_type=proto.data_type, raw_data=bytes(data))
        )
    except (ValueError, TypeError):
        raise InvalidModelError(
            f"the model is damaged: the data of tensor {proto.name!r} does not fit {dtype} {list(shape)}"
        ) from None
