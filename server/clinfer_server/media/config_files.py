"""The JSON files of a Hugging Face folder, and what the model's own config.json says."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from clinfer.errors import InvalidModelError

T = TypeVar("T")


class ModelConfig(BaseModel):
    model_type: str = ""
    id2label: dict[int, str] | None = None
    max_position_embeddings: int | None = None
    pad_token_id: int | None = None
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        """None if the names are only transformers' placeholders."""
        names = self.id2label or {}
        if all(name == f"LABEL_{index}" for index, name in names.items()):
            return ()
        return tuple(names.get(index, "") for index in range(min(max(names) + 1, 1 << 20)))


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InvalidModelError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidModelError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def is_present(path: Path) -> bool:
    """A link to nothing counts: a snapshot that was copied without its blobs must fail, not change."""
    return path.is_symlink() or path.exists()


def read_json(path: Path, kind: type[T], absent: str | None = "{}") -> T:
    """`absent` is the text that stands for a file that is not there, unless that is an error."""
    try:
        return TypeAdapter(kind).validate_json(read_text(path) if not absent or is_present(path) else absent)
    except ValidationError as error:
        raise InvalidModelError(f"cannot read {path}: {first_mistake(error)}") from None


def first_mistake(error: ValidationError) -> str:
    mistake = error.errors()[0]
    return ": ".join(filter(None, (".".join(map(str, mistake["loc"])), mistake["msg"])))
