"""/metrics over HTTP."""

import logging
import socket
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from clinfer_server.serving.admission import AdmissionControl, Permit, hang_up
from clinfer_server.serving.auth import Token
from clinfer_server.serving.settings import GREETING_SECONDS
from clinfer_server.serving.tls import Tls

log = logging.getLogger(__name__)

MAX_SCRAPERS = 64
"""Connections at once, each with a thread."""


class MetricsEndpoint(ThreadingWSGIServer):
    request_queue_size = MAX_SCRAPERS

    def __init__(
        self, host: str, port: int, registry: CollectorRegistry, token: Token | None, tls: Tls | None
    ) -> None:
        self._tls = tls
        self._admission = AdmissionControl(MAX_SCRAPERS, "connections to /metrics")
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _QuietHandler)
        app = make_wsgi_app(registry)
        self.set_app(_only_at_metrics(_with_token(app, token) if token else app))
        threading.Thread(target=self.serve_forever, name="clinfer-metrics", daemon=True).start()

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = super().get_request()
        if self._tls:  # the handshake is left to the connection's own thread
            connection = self._tls.https.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        return connection, address

    def finish_request(self, request: Any, client_address: Any) -> None:
        permit = Permit(client_address[0], client_address, partial(hang_up, request))
        self._admission.acquire(permit)
        try:
            super().finish_request(request, client_address)
        finally:
            self._admission.release(permit)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("a scrape failed", exc_info=True)  # it timed out, or did not speak TLS

    def stop(self) -> None:
        self.socket.shutdown(socket.SHUT_RDWR)  # wakes the thread, which would notice only at its next poll
        self.shutdown()
        self.server_close()


class _QuietHandler(WSGIRequestHandler):
    timeout = GREETING_SECONDS

    def log_message(self, format: str, *args: object) -> None:
        """A scrape is not news."""


def _only_at_metrics(app: WSGIApplication) -> WSGIApplication:
    """Prometheus's application answers every path, which a readiness probe would take for health."""

    def routed(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/metrics":
            return app(environ, start_response)
        start_response("404 Not Found", [("Content-Type", "text/plain")])
        return [b"this port has only /metrics; health is on the gRPC port\n"]

    return routed


def _with_token(app: WSGIApplication, token: Token) -> WSGIApplication:
    def authenticated(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if token.authorizes(environ.get("HTTP_AUTHORIZATION", "")):
            return app(environ, start_response)
        start_response("401 Unauthorized", [("WWW-Authenticate", "Bearer")])
        return [b"this server needs the header 'Authorization: Bearer TOKEN'\n"]

    return authenticated
