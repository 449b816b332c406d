"""What keeps a web page from using a server that its visitor's browser can reach."""

import ipaddress
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from clinfer.errors import InvalidArgumentError, PermissionDeniedError

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+")
_PORT = re.compile(r":\d*$")


@dataclass(frozen=True)
class BrowserPolicy:
    hosts: frozenset[str] | None = None
    """The names by which the server may be called, besides addresses and localhost. None allows any."""
    origins: frozenset[str] = frozenset()
    """The pages that may call it. "*" is all of them."""

    def __post_init__(self) -> None:
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise InvalidArgumentError(
                    f"--allow-origin takes a scheme and a host with no path, such as http://localhost:3000, "
                    f"or *; got {origin!r}"
                )

    def check_host(self, headers: Mapping[str, str]) -> None:
        """A page whose own name has been made to resolve to this machine still sends that name."""
        if self.hosts is not None and not _is_allowed(host := headers.get("Host", "localhost"), self.hosts):
            raise PermissionDeniedError(
                f"this server does not answer to the name {host[:200]!r}; "
                "call it as localhost, or start it with --allow-host"
            )

    def check_origin(self, headers: Mapping[str, str]) -> str | None:
        """The origin, if the request has one. An image or a script is fetched with none, but says so."""
        origin = headers.get("Origin")
        if origin is None:
            if headers.get("Sec-Fetch-Mode") == "no-cors" and headers.get("Sec-Fetch-Site") != "same-origin":
                raise PermissionDeniedError("a web page must call this server with CORS")
        elif self.origins.isdisjoint(("*", origin)):
            raise PermissionDeniedError(
                f"pages of {origin[:200]!r} may not call this server; start it with --allow-origin"
            )
        return origin


def name_of(host: str) -> str:
    return _PORT.sub("", host).lower().removesuffix(".")


@lru_cache(256)
def _is_allowed(host: str, names: frozenset[str]) -> bool:
    name = name_of(host)
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name.strip("[]")))
    return name in names or name.rpartition(".")[2] == "localhost"
