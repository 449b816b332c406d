"""The TOML file that gives networks settings of their own."""

import json
import re
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, ValidationError

from clinfer.descriptions import NetworkOptions, Precision
from clinfer.errors import InvalidArgumentError
from clinfer_server.media.settings import ImageSettings, ProcessingSettings

_Backend = Literal["opencl", "cpu", "reference"]


class _Network(ProcessingSettings):
    """The fields of `NetworkOptions`, and the keys of its `processing`. Only those that are set are used."""

    backends: Annotated[list[_Backend], Field(min_length=1)] | None = None
    devices: list[str] | None = None
    precision: Precision | None = None
    max_batch: NonNegativeInt | None = None
    shapes: list[dict[str, list[NonNegativeInt]]] | None = None
    hints: dict[str, _Backend] | None = None
    fusion: bool | None = None
    winograd: bool | None = None
    signature: str | None = None
    state: Literal["auto"] | dict[str, str] | None = None
    sequence_idle_seconds: Annotated[FiniteFloat, Field(gt=0)] | None = None


class _File(BaseModel, strict=True, extra="forbid"):
    networks: dict[str, Any] = {}


def read_tables(path: Path) -> dict[str, Any]:
    """By network. Each is checked only when it is used, so that a mistake holds up no other network."""
    try:
        return _File.model_validate(tomllib.loads(path.read_text("utf-8-sig"))).networks
    except ValidationError as error:
        raise InvalidArgumentError(f"{path}: {'; '.join(_mistakes(error, _File, ()))}") from None
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"{path} is not UTF-8, as TOML must be: {error}") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise InvalidArgumentError(f"cannot read {path} as TOML: {error}") from None


def with_table(options: NetworkOptions, name: str, table: Any, path: Path) -> NetworkOptions:
    try:
        given = _Network.model_validate(table).model_dump(exclude_unset=True)
    except ValidationError as error:
        raise InvalidArgumentError("; ".join(_mistakes(error, _Network, ("networks", name)))) from None
    if processing := {key: given.pop(key) for key in ProcessingSettings.model_fields if key in given}:
        given["processing"] = processing | {"relative_to": path.parent}
    return replace(options, **given)


def _mistakes(error: ValidationError, table: type[BaseModel], place: tuple[str, ...]) -> Iterable[str]:
    for mistake in error.errors():
        if mistake["type"] == "extra_forbidden":
            keys = (ImageSettings if len(mistake["loc"]) > 1 else table).model_fields
            problem = f"unknown key; expected one of {sorted(keys)}"
        elif mistake["type"] in ("model_type", "dict_type"):
            problem = f"expected a table, got {mistake['input']!r}"
        else:
            problem = f"{mistake['msg'].removeprefix('Input ')}, got {mistake['input']!r}"
        yield f"{_key((*place, *mistake['loc']))}: {problem}"


def _key(parts: Sequence[str | int]) -> str:
    """As TOML spells it, with places in arrays in brackets."""
    spelled = ""
    for part in parts:
        if isinstance(part, int):
            spelled += f"[{part}]"
        else:
            spelled += "." + (part if re.fullmatch(r"[\w-]+", part, re.ASCII) else json.dumps(part))
    return spelled.removeprefix(".")
