"""Triton's layout: which versions in a model's folder serve, and from which files."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from clinfer.defaults import MODEL_SUFFIXES
from clinfer.errors import InvalidArgumentError
from clinfer_server.formats.reader import starts_like_a_model
from clinfer_server.runtime.versions import FIRST_VERSION, pinned_name
from clinfer_server.serving.models.config_file import CONFIG, read_config
from clinfer_server.serving.oip.model_config_pb2 import ModelConfig

_USUAL_NAMES = ("model.onnx", "model.tflite")
_PYTHON_MODEL = "model.py"
_UNFINISHED_SUFFIXES = (".part", ".partial", ".tmp", ".download", ".crdownload")


class Model(NamedTuple):
    """One version. With a `fault`, its file cannot be told, and no other may serve instead."""

    path: Path
    version: str = FIRST_VERSION
    fault: str = ""


@dataclass
class Choice:
    """What a name stands for."""

    models: list[Model] = field(default_factory=list)
    """The newest comes first."""
    folder: Path | None = None
    """The one that holds the versions."""
    config: ModelConfig = field(default_factory=ModelConfig)
    why_none: str = ""
    """Why a folder that was meant as a model has none to serve."""
    is_unreadable: bool = False
    passed_over: list[str] = field(default_factory=list)
    """What the owner most likely meant not to serve."""
    warnings: list[str] = field(default_factory=list)
    """What the owner may have meant to serve."""

    def networks(self, name: str) -> dict[str, Model]:
        """By the network's name."""
        return {
            pinned_name(name, model.version) if place else name: model
            for place, model in enumerate(self.models)
        }


def choose_versions(folder: Path) -> Choice:
    """Those that the folder's config.pbtxt asks for, or else the newest."""
    choice = Choice(folder=folder)
    try:
        numbered = [entry for entry in folder.iterdir() if re.fullmatch("[0-9]+", entry.name)]
    except OSError as error:
        return Choice(is_unreadable=True, warnings=[f"{folder}: {error.strerror}"])
    versions = []
    for entry in sorted(numbered, key=lambda entry: int(entry.name), reverse=True):
        if entry.name == str(int(entry.name)):
            versions.append(entry)
        else:
            choice.warnings.append(f"{entry}: a version's number cannot start with 0")
    try:
        choice.config = config = read_config(folder / CONFIG)
    except InvalidArgumentError as error:
        choice.models.append(Model(folder, versions[0].name if versions else FIRST_VERSION, str(error)))
        return choice
    if config.backend == "python":
        choice.why_none = f"{folder} is a Python model, and those are not served"
    elif config.HasField("ensemble_scheduling") and not versions:  # Git keeps no empty folder.
        choice.models.append(Model(folder))
    else:
        _choose_among(versions, folder, choice)
    return choice


def _choose_among(versions: list[Path], folder: Path, choice: Choice) -> None:
    config, policy = choice.config, choice.config.version_policy
    most = math.inf if policy.HasField("all") else policy.latest.num_versions or 1
    allowed = versions
    if policy.HasField("specific"):
        most, listed = math.inf, set(map(str, policy.specific.versions))
        allowed = [version for version in versions if version.name in listed]
        missing = sorted(listed - {version.name for version in versions})
        choice.warnings += (
            f"{folder / name}: version_policy lists it, but it is missing" for name in missing
        )
        choice.passed_over += (
            f"{each}: version_policy does not list it" for each in versions if each not in allowed
        )
    for version in allowed:
        if len(choice.models) >= most:
            choice.passed_over.append(f"{version}: version_policy asks for the newest {most}")
        elif config.HasField("ensemble_scheduling"):
            choice.models.append(Model(version, version.name))
        elif model := _model_in(version, choice):
            choice.models.append(model)
        else:
            choice.warnings.append(f"{version}: it holds no ONNX or TFLite model")
    if choice.models or not (versions and (folder / CONFIG).exists()):
        return
    if policy.HasField("specific"):
        choice.why_none = (
            f"{folder / CONFIG}: version_policy lists the versions {list(policy.specific.versions)}, "
            "and none of them holds a model"
        )
    else:
        choice.why_none = f"no version in {folder} holds an ONNX or TFLite model"


def _model_in(version: Path, choice: Choice) -> Model | None:
    try:
        file = _model_file(version, choice.config.default_model_filename, choice)
    except (InvalidArgumentError, OSError) as error:
        return Model(version, version.name, str(error))
    return Model(file, version.name) if file else None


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
    return list(filter(has_model_suffix, entries)) or [
        each for each in entries if not _is_leftover(each) and _is_model(each)
    ]


def has_model_suffix(path: Path) -> bool:
    return path.suffix.lower() in MODEL_SUFFIXES


def _is_leftover(path: Path) -> bool:
    """A download in progress, or a copy such as model.onnx.bak."""
    return path.suffix.lower() in _UNFINISHED_SUFFIXES or has_model_suffix(Path(path.stem))


def _is_model(path: Path) -> bool:
    return has_model_suffix(path) or (path.is_file() and starts_like_a_model(path))
