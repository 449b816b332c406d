"""Detects a model's format from its content, and reads it."""

import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Protocol, TypeAlias, runtime_checkable

import numpy as np
import onnx

from clinfer.errors import InvalidArgumentError, InvalidModelError, NotFoundError
from clinfer.tensor_info import Array
from clinfer_server.formats.chain_file import has_calls, inline_calls
from clinfer_server.formats.look_alikes import refuse_look_alike
from clinfer_server.formats.metadata import Model
from clinfer_server.formats.onnx_file import convert_onnx, read_onnx
from clinfer_server.formats.validation import validated
from clinfer_server.graph import Graph, limits
from clinfer_server.graph.pages import map_file, mapping_of

Reader: TypeAlias = Callable[[str | None], Model]
"""Takes a TFLite signature. It can be pickled, and so called in a worker."""

LARGE_FILE = 1 << 24
_CHUNK = 1 << 30
_TFLITE = re.compile(rb"....TFL3", re.DOTALL)
_ONNX = re.compile(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")
"""ONNX has no magic number, but writers start with its IR version and another of a model's fields."""


@runtime_checkable
class Composite(Protocol):
    """A model that is made from several files."""

    def open(self, scratch: Path | None, /) -> Reader: ...


ModelFile: TypeAlias = Path | bytes | memoryview
ModelSource: TypeAlias = ModelFile | Composite


def open_model(source: ModelSource, scratch: Path | None) -> Reader:
    """Files are opened here, since a worker has another working folder and other descriptors."""
    if isinstance(source, Path):
        return partial(read_contents, contents_of(source, scratch), source.absolute())
    if isinstance(source, Composite):
        return source.open(scratch)
    return partial(read_contents, contents_of(source, scratch), None)


def read_model(source: ModelSource | onnx.ModelProto, scratch: Path | None = None) -> Graph:
    """Read an ONNX or TFLite model. Only a model given by its path may name external weight files.

    With a `scratch` folder, a large file's weights stay in an unlinked copy there instead of in memory.
    """
    if isinstance(source, onnx.ModelProto):
        return validated(convert_onnx(source).graph)
    return open_model(source, scratch)(None).graph


def read_contents(contents: Array, path: Path | None, signature: str | None = None, depth: int = 0) -> Model:
    """`contents` are from `contents_of`. External weight files are looked for beside `path`."""
    limits.check_nesting(depth)
    data = contents.data.toreadonly()
    head = bytes(data[:512])
    if _TFLITE.match(head):
        # The schema's several hundred modules are imported only by those who need them.
        from clinfer_server.formats.tflite import read_tflite

        graph, metadata = read_tflite(data, signature)
    else:
        refuse_look_alike(head)
        graph, metadata = read_onnx(data, path)
        if signature:
            raise InvalidArgumentError(f"there is no signature {signature!r}: only TFLite files have them")
        if has_calls(graph):
            return inline_calls(
                Model(graph, metadata), lambda file, wanted: read_contents(file, None, wanted, depth + 1)
            )
    return Model(validated(graph), metadata)


def starts_like_a_model(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(8)
    return bool(_TFLITE.match(head) or _ONNX.match(head))


def contents_of(source: ModelFile, scratch: Path | None) -> Array:
    """A model's bytes: in an unlinked copy in `scratch`, if there is one and they are many."""
    if not isinstance(source, Path):
        contents = np.frombuffer(source, np.uint8)
        if mapping_of(contents):
            return contents
        copy = _mapped_copy(lambda file: file.write(source), contents.size, scratch)
        return contents if copy is None else copy
    # The file itself is never mapped: someone who overwrote it would change the weights or crash the server.
    try:
        if not source.is_file():
            raise NotFoundError(f"there is no model file at {str(source)!r}")
        copy = _mapped_copy(partial(_copy_file, source), source.stat().st_size, scratch)
        return np.fromfile(source, np.uint8) if copy is None else copy
    except OSError as error:
        raise InvalidModelError(f"cannot read {str(source)!r}: {error.strerror}") from None


def _mapped_copy(write: Callable[[IO[bytes]], object], size: int, folder: Path | None) -> Array | None:
    if folder and size >= LARGE_FILE:
        # A folder that is read-only or full only costs memory.
        with suppress(OSError), tempfile.TemporaryFile(dir=folder) as copy:
            write(copy)
            return np.frombuffer(map_file(copy), np.uint8)
    return None


def _copy_file(path: Path, copy: IO[bytes]) -> None:
    with path.open("rb") as file:
        while os.sendfile(copy.fileno(), file.fileno(), None, _CHUNK):
            pass
