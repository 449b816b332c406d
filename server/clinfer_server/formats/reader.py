"""Detects a model's format from its content, and reads it."""

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
import onnx

from clinfer.errors import InvalidModelError, NotFoundError
from clinfer_server.formats.look_alikes import refuse_look_alike
from clinfer_server.formats.onnx_file import convert_onnx, read_onnx
from clinfer_server.formats.validation import validated
from clinfer_server.graph import Graph
from clinfer_server.graph.pages import map_file

_LARGE_FILE = 1 << 24
_CHUNK = 1 << 30
_TFLITE = re.compile(rb"....TFL3", re.DOTALL)
_ONNX = re.compile(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")
"""ONNX has no magic number, but writers start with its IR version and another of a model's fields."""


def read_model(source: Path | bytes | onnx.ModelProto, scratch: Path | None = None) -> Graph:
    """Read an ONNX or TFLite model. Only a model given by its path may name external weight files.

    With a `scratch` folder, a large file's weights stay in an unlinked copy there instead of in memory.
    """
    if isinstance(source, onnx.ModelProto):
        return validated(convert_onnx(source))
    data, path = (
        (_contents(source, scratch), source) if isinstance(source, Path) else (memoryview(source), None)
    )
    head = bytes(data[:512])
    if _TFLITE.match(head):
        # The schema's several hundred modules are imported only by those who need them.
        from clinfer_server.formats.tflite import read_tflite

        return validated(read_tflite(data))
    refuse_look_alike(head)
    return validated(read_onnx(data, path))


def starts_like_a_model(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(8)
    return bool(_TFLITE.match(head) or _ONNX.match(head))


def _contents(path: Path, scratch: Path | None) -> memoryview:
    # The file itself is never mapped: someone who overwrote it would change the weights or crash the server.
    try:
        if not path.is_file():
            raise NotFoundError(f"there is no model file at {str(path)!r}")
        if scratch and path.stat().st_size >= _LARGE_FILE:
            # A folder that is read-only or full only costs memory.
            with suppress(OSError), path.open("rb") as file:
                return _mapped_copy(file, scratch)
        return np.fromfile(path, np.uint8).data.toreadonly()
    except OSError as error:
        raise InvalidModelError(f"cannot read {str(path)!r}: {error.strerror}") from None


def _mapped_copy(file: IO[bytes], folder: Path) -> memoryview:
    with tempfile.TemporaryFile(dir=folder) as copy:
        while os.sendfile(copy.fileno(), file.fileno(), None, _CHUNK):
            pass
        return memoryview(map_file(copy))
