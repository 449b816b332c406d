"""Which process is behind a loopback connection.

The protocol has no sessions, and one client may use several connections, as perf_analyzer does.
"""

import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

import psutil

from clinfer_server.serving.auth import endpoint_of

SocketAddress: TypeAlias = tuple[str, int, int]
"""The caller's address and port, and the server's port."""

Caller: TypeAlias = psutil.Process | SocketAddress
"""A connection stands for a process that cannot be seen: another user's, or another container's."""


class _TcpConnection(NamedTuple):
    caller: Caller
    descriptor: Path | None = None
    """Its path in /proc."""
    socket: int = 0
    """The inode that this leads to, which tells the connection from a later one on the same port."""

    def is_current(self) -> bool:
        try:
            return not self.descriptor or self.descriptor.stat().st_ino == self.socket
        except OSError:
            return False


class Callers:
    def __init__(self, grpc_port: int, http_port: int | None = None) -> None:
        self._grpc_port = grpc_port
        self._ports = (grpc_port, http_port)
        self._connections: dict[SocketAddress, _TcpConnection] = {}
        self._scanning = threading.Lock()

    def identify(self, peer: str, *, wait: bool = True) -> Caller:
        """`peer` is gRPC's name for the other end. Only a new connection costs a walk through /proc.

        That is slow, so without `wait` it raises BlockingIOError instead.
        """
        endpoint = (*endpoint_of(peer), int(peer.partition("/")[2] or self._grpc_port))
        known = self._connections.get(endpoint)
        if not (known and known.is_current()):
            if not wait:
                raise BlockingIOError
            with self._scanning:
                # The kernel's list can skip a line while other sockets close, so what is known to hold stays.
                held = {key: c for key, c in self._connections.items() if c.descriptor and c.is_current()}
                self._connections = self._scan() | held
                known = self._connections.setdefault(endpoint, _TcpConnection(endpoint))
        return known.caller

    def is_gone(self, caller: Caller) -> bool:
        """A closed connection is only noticed when the next new one is identified."""
        if not isinstance(caller, psutil.Process):
            return caller not in self._connections
        try:
            return not caller.is_running() or caller.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def _scan(self) -> dict[SocketAddress, _TcpConnection]:
        found = {}
        for each in psutil.net_connections("tcp"):
            if (
                each.status == psutil.CONN_ESTABLISHED
                and each.laddr
                and each.raddr
                and each.raddr.port in self._ports
            ):
                endpoint = (each.laddr.ip.removeprefix("::ffff:"), each.laddr.port, each.raddr.port)
                found[endpoint] = _TcpConnection(endpoint)
                if each.pid:
                    descriptor = Path(f"/proc/{each.pid}/fd/{each.fd}")
                    with suppress(OSError, psutil.NoSuchProcess):
                        socket = descriptor.stat().st_ino
                        found[endpoint] = _TcpConnection(psutil.Process(each.pid), descriptor, socket)
        return found
