"""Where a server listens, and whom it lets in."""

from dataclasses import dataclass, field
from pathlib import Path

from clinfer_server.runtime.regions import NamedMode

MAX_CONNECTIONS = 1024
"""Calls in progress over gRPC, and connections to the local socket. Each has a thread."""


@dataclass(frozen=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8001
    metrics_port: int = 8002
    socket: Path | None = None
    socket_group: str | None = None
    token: str | None = field(default=None, repr=False)
    insecure: bool = False
    named_shm: NamedMode = "off"
    drain_seconds: float = 25.0
