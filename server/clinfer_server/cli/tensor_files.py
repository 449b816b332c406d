"""Tensors in NumPy's .npy and .npz files."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array
from clinfer_server.cli.options import named_path


def read_inputs(arguments: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    """An argument is FILE or NAME=FILE. `names` are the network's inputs."""
    inputs: dict[str, Array] = {}
    for argument in arguments:
        for name, array in _read_argument(argument, names).items():
            if inputs.setdefault(name, array) is not array:
                raise InvalidArgumentError(f"input {name!r} is given twice")
    return inputs


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    if path.suffix == ".npy" and len(outputs) != 1:
        raise InvalidArgumentError(f"a .npy file holds one array, but the outputs are {[*outputs]}; use .npz")
    if path.suffix == ".npy":
        np.save(path, next(iter(outputs.values())))
        return
    with zipfile.ZipFile(path, "w") as archive:  # np.savez would take an output named "file" for its own
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _read_argument(argument: str, names: Sequence[str]) -> dict[str, Array]:
    name, file = named_path(argument)
    content = _read(file)
    if not isinstance(content, dict):
        if name is None and len(names) != 1:
            raise InvalidArgumentError(f"write NAME={argument}, where NAME is one of {list(names)}")
        return {names[0] if name is None else name: content}
    if name is None:
        return content
    if name not in content:
        raise InvalidArgumentError(f"{file} has no array {name!r}; it has {list(content)}")
    return {name: content[name]}


def _read(file: Path) -> Array | dict[str, Array]:
    with file.open("rb") as stream:
        try:
            content = np.load(stream)
            return (
                content if isinstance(content, np.ndarray) else {k: np.asarray(v) for k, v in content.items()}
            )
        except MemoryError as error:
            raise InvalidArgumentError(f"{file} is too large: {error}") from None
        except Exception:  # NumPy passes on whatever zipfile, zlib and Python's parser raise
            raise InvalidArgumentError(
                f"{file} is not a whole .npy or .npz file of numbers; write one with numpy.save"
            ) from None
