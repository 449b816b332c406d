"""Who may call: the bearer token, and what counts as this machine."""

import hashlib
import hmac
import ipaddress
import socket
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urlsplit

import grpc

from clinfer.errors import InvalidArgumentError, UnauthenticatedError
from clinfer_server.serving.failures import abort

REFUSAL = "this server needs its token: pass token= to clinfer.connect, or set CLINFER_TOKEN"


class Token:
    def __init__(self, secret: str) -> None:
        if not (secret.isascii() and secret.isprintable() and secret == secret.strip()):
            raise InvalidArgumentError("a token is printable ASCII, with no space or line break at its ends")
        self._digest = hashlib.sha256(secret.encode()).digest()

    def matches(self, given: bytes) -> bool:
        """Comparing digests hides the token's length too."""
        return hmac.compare_digest(hashlib.sha256(given).digest(), self._digest)

    def authorizes(self, header: str) -> bool:
        scheme, _, given = header.partition(" ")
        return self.matches(given.encode()) and scheme.lower() == "bearer"


class TokenInterceptor(grpc.ServerInterceptor):
    """Guards every service but health, before any of the request's body is read."""

    def __init__(self, token: Token) -> None:
        self._token = token
        self._refuse: Any = grpc.stream_stream_rpc_method_handler(
            lambda _, context: abort(context, UnauthenticatedError(REFUSAL))
        )

    def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Any], details: grpc.HandlerCallDetails
    ) -> Any:
        header = str(dict(details.invocation_metadata).get("authorization", ""))
        if details.method.startswith("/grpc.health.v1.Health/") or self._token.authorizes(header):
            return continuation(details)
        return self._refuse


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
