"""A port that a server's front ends share with each other and with no other server."""

import socket
from ipaddress import IPv4Address, IPv6Address
from typing import TypeAlias

Host: TypeAlias = IPv4Address | IPv6Address


def listen(host: Host, port: int, *, is_shared: bool = False) -> socket.socket:
    """As gRPC listens: "::" takes IPv4 too. Raises OSError if the port is in use."""
    return socket.create_server(
        (str(host), port),
        family=socket.AF_INET6 if host.version == 6 else socket.AF_INET,
        backlog=socket.SOMAXCONN,
        reuse_port=is_shared,
        dualstack_ipv6=host.version == 6 and host.is_unspecified,
    )


def reserve(host: Host, port: int) -> socket.socket:
    """A socket that holds the port and takes no connections. Raises OSError if the port is in use.

    While it is open, only a socket of this user's that asks for SO_REUSEPORT can bind the port, even if no
    front end is alive. The first socket here does not ask, so a second server is refused.
    """
    with listen(host, port) as first:
        holder = socket.socket(first.family)
        try:
            for each in (first, holder):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # an earlier server's may linger
            holder.bind(first.getsockname())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        except OSError:
            holder.close()
            raise
    return holder
