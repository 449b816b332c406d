"""A lane over gRPC: one StreamWorkloads call.

grpcio's public streams pass each request to a sending thread and each reply from a receiving thread, which
nearly doubles a small round trip. Its blocking unary calls do without them, through a "segregated call"
that the calling thread drives. This file, and no other, uses that private layer for a stream.
"""

import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import grpc

from clinfer.errors import UnsupportedError
from clinfer.wire import fragments
from clinfer.wire.fields import Buffer
from clinfer.wire.frames import ENQUEUE_WORKLOAD
from clinfer.wire.streams import KEY_METADATA

core: Any = import_module("grpc._cython.cygrpc")

_METHOD = b"/clinfer.v1.Runtime/StreamWorkloads"
_NO_FLAGS = 0


class StreamLane:
    def __init__(
        self,
        channel: grpc.Channel,
        metadata: tuple[tuple[str, str], ...],
        on_loss: Callable[[str], object] | None = None,
    ) -> None:
        """`on_loss` is given the stream's key if a request is left unanswered."""
        fragments.keep_freed_memory()
        self._key, self._on_loss = secrets.token_hex(16), on_loss
        metadata = (*metadata, fragments.METADATA, (KEY_METADATA, self._key))
        # Each batch of operations ends in one event, which carries the batch's tag.
        batches = (
            ((core.SendInitialMetadataOperation(metadata, _NO_FLAGS),), "opened"),
            ((core.ReceiveInitialMetadataOperation(_NO_FLAGS),), "accepted"),
            ((core.ReceiveStatusOnClientOperation(_NO_FLAGS),), "ended"),
        )
        self._due = {tag for _, tag in batches}
        self._interrupted = False
        self._call = channel._channel.segregated_call(  # type: ignore[attr-defined]
            _NO_FLAGS, _METHOD, None, None, metadata, None, batches, core.build_census_context()
        )
        self._close = weakref.finalize(self, _end, self._call, self._due)
        self._close.atexit = False

    def exchange(self, request: Sequence[Buffer], method: int = ENQUEUE_WORKLOAD) -> Buffer:
        if method != ENQUEUE_WORKLOAD:
            raise UnsupportedError("a stream carries only workloads")
        if self._interrupted or "ended" not in self._due:
            raise BrokenPipeError("the stream has ended")
        try:
            return self._send_and_receive(request)
        except BaseException:
            self._report_loss()
            raise

    def interrupt(self) -> None:
        self._report_loss()  # now, since whoever cancels may go on before `exchange` has failed
        self._interrupted = True
        self._call.cancel(core.StatusCode.cancelled, "")

    def close(self) -> None:
        self._close()

    def _report_loss(self) -> None:
        if self._on_loss:
            self._on_loss(self._key)

    def _send_and_receive(self, request: Sequence[Buffer]) -> Buffer:
        messages = iter(fragments.cut(request))
        message = next(messages)
        for following in messages:
            self._operate(core.SendMessageOperation(message, _NO_FLAGS))
            message = following
        first = self._receive(core.SendMessageOperation(message, _NO_FLAGS))
        return fragments.join(first, iter(self._receive, None))

    def _receive(self, *alongside: object) -> bytes:
        receive = core.ReceiveMessageOperation(_NO_FLAGS)
        self._operate(*alongside, receive)
        message: bytes | None = receive.message()
        if message is None:
            raise ConnectionResetError("the stream ended before the reply")
        return message

    def _operate(self, *operations: object) -> None:
        if "ended" not in self._due or not self._call.operate(operations, "done"):
            raise ConnectionResetError("the stream ended in the middle of a request")
        self._due.add("done")
        while "done" in self._due:
            _take_event(self._call, self._due)
            # A send that is stuck in the network stays due even after the call is cancelled.
            if self._interrupted and "ended" not in self._due:
                raise ConnectionAbortedError("the stream was interrupted")


def _take_event(call: Any, due: set[str]) -> None:
    try:
        due.remove(call.next_event().tag)
    except BaseException:  # after Ctrl-C, grpcio has freed the call, and it must not be asked again
        due.clear()
        raise


def _end(call: Any, due: set[str]) -> None:
    """A call is freed when its last event has been taken."""

    def take_the_rest() -> None:
        while due:
            _take_event(call, due)

    call.cancel(core.StatusCode.cancelled, "")
    if due & {"opened", "done"}:  # sends, which may be stuck
        threading.Thread(target=take_the_rest, name="clinfer-stream-end", daemon=True).start()
    else:
        take_the_rest()
