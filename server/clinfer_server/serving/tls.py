"""The server's certificate, for gRPC and for /metrics."""

import ssl
from pathlib import Path
from typing import NamedTuple

import grpc

from clinfer.errors import InvalidArgumentError


class Pem(NamedTuple):
    """The files as they were at the start, so that every front end serves the same, whenever it starts."""

    key: bytes
    certificate: bytes
    client_ca: bytes | None

    def credentials(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials(
            [(self.key, self.certificate)], self.client_ca, require_client_auth=bool(self.client_ca)
        )


class Tls(NamedTuple):
    pem: Pem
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
    pem = Pem(key.read_bytes(), certificate.read_bytes(), client_ca.read_bytes() if client_ca else None)
    return Tls(pem, context)
