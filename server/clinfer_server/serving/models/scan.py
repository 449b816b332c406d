"""Finds the models under the server's paths, and gives each its name."""

from collections.abc import Iterator, Mapping, Sequence
from os.path import isdir, lexists, realpath
from pathlib import Path

from clinfer.defaults import MODEL_SUFFIXES
from clinfer.errors import UnavailableError
from clinfer_server.media import folders
from clinfer_server.serving.models.config_file import CONFIG
from clinfer_server.serving.models.versions import Choice, Model, choose_versions


def scan(paths: Sequence[Path], named: Mapping[str, Path]) -> dict[str, Choice]:
    """A folder that holds no model has its name too, unless a model takes that."""
    choices = {name: Choice([Model(path)]) for name, path in named.items() if lexists(path)}
    every = (each for path in paths for each in choices_at(path))
    for spelled, found in sorted(every, key=lambda each: _is_hugging_face(each[1])):
        name = as_text(spelled)
        choice = found if name == spelled else Choice(why_none=f"the name {name} is not UTF-8")
        first = choices.setdefault(name, choice)
        if first is choice or not choice.models:
            continue
        if not first.models:
            choices[name] = choice
        elif _is_hugging_face(choice) and not _is_hugging_face(first):
            first.passed_over.append(f"{choice.models[0].path}: {first.models[0].path} has its name")
        elif realpath(one := first.models[0].path) != realpath(other := choice.models[0].path):
            fault = f"{one} and {other} would have one name; give one as NAME=FILE"
            choices[name] = Choice([Model(one, fault=fault)])
    return choices


def choices_at(path: Path) -> Iterator[tuple[str, Choice]]:
    if path.is_file():
        yield path.stem, Choice([Model(path)])
        return
    if not path.exists():
        return
    try:
        entries = sorted(entry for entry in path.iterdir() if entry.name[0] != ".")
    except OSError as error:  # which must not look as if its models had been deleted
        raise UnavailableError(f"cannot read {path}: {error.strerror}") from None
    own = choose_versions(path)
    if own.models or (path / CONFIG).exists():
        yield (path.resolve() if path.name in ("", "..") else path).name, own
    if not own.models and folders.is_model_folder(path) and not any(map(_is_model_file, entries)):
        yield folders.network_name(path), Choice([Model(path)])
        return
    for entry in entries:
        if isdir(entry):  # noqa: PTH112 (Path.is_dir raises for a link into a forbidden folder)
            choice = choose_versions(entry)
            if not (choice.models or entry.name.isdigit()) and folders.is_model_folder(entry):
                yield folders.network_name(entry), Choice([Model(entry)])
                continue
            if not (choice.models or choice.warnings or choice.why_none):
                choice.warnings.append(f"{entry}: it has no <version>/model.onnx")
            if choice.models or not (own.models and entry.name.isdigit()):
                yield entry.name, choice
        elif _is_model_file(entry):
            yield entry.stem, Choice([Model(entry)])


def as_text(text: str) -> str:
    """With the bytes of a file's name that are not UTF-8 spelled out, since protobuf cannot carry them."""
    return text.encode(errors="backslashreplace").decode()


def _is_hugging_face(choice: Choice) -> bool:
    """Such a folder leaves its name to a model's file."""
    return not choice.folder and any(isdir(model.path) for model in choice.models)  # noqa: PTH112


def _is_model_file(entry: Path) -> bool:
    return entry.suffix in MODEL_SUFFIXES
