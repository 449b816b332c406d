"""Replies in JSON, and errors as HTTP statuses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import orjson
import pydantic_core

from clinfer import errors
from clinfer.tensor_info import Array
from clinfer.wire import status
from clinfer.wire.fields import Buffer
from clinfer_server.serving.http.call import TooLargeError


class ContentTypeError(errors.InvalidArgumentError):
    """A body is of a type that the server does not read."""


class MethodError(errors.InvalidArgumentError):
    """A path exists, but not with this method."""


_STATUSES: dict[type[errors.Error], int] = {
    MethodError: 405,
    TooLargeError: 413,
    ContentTypeError: 415,
    errors.InvalidArgumentError: 400,
    errors.UnauthenticatedError: 401,
    errors.PermissionDeniedError: 403,
    errors.NotFoundError: 404,
    errors.ResourceExhaustedError: 429,
    errors.UnsupportedError: 501,
    errors.CancelledError: 503,
    errors.UnavailableError: 503,
    errors.DeadlineExceededError: 504,
    errors.Error: 500,
}


class Reply(NamedTuple):
    pieces: Sequence[Buffer]
    status: int = 200
    json_bytes: int | None = None
    """If binary tensors follow the JSON."""


def dumps(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def json_reply(value: object, status: int = 200) -> Reply:
    return Reply([dumps(value)], status)


def elements(array: Array) -> object:
    """For `dumps`, flat. As in Triton, NaN and Infinity are written so, where orjson would write null."""
    flat = array.ravel()
    if flat.dtype.hasobject:
        return flat.tolist()
    if flat.dtype.kind not in "biu":
        flat = flat.astype(np.float32) if flat.itemsize < 4 else flat
        if not np.isfinite(flat).all():
            return orjson.Fragment(pydantic_core.to_json(flat.tolist(), inf_nan_mode="constants"))
    return np.require(flat, requirements=("C", "A"))


def failure(error: errors.Error, path: str) -> Reply:
    """In OpenAI's form under /v1, and else in that of the Open Inference Protocol."""
    code = next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
    message = status.to_proto(error).message
    if not path.startswith("/v1/"):
        return json_reply({"error": message}, code)
    kind = "invalid_request_error" if code < 500 else "server_error"
    described = {"message": message, "type": kind, "param": None, "code": status.code_of(error).name.lower()}
    return json_reply({"error": described}, code)
