"""Tells a model's format from its content, and reads it."""

from pathlib import Path

import numpy as np
import onnx

from clinfer.errors import InvalidModelError, NotFoundError
from clinfer_server.formats.look_alikes import refuse_look_alike
from clinfer_server.formats.onnx_file import convert_onnx, read_onnx
from clinfer_server.formats.validation import validated
from clinfer_server.graph import Graph


def read_model(source: Path | bytes | onnx.ModelProto) -> Graph:
    """Read an ONNX or TFLite model. Only a model given by its path may name external weight files."""
    if isinstance(source, onnx.ModelProto):
        return validated(convert_onnx(source))
    data, path = (_contents(source), source) if isinstance(source, Path) else (memoryview(source), None)
    head = bytes(data[:512])
    if head[4:8] == b"TFL3":
        # The schema's several hundred modules are imported only by those who need them.
        from clinfer_server.formats.tflite import read_tflite

        return validated(read_tflite(data))
    refuse_look_alike(head)
    return validated(read_onnx(data, path))


def _contents(path: Path) -> memoryview:
    # Read rather than mapped: a mapped file that someone replaces in place would crash the server.
    try:
        if not path.is_file():
            raise NotFoundError(f"there is no model file at {str(path)!r}")
        return np.fromfile(path, np.uint8).data.toreadonly()
    except OSError as error:
        raise InvalidModelError(f"cannot read {str(path)!r}: {error.strerror}") from None
