"""Reads a model's config.pbtxt, which is protobuf text."""

from pathlib import Path

import ml_dtypes
import numpy as np
from google.protobuf import text_format

from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import DType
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
