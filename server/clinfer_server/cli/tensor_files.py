"""Tensors in NumPy's .npy and .npz files, strings as the lines of a text file, and image files."""

import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from clinfer.aliases import aliases_of, by_name
from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array, TensorInfo, shape_text
from clinfer_server.cli.options import named_path
from clinfer_server.formats.metadata import lines_of

_NUMPY_STARTS = (b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG")


def read_inputs(arguments: Sequence[str], tensors: Sequence[TensorInfo]) -> dict[str, Array]:
    """An argument is FILE or NAME=FILE. `tensors` are the network's inputs."""
    inputs: dict[str, Array] = {}
    for argument in arguments:
        for name, array in by_name(_read_argument(argument, tensors), aliases_of(tensors)).items():
            if name not in inputs:
                inputs[name] = array
            elif _holds_files(inputs[name]) and _holds_files(array):
                inputs[name] = np.concatenate([inputs[name], array])
            else:
                raise InvalidArgumentError(f"input {name!r} is given twice")
    return inputs


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    if path.suffix == ".npy" and len(outputs) != 1:
        raise InvalidArgumentError(f"a .npy file holds one array, but the outputs are {[*outputs]}; use .npz")
    outputs = {name: _without_objects(name, array) for name, array in outputs.items()}
    if path.suffix == ".npy":
        np.save(path, next(iter(outputs.values())))
        return
    with zipfile.ZipFile(path, "w") as archive:  # np.savez would take an output named "file" for its own
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _without_objects(name: str, array: Array) -> Array:
    """NumPy would pickle them, and reads a pickle only if it is told to trust the file."""
    if array.dtype.hasobject and any(text.endswith("\0") for text in array.flat):
        raise InvalidArgumentError(f"a string of output {name!r} ends in NUL, which NumPy drops; use --json")
    return array.astype(str) if array.dtype.hasobject else array


def _holds_files(array: Array) -> bool:
    return array.dtype.hasobject and array.ndim == 1 and bytes in map(type, array)


def _read_argument(argument: str, tensors: Sequence[TensorInfo]) -> dict[str, Array]:
    name, file = named_path(argument)
    named = [each for each in tensors if name is None or name in (each.name, each.alias)]
    strings = [each for each in tensors if each.dtype.hasobject]
    with file.open("rb") as stream:
        if not strings and stream.peek(8).startswith(_IMAGE_STARTS):
            raise InvalidArgumentError(
                f"{file} is an image, and this network takes only tensors; serve it from a Hugging Face "
                "folder, or give it a table `image` in the settings file"
            )
        is_text = (
            strings and file.suffix not in (".npy", ".npz") and not stream.peek(8).startswith(_NUMPY_STARTS)
        )
        if is_text and len(named) != 1:
            raise _needs_name(file, strings)
        content = (
            _read_lines(file, stream, named[0]) if is_text and named[0] in strings else _read(file, stream)
        )
    if not isinstance(content, dict):
        if name is None and len(tensors) != 1:
            raise _needs_name(file, tensors)
        return {tensors[0].name if name is None else name: content}
    if name is None:
        return content
    if name not in content:
        raise InvalidArgumentError(f"{file} has no array {name!r}; it has {list(content)}")
    return {name: content[name]}


def _needs_name(file: Path, tensors: Sequence[TensorInfo]) -> InvalidArgumentError:
    return InvalidArgumentError(f"write NAME={file}, where NAME is one of {[each.name for each in tensors]}")


def _read_lines(file: Path, stream: BinaryIO, tensor: TensorInfo) -> Array:
    """Each line is a string, along the input's first axis whose size is not 1. An image is one string."""
    content = stream.read()
    try:
        lines = lines_of(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        if tensor.name == "image":
            return np.array([content], object)
        raise InvalidArgumentError(f"{file} is not UTF-8 text ({error}); save it as UTF-8") from None
    declared = (None,) if tensor.shape is None else tensor.shape
    axis = next((axis for axis, size in enumerate(declared) if size != 1), None)
    shape = [len(lines) if index == axis else 1 for index in range(len(declared))]
    fits = all(size == fixed for size, fixed in zip(shape, declared, strict=True) if isinstance(fixed, int))
    if not fits or math.prod(shape) != len(lines):
        raise InvalidArgumentError(
            f"the {len(lines)} lines of {file} do not fit input {tensor.name!r} of shape "
            f"{shape_text(declared)}; for a table of strings, give a .npy file of dtype=str"
        )
    return np.array(lines, object).reshape(shape)


def _read(file: Path, stream: BinaryIO) -> Array | dict[str, Array]:
    try:
        content = np.load(stream)
        return content if isinstance(content, np.ndarray) else {k: np.asarray(v) for k, v in content.items()}
    except MemoryError as error:
        raise InvalidArgumentError(f"{file} is too large: {error}") from None
    except Exception:  # NumPy passes on whatever zipfile, zlib and Python's parser raise
        raise InvalidArgumentError(
            f"{file} is not a whole .npy or .npz file of numbers or of dtype=str; write one with numpy.save"
        ) from None
