"""A gRPC call as the server sees it. None of its operations waits: each has a completion."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from time import monotonic

from clinfer.errors import Error, InvalidArgumentError
from clinfer.wire.fields import Buffer
from clinfer_server.serving.admission import Permit


class ServerCall(ABC):
    """One `receive` and one `send` may be in progress. Once the call ends, they may never complete."""

    def __init__(
        self, method: str, peer: str, metadata: Sequence[tuple[str, str]] = (), deadline: float = math.inf
    ) -> None:
        self.method = method
        """As in "/package.Service/Method"."""
        self.peer = peer
        """gRPC's name for the connection, such as "ipv4:127.0.0.1:50000"."""
        self.metadata = metadata
        self.deadline = deadline
        """By `time.monotonic`."""
        self.permit: Permit | None = None
        """From its admission to its end."""
        self._ended = False
        self._on_end: list[Callable[[], object]] = []

    @abstractmethod
    def receive(self, on_message: Callable[[bytes | None], object]) -> None:
        """None stands for the end of the requests."""

    @abstractmethod
    def send(self, message: bytes, on_sent: Callable[[], object]) -> None: ...

    @abstractmethod
    def finish(self, outcome: bytes | Error | None = None) -> None:
        """Send the status: an error, or OK after any last reply. Nothing may be sent after it."""

    @abstractmethod
    def cancel(self, error: Error | None = None) -> None:
        """End the call now, whatever is in progress."""

    def finish_with(self, pieces: Sequence[Buffer]) -> None:
        """`finish` with a reply in pieces, which must not change until the call ends."""
        self.finish(b"".join(pieces))

    def touch(self) -> None:
        """Say that the caller has sent something: admission control evicts what is silent longest."""
        if permit := self.permit:
            permit.last_active = monotonic()

    def has_ended(self) -> bool:
        """Whether it was cancelled, or its status has gone out."""
        return self._ended

    def on_end(self, callback: Callable[[], object]) -> None:
        """It is called once: at once, if the call has ended."""
        self._on_end.append(callback)
        if self._ended:
            self.mark_ended()

    def mark_ended(self) -> None:
        self._ended, self.permit = True, None
        while self._on_end:
            try:
                callback = self._on_end.pop()
            except IndexError:  # another thread took the last
                return
            callback()


def no_request(call: ServerCall) -> Error:
    return InvalidArgumentError(f"{call.method.rpartition('/')[2]} takes one request, got none")


def deadline_in(seconds: float) -> float:
    return monotonic() + seconds if seconds < 1e9 else math.inf  # gRPC's "none" is centuries away
