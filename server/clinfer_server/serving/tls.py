"""The server's certificate, for gRPC and for /metrics."""

import ssl
from pathlib import Path
from typing import NamedTuple

import grpc

from clinfer.errors import InvalidArgumentError


class Tls(NamedTuple):
    grpc: grpc.ServerCredentials
    https: ssl.SSLContext


def load_tls(certificate: Path | None, key: Path | None, client_ca: Path | None) -> Tls | None:
    """With `client_ca`, a caller needs a certificate that it signed."""
    if not (certificate or key or client_ca):
        return None
    if not (certificate and key):
        raise InvalidArgumentError("TLS needs both --tls-cert and --tls-key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")  # gRPC would only say that it cannot listen
        if client_ca:
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot set up TLS: expected PEM certificates and the unencrypted key of {certificate} ({error})"
        ) from None
    credentials = grpc.ssl_server_credentials(
        [(key.read_bytes(), certificate.read_bytes())],
        root_certificates=client_ca.read_bytes() if client_ca else None,
        require_client_auth=bool(client_ca),
    )
    return Tls(credentials, context)
