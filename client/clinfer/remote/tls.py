"""TLS as the environment asks for it."""

import os
from pathlib import Path

import grpc

from clinfer.errors import InvalidArgumentError

_VARIABLES = ("CLINFER_TLS_CA", "CLINFER_TLS_CLIENT_KEY", "CLINFER_TLS_CLIENT_CERT")


def tls_from_environment() -> grpc.ChannelCredentials | None:
    """None unless one of the variables names a file."""
    authority, key, certificate = map(_read, _VARIABLES)
    if (key is None) != (certificate is None):
        raise InvalidArgumentError(f"set both {_VARIABLES[1]} and {_VARIABLES[2]}, or neither")
    if authority is None and key is None:
        return None
    return grpc.ssl_channel_credentials(authority, key, certificate)


def _read(variable: str) -> bytes | None:
    path = os.environ.get(variable)
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}, which {variable} names: {error.strerror}") from None
