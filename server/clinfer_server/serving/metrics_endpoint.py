"""/metrics over HTTP."""

import socket
import threading
from collections.abc import Iterable
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from clinfer_server.serving.access import Token


class MetricsEndpoint(ThreadingWSGIServer):
    def __init__(self, host: str, port: int, registry: CollectorRegistry, token: Token | None) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _QuietHandler)
        app = make_wsgi_app(registry)
        self.set_app(_guarded(app, token) if token else app)
        threading.Thread(target=self.serve_forever, name="clinfer-metrics", daemon=True).start()

    def stop(self) -> None:
        self.socket.shutdown(socket.SHUT_RDWR)  # wakes the thread, which would notice only at its next poll
        self.shutdown()
        self.server_close()


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: object) -> None:
        """A scrape is not news."""


def _guarded(app: WSGIApplication, token: Token) -> WSGIApplication:
    def guarded(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if token.authorizes(environ.get("HTTP_AUTHORIZATION", "")):
            return app(environ, start_response)
        start_response("401 Unauthorized", [("WWW-Authenticate", "Bearer")])
        return [b"this server needs the header 'Authorization: Bearer TOKEN'\n"]

    return guarded
