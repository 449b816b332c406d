"""The layout of a Hugging Face folder: a download, an export, or a repository or snapshot in the cache."""

from pathlib import Path

from clinfer.defaults import MODEL_SUFFIXES
from clinfer.errors import InvalidArgumentError, NotFoundError

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
IMAGE_PROCESSOR = "preprocessor_config.json"

_CACHED = "models--"
"""The cache names a repository's folder models--OWNER--NAME."""
_USUAL_FILES = ("model.onnx", "onnx/model.onnx", "model.tflite")


def is_model_folder(path: Path) -> bool:
    """Whether it has a model that can be served, beside the files of transformers."""
    try:
        folder = snapshot(path)
        is_described = any((folder / name).exists() for name in (CONFIG, TOKENIZER, IMAGE_PROCESSOR))
        return is_described and bool(_model_files(folder))
    except OSError:
        return False


def network_name(path: Path) -> str:
    """The folder's name or, in the cache, the repository's."""
    path = path.resolve() if path.name in ("", "..") else path.absolute()
    if path.parent.name == "snapshots" and path.parents[1].name.startswith(_CACHED):
        path = path.parents[1]
    return path.name.rpartition("--")[2] if path.name.startswith(_CACHED) else path.name


def files(path: Path) -> list[Path]:
    """Every file that a load may read."""
    folder = snapshot(path)
    found = (*folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*"))
    return sorted(each for each in found if each.is_file())


def snapshot(path: Path) -> Path:
    """For a repository in the cache, the snapshot of its main branch. Any other folder is its own."""
    main = path / "refs" / "main"
    return path / "snapshots" / main.read_text("ascii", "replace").strip() if main.is_file() else path


def model_file(folder: Path, name: str | None) -> Path:
    """The file with this name, or else with a usual one, or else the only one."""
    found = [str(file.relative_to(folder)) for file in _model_files(folder)]
    if name:
        if not (folder / name).is_file():
            raise NotFoundError(f"the setting `file` is {name!r}, but the models in {folder} are {found}")
        return folder / name
    if not found:
        raise NotFoundError(
            f"{folder} has no ONNX or TFLite model; `optimum-cli export onnx` makes one from PyTorch weights"
        )
    usual = [each for each in _USUAL_FILES if each in found]
    if not usual and len(found) > 1:
        raise InvalidArgumentError(f"{folder} has several models, {found}; name one in the setting `file`")
    return folder / (usual or found)[0]


def _model_files(folder: Path) -> list[Path]:
    entries = (*folder.glob("[!.]*"), *folder.glob("onnx/[!.]*"))
    return sorted(each for each in entries if each.suffix.lower() in MODEL_SUFFIXES)
