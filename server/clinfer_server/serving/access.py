"""Who may call: the bearer token, and what counts as this machine."""

import hashlib
import hmac
import ipaddress
import socket
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urlsplit

import grpc

from clinfer.errors import Error, InvalidArgumentError, PermissionDeniedError, UnauthenticatedError
from clinfer_server.serving.failures import abort

MAX_TOKEN_BYTES = 4000
REFUSAL = "this server needs its token: pass token= to clinfer.connect, or set CLINFER_TOKEN"
ADMIN_REFUSAL = "loading, validating and unloading need this server's admin token: connect with that one"
ADMIN_METHODS = frozenset(
    {
        "LoadNetwork",
        "ValidateNetwork",
        "ReloadNetwork",
        "UnloadNetwork",
        "RepositoryModelLoad",
        "RepositoryModelUnload",
    }
)


class Token:
    """Any of its secrets will do."""

    def __init__(self, *secrets: str) -> None:
        if not all(text.isascii() and text.isprintable() and text == text.strip() for text in secrets):
            raise InvalidArgumentError("a token is printable ASCII, with no space or line break at its ends")
        if max(map(len, secrets)) > MAX_TOKEN_BYTES:
            raise InvalidArgumentError(f"a token may have {MAX_TOKEN_BYTES} characters")
        self._digests = [hashlib.sha256(text.encode()).digest() for text in secrets]

    def matches(self, given: bytes) -> bool:
        """Comparing digests hides the token's length too."""
        digest = hashlib.sha256(given).digest()
        return sum(hmac.compare_digest(digest, known) for known in self._digests) > 0

    def authorizes(self, header: str) -> bool:
        scheme, _, given = header.partition(" ")
        return self.matches(given.encode()) and scheme.lower() == "bearer"


class TokenInterceptor(grpc.ServerInterceptor):
    """Guards every service but health, before any of the request's body is read."""

    def __init__(self, token: Token | None, admin: Token | None) -> None:
        self._token = token
        self._admin = admin

    def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Any], details: grpc.HandlerCallDetails
    ) -> Any:
        header = str(dict(details.invocation_metadata).get("authorization", ""))
        service, _, method = details.method.rpartition("/")
        if self._token and service != "/grpc.health.v1.Health" and not self._token.authorizes(header):
            return _refusing(UnauthenticatedError(REFUSAL))
        if self._admin and method in ADMIN_METHODS and not self._admin.authorizes(header):
            return _refusing(PermissionDeniedError(ADMIN_REFUSAL))
        return continuation(details)


def _refusing(error: Error) -> Any:
    return grpc.stream_stream_rpc_method_handler(lambda _, context: abort(context, error))


def resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Resolved once, so that the address that is checked is the one that is listened on."""
    try:
        addresses = [ipaddress.ip_address(found[4][0]) for found in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"cannot resolve the host {host!r}: {error}") from None
    return min(addresses, key=lambda address: address.version)


def is_local(context: grpc.ServicerContext) -> bool:
    scheme, _, endpoint = unquote(context.peer()).partition(":")
    return (
        scheme in ("ipv4", "ipv6")
        and ipaddress.ip_address(urlsplit(f"//{endpoint}").hostname or 0).is_loopback
    )
