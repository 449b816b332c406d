"""An aiohttp server on a port, with TLS, a limit on connections, and draining.

Threads take turns at its event loop, as at gRPC's, so the thread that read a request can run it.
"""

import asyncio
import logging
import socket
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from clinfer.errors import Error
from clinfer_server.serving.admission import AdmissionControl, Permit, hang_up
from clinfer_server.serving.auth import peer_of
from clinfer_server.serving.leader_followers import Job, LeaderFollowers
from clinfer_server.serving.settings import GREETING_SECONDS
from clinfer_server.serving.tls import Pem

log = logging.getLogger(__name__)

Handle: TypeAlias = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_ACCEPT_RETRY_SECONDS = 0.1


class Connection(web.RequestHandler):
    """A request's `protocol`."""

    def __init__(
        self, server: web.Server, sock: socket.socket, peer: str, on_closed: "Callable[[Connection], None]"
    ) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(server, loop=loop, access_log=None)  # type: ignore[arg-type]
        self.peer = peer
        self.permit = Permit(peer.rpartition(":")[0], peer, partial(hang_up, sock))
        self.is_draining = False
        self._socket, self._on_closed = sock, on_closed
        self._greeting = loop.call_later(GREETING_SECONDS, self.permit.end)
        self._is_busy = False

    def begin_request(self) -> None:
        self._greeting.cancel()
        self._is_busy = True

    def end_request(self) -> None:
        """Once the reply has been written."""
        self._is_busy = False
        self.permit.last_active = monotonic()
        if self.is_draining:
            self.drain()

    def drain(self) -> None:
        """Close it after any request in progress. Closing the transport would wait for a TLS peer."""
        self.is_draining = True
        if not self._is_busy:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._end()

    def give_up(self) -> None:
        """For one that was never made. Its descriptor may be the loop's to close, so it is only shut down."""
        self.permit.end()
        self._end()

    def _end(self) -> None:
        self._greeting.cancel()
        self._on_closed(self)

    def log_exception(self, *args: Any, **kw: Any) -> None:
        """Anyone can send what is not HTTP, so that is no news."""
        is_callers = isinstance(kw.get("exc_info"), HttpProcessingError | web.RequestPayloadError | Error)
        log.log(logging.DEBUG if is_callers else logging.ERROR, *args, **kw)


class Listener:
    def __init__(self, sock: socket.socket, pem: Pem | None, max_connections: int, name: str) -> None:
        """`sock` listens already. `name` is for the threads."""
        self._socket = sock
        self._port = sock.getsockname()[1]
        self._tls = pem.ssl_context() if pem else None
        self._admission = AdmissionControl(max_connections, "HTTP connections")
        self._loop = uvloop.new_event_loop()
        self._threads = LeaderFollowers(self._loop.run_forever, name)
        self._connections: dict[Connection, asyncio.Task[None]] = {}
        """Each with the task that sets it up, to which the loop keeps no strong reference."""
        self._is_accepting = True
        self.stopped = threading.Event()
        """After `stop`, it is set once the last connection has closed."""

    def start(self, handle: Handle) -> None:
        self._socket.setblocking(False)
        self._accepting = self._loop.create_task(self._accept(handle))
        self._threads.start()

    def run_blocking(self, job: Job, expected_seconds: float) -> None:
        """For a handler that has work which may wait."""
        self._threads.run_blocking(job, expected_seconds)
        self._loop.stop()

    def stop(self) -> None:
        """Take no more connections, and close each once its request has been answered."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # at once, so that a successor can have the port
        self._loop.call_soon_threadsafe(self._drain)

    def cancel_calls(self) -> None:
        for connection in self._connections.copy():
            connection.permit.end()

    async def _accept(self, handle: Handle) -> None:
        """asyncio's own server would not show a connection until its TLS handshake was over."""
        server = web.Server(handle, handler_cancellation=True)
        with self._socket:
            while True:
                try:
                    sock, address = await self._loop.sock_accept(self._socket)
                except OSError as error:  # such as a lack of descriptors
                    log.debug("cannot accept a connection: %s", error)
                    await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                    continue
                peer = peer_of(address[0], address[1], self._port)
                connection = Connection(server, sock, peer, self._forget)
                self._connections[connection] = self._loop.create_task(self._open(connection, sock))

    async def _open(self, connection: Connection, sock: socket.socket) -> None:
        try:
            self._admission.acquire(connection.permit)
            await self._loop.connect_accepted_socket(lambda: connection, sock, ssl=self._tls)
        except (Error, OSError) as error:
            log.debug("a connection from %s failed: %s", connection.peer, error)
            connection.give_up()

    def _forget(self, connection: Connection) -> None:
        self._admission.release(connection.permit)
        self._connections.pop(connection, None)
        self._end_if_drained()

    def _drain(self) -> None:
        self._is_accepting = False
        self._accepting.cancel()
        for connection in self._connections:
            connection.drain()
        self._end_if_drained()

    def _end_if_drained(self) -> None:
        if not (self._is_accepting or self._connections):
            self._threads.stop()
            self._loop.stop()
            self.stopped.set()
