"""An HTTP request as a `ServerCall`, so that what serves gRPC's calls serves it too."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import cast

from aiohttp import web

from clinfer.errors import Error, InvalidArgumentError, ResourceExhaustedError
from clinfer_server.serving.grpc.call import ServerCall
from clinfer_server.serving.grpc.held_bytes import HeldBytes
from clinfer_server.serving.http.listener import Connection

_EVICTED = "the server has its limit of calls in progress, and ended this one for a newcomer"


class TooLargeError(ResourceExhaustedError):
    """A request that would be refused however often it was sent."""


class HttpCall(ServerCall):
    """It lasts until its reply is written. Only `finish` and `cancel` may be used off the event loop."""

    def __init__(self, request: web.Request) -> None:
        self.request = request
        self.connection = cast(Connection, request.protocol)
        super().__init__("", self.connection.peer)
        self.is_writing = False
        """Whether the reply is on its way to the caller."""
        self._loop = asyncio.get_running_loop()
        self._message = b""
        self._outcome: asyncio.Future[bytes | Error | None] = self._loop.create_future()

    async def read_body(self, limit: int, held: HeldBytes, advice: str = "") -> bytes:
        """Decompressed. It counts as held while it arrives."""
        request, body, size = self.request, b"", 0
        try:
            while max(size, request.content_length or 0) <= limit:
                if request.content.at_eof() or not (chunk := await request.content.readany()):
                    return body
                size += len(chunk)
                if not body and request.content.at_eof():
                    body = chunk
                    continue
                body = body or cast(bytes, bytearray())
                body += chunk
                held.add(self, len(chunk))
                self.touch()
        except web.RequestPayloadError:
            raise InvalidArgumentError(
                "the body is not encoded as its Content-Encoding or Transfer-Encoding says"
            ) from None
        finally:
            if isinstance(body, bytearray):
                held.add(self, -len(body))
        raise TooLargeError(f"this request's body may have {limit:,} bytes{advice}")

    async def exchange(self, message: bytes, serve: "Callable[[HttpCall], object]") -> bytes:
        """The reply that `serve` gives to the message. It raises a failure."""
        self._message = message
        del message  # so that it is freed once its tensors have been used
        serve(self)
        outcome = await self._outcome
        if isinstance(outcome, Error):
            raise outcome
        return outcome or b""

    def touch(self) -> None:
        super().touch()
        self.connection.permit.last_active = monotonic()

    def receive(self, on_message: Callable[[bytes | None], object]) -> None:
        message, self._message = self._message, b""
        on_message(message)

    def send(self, message: bytes, on_sent: Callable[[], object]) -> None:
        raise AssertionError("no method with a stream of replies has a route")

    def finish(self, outcome: bytes | Error | None = None) -> None:
        self._loop.call_soon_threadsafe(self._settle, outcome)

    def cancel(self, error: Error | None = None) -> None:
        self.mark_ended()
        self._loop.call_soon_threadsafe(self._interrupt, error or ResourceExhaustedError(_EVICTED))

    def _settle(self, outcome: bytes | Error | None) -> None:
        with suppress(asyncio.InvalidStateError):  # it was cancelled
            self._outcome.set_result(outcome)

    def _interrupt(self, error: Error) -> None:
        """The caller is told why, unless the reply has begun."""
        if self.is_writing:
            self.connection.permit.end()
        elif not self.request.content.is_eof():
            self.request.content.set_exception(error)
        self._settle(error)
