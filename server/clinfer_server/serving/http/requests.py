"""Reading a request's JSON."""

from codecs import BOM_UTF8
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from clinfer.errors import InvalidArgumentError

MAX_JSON_BYTES = 64 << 20
"""Each value becomes an object, which takes many times the memory of its text."""


class Schema(BaseModel):
    """Unknown fields are ignored, since every client adds some of its own."""

    model_config = ConfigDict(strict=True, defer_build=True)


S = TypeVar("S", bound=Schema)


def read_json(schema: type[S], text: bytes) -> S:
    try:
        return schema.model_validate_json(text.removeprefix(BOM_UTF8))
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "the body, as a JSON object in UTF-8"
        raise InvalidArgumentError(f"{place}: {first['msg'].removeprefix('Value error, ')}") from None
