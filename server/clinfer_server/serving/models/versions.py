"""Triton's layout: which version in a model's folder serves, and from which file."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from clinfer.defaults import MODEL_SUFFIXES
from clinfer.errors import InvalidArgumentError
from clinfer_server.formats.reader import starts_like_a_model
from clinfer_server.serving.models.config_file import CONFIG, read_config

FIRST_VERSION = "1"

_USUAL_NAMES = ("model.onnx", "model.tflite")
_PYTHON_MODEL = "model.py"
_UNFINISHED_SUFFIXES = (".part", ".partial", ".tmp", ".download", ".crdownload")


class Model(NamedTuple):
    path: Path
    version: str = FIRST_VERSION


@dataclass
class Choice:
    """A model, or none. With a `fault`, the right file cannot be told, and no other may serve instead."""

    model: Model | None = None
    fault: str = ""
    passed_over: list[str] = field(default_factory=list)
    """What the owner most likely meant not to serve."""
    warnings: list[str] = field(default_factory=list)
    """What the owner may have meant to serve."""


def choose_version(folder: Path) -> Choice:
    """The newest version that the folder's config.pbtxt allows."""
    choice = Choice()
    try:
        numbered = [entry for entry in folder.iterdir() if re.fullmatch("[0-9]+", entry.name)]
    except OSError as error:
        return Choice(warnings=[f"{folder}: {error.strerror}"])
    versions = []
    for entry in sorted(numbered, key=lambda entry: int(entry.name), reverse=True):
        if entry.name == str(int(entry.name)):
            versions.append(entry)
        else:
            choice.warnings.append(f"{entry}: a version's number cannot start with 0")
    try:
        _choose_among(versions, folder / CONFIG, choice)
    except (InvalidArgumentError, OSError) as error:
        if any(map(_may_hold_a_model, versions)):
            choice.model, choice.fault = Model(folder, versions[0].name), str(error)
        else:
            choice.warnings.append(f"{folder}: {error}")
    return choice


def _choose_among(versions: list[Path], path: Path, choice: Choice) -> None:
    config = read_config(path)
    if path.exists():
        choice.passed_over.append(f"{path}, but for its version and file: settings come from --config")
    if config.backend == "python" or config.platform == "ensemble":
        choice.warnings.append(f"{path.parent}: Python models and ensembles are not served")
        return
    if config.version_policy.HasField("specific"):
        listed = set(map(str, config.version_policy.specific.versions))
        allowed = [version for version in versions if version.name in listed]
        missing = sorted(listed - {version.name for version in versions})
        choice.warnings += (
            f"{path.parent / name}: version_policy lists it, but it is missing" for name in missing
        )
        choice.passed_over += (
            f"{each}: version_policy does not list it" for each in versions if each not in allowed
        )
    else:
        allowed = versions
    for version in allowed:
        if choice.model:
            choice.passed_over.append(f"{version}: one version serves, and {choice.model.version} is newer")
        elif file := _model_file(version, config.default_model_filename, choice):
            choice.model = Model(file, version.name)
        else:
            choice.warnings.append(f"{version}: it holds no ONNX or TFLite model")
    if not choice.model and config.version_policy.HasField("specific"):
        raise InvalidArgumentError(
            f"{path}: version_policy lists the versions {list(config.version_policy.specific.versions)}, "
            "and none of them holds a model"
        )


def _model_file(version: Path, name: str, choice: Choice) -> Path | None:
    """The file with this name, or else with a usual one, or else the only one. None if it has no model."""
    files = _model_files(version)
    usual = [version / each for each in _USUAL_NAMES if version / each in files]
    if name and (version / name).exists():
        chosen = version / name
        if not _is_model(chosen):
            return None
    elif not files or (not usual and (version / _PYTHON_MODEL).exists()):
        return None
    elif name:
        raise InvalidArgumentError(
            f"default_model_filename is {name!r}, but {version} holds {[file.name for file in files]}"
        )
    elif usual or len(files) == 1:
        chosen = (usual or files)[0]
    else:
        raise InvalidArgumentError(
            f"{version} holds several models, {[file.name for file in files]}; "
            f"name one as default_model_filename in {CONFIG}"
        )
    if not chosen.exists():
        raise InvalidArgumentError(f"{chosen} is a link to nothing")
    choice.passed_over += (f"{file}: {chosen.name} serves" for file in files if file != chosen)
    return _model_file(chosen, "", choice) if chosen.is_dir() else chosen  # a folder has the weights too


def _model_files(folder: Path) -> list[Path]:
    """Those with a model's suffix, or else with a model's content."""
    entries = [] if folder.is_file() else sorted(each for each in folder.iterdir() if each.name[0] != ".")
    return list(filter(_has_model_suffix, entries)) or [
        each for each in entries if not _is_leftover(each) and _is_model(each)
    ]


def _has_model_suffix(path: Path) -> bool:
    return path.suffix.lower() in MODEL_SUFFIXES


def _is_leftover(path: Path) -> bool:
    """A download in progress, or a copy such as model.onnx.bak."""
    return path.suffix.lower() in _UNFINISHED_SUFFIXES or _has_model_suffix(Path(path.stem))


def _is_model(path: Path) -> bool:
    return _has_model_suffix(path) or (path.is_file() and starts_like_a_model(path))


def _may_hold_a_model(version: Path) -> bool:
    try:
        return bool(_model_files(version))
    except OSError:
        return True
