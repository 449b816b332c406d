"""The server's certificate, for gRPC and for HTTP."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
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

    def ssl_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with _in_memory(self.certificate) as certificate, _in_memory(self.key) as key:
            context.load_cert_chain(certificate, key, password="")
        if self.client_ca is not None:
            with _in_memory(self.client_ca) as client_ca:
                context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        return context


def load_tls(certificate: Path | None, key: Path | None, client_ca: Path | None) -> Pem | None:
    """With `client_ca`, a caller needs a certificate that it signed."""
    if not (certificate or key or client_ca):
        return None
    if not (certificate and key):
        raise InvalidArgumentError("TLS needs both --tls-cert and --tls-key")
    try:
        pem = Pem(key.read_bytes(), certificate.read_bytes(), client_ca.read_bytes() if client_ca else None)
        pem.ssl_context()  # gRPC would only say that it cannot listen
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot set up TLS: expected PEM certificates and the unencrypted key of {certificate} ({error})"
        ) from None
    return pem


@contextmanager
def _in_memory(content: bytes) -> Iterator[str]:
    """A path to it, since `ssl` reads keys only from files."""
    with os.fdopen(os.memfd_create("pem"), "wb", buffering=0) as file:
        file.write(content)
        yield f"/proc/self/fd/{file.fileno()}"
