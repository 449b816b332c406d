"""Who may call: the bearer token, and what counts as this machine."""

import hashlib
import hmac
import ipaddress
import socket
from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import quote, unquote, urlsplit

from clinfer.errors import InvalidArgumentError, PermissionDeniedError, UnauthenticatedError
from clinfer.wire.tokens import check_token

REFUSAL = "this server needs its token: pass token= to clinfer.connect, or set CLINFER_TOKEN"
HTTP_REFUSAL = "this server needs the header 'Authorization: Bearer TOKEN'"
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
        self._digests = [hashlib.sha256(check_token(text).encode()).digest() for text in secrets]

    def matches(self, given: bytes) -> bool:
        """Comparing digests hides the token's length too."""
        digest = hashlib.sha256(given).digest()
        return sum(hmac.compare_digest(digest, known) for known in self._digests) > 0

    def authorizes(self, header: str) -> bool:
        scheme, _, given = header.partition(" ")
        return self.matches(given.encode(errors="replace")) and scheme.lower() == "bearer"


class Tokens:
    """With no `secret` anyone may call, and with no `admin_secret` any caller may load."""

    def __init__(self, secret: str | None, admin_secret: str | None) -> None:
        self.caller = Token(secret, admin_secret or secret) if secret else None
        self.admin = Token(admin_secret) if admin_secret else None

    def check(self, method: str, metadata: Sequence[tuple[str, str]]) -> None:
        if not (self.caller or self.admin):
            return
        header = str(dict(metadata).get("authorization", ""))
        if self.caller and not self.caller.authorizes(header):
            raise UnauthenticatedError(REFUSAL)
        if self.admin and method in ADMIN_METHODS and not self.admin.authorizes(header):
            raise PermissionDeniedError(ADMIN_REFUSAL)


def resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Resolved once, so that the address that is checked is the one that is listened on."""
    try:
        addresses = [ipaddress.ip_address(found[4][0]) for found in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"cannot resolve the host {host!r}: {error}") from None
    return min(addresses, key=lambda address: address.version)


def peer_of(host: str, port: int, server_port: int) -> str:
    """A name like gRPC's for a caller on another of the server's ports, which follows it after a slash."""
    host = host.removeprefix("::ffff:")
    address = f"ipv6:{quote(f'[{host}]', safe=':')}" if ":" in host else f"ipv4:{host}"
    return f"{address}:{port}/{server_port}"


@lru_cache(1024)
def endpoint_of(peer: str) -> tuple[str, int]:
    """The address and port in gRPC's name for a caller, such as "ipv6:%5B::1%5D:50000"."""
    parts = urlsplit(f"//{unquote(peer).partition(':')[2]}")
    return parts.hostname or "", parts.port or 0


@lru_cache(1024)
def is_local(peer: str) -> bool:
    return peer.startswith(("ipv4:", "ipv6:")) and ipaddress.ip_address(endpoint_of(peer)[0]).is_loopback
