"""A gRPC stream that the calling thread drives, through grpcio's private `segregated_call`.

grpcio's public streams pass each request to a sending thread and each reply from a receiving thread, which
nearly doubles a small round trip. Its blocking unary calls do without them, through a segregated call: one
with a completion queue of its own. No other module uses that private layer.
"""

import threading
import time
import weakref
from importlib import import_module
from typing import Any, TypeAlias

import grpc

Metadata: TypeAlias = tuple[tuple[str, str], ...]

_NO_FLAGS = 0


class SegregatedStream:
    def __init__(
        self, channel: grpc.Channel, method: str, metadata: Metadata, timeout: float | None = None
    ) -> None:
        core = self._core = import_module("grpc._cython.cygrpc")
        # Each batch of operations ends in one event, which carries the batch's tag.
        batches = (
            ((core.SendInitialMetadataOperation(metadata, _NO_FLAGS),), "opened"),
            ((core.ReceiveInitialMetadataOperation(_NO_FLAGS),), "accepted"),
            ((core.ReceiveStatusOnClientOperation(_NO_FLAGS),), "ended"),
        )
        self._due = {tag for _, tag in batches}
        self._is_cancelled = False
        deadline = None if timeout is None else time.time() + timeout
        self._call = channel._channel.segregated_call(  # type: ignore[attr-defined]
            _NO_FLAGS, method.encode(), None, deadline, metadata, None, batches, core.build_census_context()
        )
        self._close = weakref.finalize(self, _end, self._call, self._due, core.StatusCode.cancelled)
        self._close.atexit = False

    @property
    def has_ended(self) -> bool:
        return self._is_cancelled or "ended" not in self._due

    def send(self, message: bytes) -> None:
        self._operate(self._core.SendMessageOperation(message, _NO_FLAGS))

    def receive(self, after_sending: bytes | None = None) -> bytes:
        receive = self._core.ReceiveMessageOperation(_NO_FLAGS)
        if after_sending is None:
            self._operate(receive)
        else:
            self._operate(self._core.SendMessageOperation(after_sending, _NO_FLAGS), receive)
        message: bytes | None = receive.message()
        if message is None:
            raise ConnectionResetError("the stream ended before the reply")
        return message

    def cancel(self) -> None:
        self._is_cancelled = True
        self._call.cancel(self._core.StatusCode.cancelled, "")

    def close(self) -> None:
        self._close()

    def _operate(self, *operations: object) -> None:
        if "ended" not in self._due or not self._call.operate(operations, "done"):
            raise ConnectionResetError("the stream ended in the middle of a request")
        self._due.add("done")
        while "done" in self._due:
            _take_event(self._call, self._due)
            # A send that is stuck in the network stays due even after the call is cancelled.
            if self._is_cancelled and "ended" not in self._due:
                raise ConnectionAbortedError("the stream was interrupted")


def _take_event(call: Any, due: set[str]) -> None:
    try:
        due.remove(call.next_event().tag)
    except BaseException:  # after Ctrl-C, grpcio has freed the call, and it must not be asked again
        due.clear()
        raise


def _end(call: Any, due: set[str], cancelled: object) -> None:
    """A call is freed when its last event has been taken."""

    def take_the_rest() -> None:
        while due:
            _take_event(call, due)

    call.cancel(cancelled, "")
    if due & {"opened", "done"}:  # sends, which may be stuck
        threading.Thread(target=take_the_rest, name="clinfer-stream-end", daemon=True).start()
    else:
        take_the_rest()
