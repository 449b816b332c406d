"""Reads a model's config.pbtxt, which is protobuf text."""

import math
from pathlib import Path

import ml_dtypes
import numpy as np
from google.protobuf import text_format

from clinfer import strings
from clinfer.descriptions import Shape
from clinfer.errors import InvalidArgumentError, UnsupportedError
from clinfer.tensor_info import Array, DType, TensorInfo
from clinfer_server.serving.oip.model_config_pb2 import DataType, ModelConfig

CONFIG = "config.pbtxt"

_MAX_BYTES = 1 << 20
_NOT_NUMPY_NAMES: dict[str, DType] = {"STRING": np.dtype(object), "BF16": np.dtype(ml_dtypes.bfloat16)}


def read_config(path: Path) -> ModelConfig:
    """An empty one if there is no such file. As in Triton, a field that does not exist is an error."""
    config = ModelConfig()
    try:
        if path.is_symlink() or path.exists():
            if not path.is_file() or path.stat().st_size > _MAX_BYTES:
                raise OSError(f"expected a file of at most {_MAX_BYTES} bytes")
            text = path.read_text("utf-8-sig", errors="replace")  # a comment may be in any encoding
            if "\0" in text:
                raise InvalidArgumentError(f"{path} is not UTF-8 text; save it as UTF-8")
            text_format.Parse(text, config)
    except (OSError, text_format.ParseError) as error:
        raise InvalidArgumentError(f"cannot read {path} as protobuf text: {error}") from None
    if config.HasField("version_policy") and not config.version_policy.WhichOneof("policy_choice"):
        raise InvalidArgumentError(f"{path}: version_policy must be one of latest, all and specific")
    if (name := Path(config.default_model_filename)).is_absolute() or ".." in name.parts:
        raise InvalidArgumentError(f"{path}: default_model_filename must lie inside a version's folder")
    return config


def dtype_of(tensor: str, data_type: DataType.ValueType) -> DType:
    """The NumPy type of a `data_type` field."""
    if not data_type or data_type not in DataType.values():
        raise InvalidArgumentError(f"{tensor!r} needs a data_type, such as TYPE_FP32")
    name = DataType.Name(data_type).removeprefix("TYPE_")
    return np.dtype(_NOT_NUMPY_NAMES.get(name, name.lower().replace("fp", "float")))


def data_type_of(info: TensorInfo) -> DataType.ValueType:
    for data_type in DataType.values()[1:]:
        if dtype_of(info.name, data_type) == info.dtype:
            return data_type
    raise UnsupportedError(f"tensor {info.name!r} is {info.dtype}, for which this protocol has no datatype")


def file_in(folder: Path, name: str, field: str) -> Path:
    """The file that a field names."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InvalidArgumentError(f"{field} must lie inside {folder}, got {name!r}")
    if not (folder / name).is_file():
        raise InvalidArgumentError(f"{field} is {name!r}, but {folder} has no such file")
    return folder / name


def read_tensor(path: Path, dtype: DType, shape: Shape) -> Array:
    """A file of raw elements, as a request would hold them."""
    data = path.read_bytes()
    if dtype.hasobject:
        return strings.decode(str(path), shape, data)
    if len(data) < (size := math.prod(shape) * dtype.itemsize):
        raise InvalidArgumentError(f"{path}: expected {size} bytes for {list(shape)}, got {len(data)}")
    return np.ndarray(shape, dtype, data)


def batch_axis(config: ModelConfig, size: int = -1) -> Shape:
    """What stands before each tensor's `dims`."""
    return (size,) if config.max_batch_size else ()
