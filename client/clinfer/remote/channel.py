"""A gRPC channel to a server. It is apart from the rest of the client, so a health check needs no NumPy."""

import re

import grpc

from clinfer.defaults import ADDRESS
from clinfer.errors import InvalidArgumentError
from clinfer.remote.tls import tls_from_environment
from clinfer.wire.fields import MAX_MESSAGE_BYTES

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    # Otherwise a new client inherits the back-off of an earlier one that found no server.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # gRPC would keep a copy of every request in case it retries. The pool retries by itself.
    ("grpc.enable_retries", 0),
    # A request must not wait for ever on a machine that has vanished. Any gRPC server allows this pace.
    ("grpc.keepalive_time_ms", 330_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def open_channel(address: str, tls: grpc.ChannelCredentials | None = None) -> grpc.Channel:
    if not isinstance(address, str) or re.match(r"(http|grpc)s?://", address):
        raise InvalidArgumentError(f"an address is a host and a port, as in {ADDRESS!r}; got {address!r}")
    if tls := tls or tls_from_environment():
        return grpc.secure_channel(address, tls, _CHANNEL_OPTIONS)
    return grpc.insecure_channel(address, _CHANNEL_OPTIONS)
