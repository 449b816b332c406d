"""A workload connection over gRPC: one StreamWorkloads call."""

import secrets
from collections.abc import Callable, Sequence

import grpc

from clinfer.errors import UnsupportedError
from clinfer.remote.segregated_call import Metadata
from clinfer.remote.streams import StreamType
from clinfer.wire import fragments
from clinfer.wire.fields import Buffer
from clinfer.wire.frames import ENQUEUE_WORKLOAD
from clinfer.wire.streams import KEY_METADATA

_METHOD = "/clinfer.v1.Runtime/StreamWorkloads"


class StreamConnection:
    def __init__(
        self,
        stream_type: StreamType,
        channel: grpc.Channel,
        metadata: Metadata,
        on_loss: Callable[[str], object] | None = None,
    ) -> None:
        """`on_loss` is given the stream's key if a request is left unanswered."""
        fragments.keep_freed_memory()
        self._key, self._on_loss = secrets.token_hex(16), on_loss
        metadata = (*metadata, fragments.METADATA, (KEY_METADATA, self._key))
        self._stream = stream_type(channel, _METHOD, metadata)

    def exchange(self, request: Sequence[Buffer], method: int = ENQUEUE_WORKLOAD) -> Buffer:
        if method != ENQUEUE_WORKLOAD:
            raise UnsupportedError("a stream carries only workloads")
        if self._stream.has_ended:
            raise BrokenPipeError("the stream has ended")
        try:
            return self._send_and_receive(request)
        except BaseException:
            self._report_loss()
            raise

    def interrupt(self) -> None:
        self._report_loss()  # now, since whoever cancels may go on before `exchange` has failed
        self._stream.cancel()

    def close(self) -> None:
        self._stream.close()

    def _report_loss(self) -> None:
        if self._on_loss:
            self._on_loss(self._key)

    def _send_and_receive(self, request: Sequence[Buffer]) -> Buffer:
        messages = iter(fragments.cut(request))
        message = next(messages)
        for following in messages:
            self._stream.send(message)
            message = following
        return fragments.join(self._stream.receive(message), iter(self._stream.receive, None))
