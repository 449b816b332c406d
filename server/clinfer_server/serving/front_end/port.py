"""The gRPC port, which a server's front ends share with each other and with no other server."""

import socket
from ipaddress import IPv4Address, IPv6Address


def reserve(host: IPv4Address | IPv6Address, port: int) -> socket.socket:
    """A socket that holds the port and takes no connections. Raises OSError if the port is in use.

    While it is open, only a socket of this user's that asks for SO_REUSEPORT can bind the port, even if no
    front end is alive. The first socket here does not ask, so a second server is refused.
    """
    family = socket.AF_INET6 if host.version == 6 else socket.AF_INET
    both_versions = host.version == 6 and host.is_unspecified  # as gRPC listens
    with socket.create_server((str(host), port), family=family, dualstack_ipv6=both_versions) as first:
        holder = socket.socket(family)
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
