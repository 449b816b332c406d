"""Where a server listens, whom it lets in, and where its models are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from resource import RLIM_INFINITY, RLIMIT_AS, RLIMIT_DATA, RLIMIT_STACK, getrlimit
from typing import TYPE_CHECKING

from clinfer import defaults

if TYPE_CHECKING:
    from clinfer_server.runtime.memory.regions import NamedMode

_STACK_IF_UNLIMITED = 2 << 20


def _threads_afforded(most: int) -> int:
    """A limit on data or addresses counts whole stacks, and gRPC aborts if they leave it no memory."""
    stack, *limits = (getrlimit(kind)[0] for kind in (RLIMIT_STACK, RLIMIT_DATA, RLIMIT_AS))
    stack = _STACK_IF_UNLIMITED if stack == RLIM_INFINITY else stack
    return min([most, *(max(limit // stack // 4, 8) for limit in limits if limit != RLIM_INFINITY)])


MAX_CALLS = _threads_afforded(1024)
"""Calls in progress in a front end, and connections to the local socket. Each may need a thread."""

MAX_HEALTH_CALLS = MAX_CALLS // 4
"""They need no token, so they are counted apart."""

MAX_CONNECTIONS = 4096
"""To a front end, for each of gRPC and HTTP."""

GREETING_SECONDS = 10
"""How long a new connection may take to shake hands, or to present its token."""


@dataclass(frozen=True)
class ServerSettings:
    host: str = defaults.HOST
    port: int = defaults.PORT
    metrics_port: int = defaults.METRICS_PORT
    http_port: int | None = None
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    workers: int = 0
    """Front ends in processes of their own. With 0, one runs in this process."""
    socket: Path | None = None
    socket_group: str | None = None
    token: str | None = field(default=None, repr=False)
    insecure: bool = False
    named_shm: "NamedMode" = "off"
    drain_seconds: float = defaults.DRAIN_SECONDS
    paths: Sequence[Path] = ()
    named: Mapping[str, Path] = field(default_factory=dict)
    """Model files that are served under another name than their own."""
    config: Path | None = None
    max_batch: int | None = None
    admin_token: str | None = field(default=None, repr=False)
    otlp_endpoint: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
