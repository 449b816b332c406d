"""An HTTP request as a `ServerCall`, so that what serves gRPC's calls serves it too."""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, cast

from aiohttp import web

from clinfer.errors import Error, InvalidArgumentError, ResourceExhaustedError
from clinfer.wire.alignment import ALIGNMENT, LARGE_BYTES, aligned_bytes
from clinfer.wire.fields import Buffer
from clinfer_server.serving.grpc.call import ServerCall
from clinfer_server.serving.grpc.held_bytes import HeldBytes
from clinfer_server.serving.http.listener import Connection

_EVICTED = "the server has its limit of calls in progress, and ended this one for a newcomer"


class TooLargeError(ResourceExhaustedError):
    """A request that would be refused however often it was sent."""


class HttpCall(ServerCall):
    """It lasts until its reply is written. Only `finish` and `cancel` may be used off the event loop."""

    def __init__(self, request: web.BaseRequest) -> None:
        self.request = request
        self.connection = cast(Connection, request.protocol)
        super().__init__("", self.connection.peer, cast(Any, request.headers.items()))
        self.is_writing = False
        """Whether the reply is on its way to the caller."""
        self._loop = asyncio.get_running_loop()
        self._cancellation: Error | None = None
        self.message: Buffer = b""
        """What `receive` gives."""
        self._outcome: asyncio.Future[Sequence[Buffer] | Error] = self._loop.create_future()

    async def read_body(self, limit: int, held: HeldBytes, advice: str = "", aligned_at: int = 0) -> None:
        """Into `message`, decompressed. A CPU device can use a tensor at `aligned_at` in place."""
        request, content = self.request, self.request.content
        declared, size = request.content_length or 0, 0
        if declared > limit:
            raise _too_large(limit, advice)
        is_plain = declared > 0 and "Content-Encoding" not in request.headers
        if is_plain and content.is_eof() and declared < LARGE_BYTES:
            self.message = content.read_nowait()
            return
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        padding = -aligned_at % ALIGNMENT
        body: Any = aligned_bytes(padding + declared)[padding:].data if is_plain else bytearray()
        try:
            while chunk := await content.readany():
                if size + len(chunk) > limit:
                    raise _too_large(limit, advice)
                body[size : size + len(chunk)] = chunk
                size += len(chunk)
                held.add(self, len(chunk))
                self.touch()
        except web.RequestPayloadError:
            raise InvalidArgumentError(
                "the body is not encoded as its Content-Encoding or Transfer-Encoding says"
            ) from None
        finally:
            held.add(self, -size)
        self.message = memoryview(body)[:size]

    async def reply(self) -> Sequence[Buffer]:
        """The pieces that the call was finished with. It raises a failure."""
        outcome = await self._outcome
        outcome = self._cancellation or outcome  # a reply that counts against no limit is not kept
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    def touch(self) -> None:
        self.connection.permit.last_active = monotonic()

    def receive(self, on_message: Callable[[bytes | None], object]) -> None:
        message, self.message = self.message, b""
        on_message(cast(bytes, message))

    def send(self, message: bytes, on_sent: Callable[[], object]) -> None:
        raise AssertionError("no method with a stream of replies has a route")

    def finish(self, outcome: bytes | Error | None = None) -> None:
        self._loop.call_soon_threadsafe(
            self._settle, outcome if isinstance(outcome, Error) else [outcome or b""]
        )

    def finish_with(self, pieces: Sequence[Buffer]) -> None:
        self._loop.call_soon_threadsafe(self._settle, pieces)

    def cancel(self, error: Error | None = None) -> None:
        self._cancellation = error or ResourceExhaustedError(_EVICTED)
        self.mark_ended()
        self._loop.call_soon_threadsafe(self._interrupt, self._cancellation)

    def _settle(self, outcome: Sequence[Buffer] | Error) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    def _interrupt(self, error: Error) -> None:
        """The caller is told why, unless the reply has begun."""
        if self.is_writing:
            self.connection.permit.end()
        elif not self.request.content.is_eof():
            self.request.content.set_exception(error)
        self._settle(error)


def _too_large(limit: int, advice: str) -> TooLargeError:
    return TooLargeError(f"this request's body may have {limit:,} bytes{advice}")
