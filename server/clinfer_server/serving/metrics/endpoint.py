"""/metrics over HTTP."""

import socket
from typing import cast

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.aiohttp import make_aiohttp_handler

from clinfer.errors import PermissionDeniedError
from clinfer_server.serving.auth import HTTP_REFUSAL, Token
from clinfer_server.serving.http.browsers import BrowserPolicy
from clinfer_server.serving.http.listener import Connection, Listener
from clinfer_server.serving.tls import Pem

MAX_SCRAPERS = 64
"""Connections at once."""


def serve_metrics(
    sock: socket.socket,
    registry: CollectorRegistry,
    token: Token | None,
    pem: Pem | None,
    browsers: BrowserPolicy,
) -> Listener:
    scrape = make_aiohttp_handler(registry)

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(Connection, request.protocol)
        connection.begin_request()
        try:
            browsers.check_host(request.headers)
            if request.path != "/metrics":  # a readiness probe would take any answer for health
                raise web.HTTPNotFound(text="this port has only /metrics\n")
            if token and not token.authorizes(request.headers.get("Authorization", "")):
                raise web.HTTPUnauthorized(headers={"WWW-Authenticate": "Bearer"}, text=f"{HTTP_REFUSAL}\n")
            return await scrape(cast(web.Request, request))
        except PermissionDeniedError as error:
            raise web.HTTPForbidden(text=f"{error}\n") from None
        finally:
            connection.end_request()

    listener = Listener(sock, pem, MAX_SCRAPERS, "clinfer-metrics")
    listener.start(handle)
    return listener
