"""Bidirectional gRPC streams of bytes: on grpcio's private layer if that works, else on its public API."""

import logging
import threading
import weakref
from collections.abc import Callable
from contextlib import closing
from queue import SimpleQueue
from typing import Protocol, TypeAlias

import grpc

from clinfer.remote.segregated_call import Metadata, SegregatedStream
from clinfer.v1 import runtime_pb2 as pb

log = logging.getLogger(__name__)


class Stream(Protocol):
    """Sending and receiving raise ConnectionError once the call has ended."""

    @property
    def has_ended(self) -> bool: ...

    def send(self, message: bytes) -> None: ...

    def receive(self, after_sending: bytes | None = None) -> bytes:
        """The next reply. A message given here is sent in the same batch of operations, which is quicker."""

    def cancel(self) -> None:
        """From any thread."""

    def close(self) -> None: ...


StreamType: TypeAlias = Callable[[grpc.Channel, str, Metadata], Stream]


class PublicStream:
    def __init__(self, channel: grpc.Channel, method: str, metadata: Metadata) -> None:
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        start: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(method)
        self._call = start(iter(self._outbox.get, None), metadata=metadata)
        weakref.finalize(self, self._outbox.put, None)  # ends grpcio's sending thread

    @property
    def has_ended(self) -> bool:
        return not self._call.is_active()

    def send(self, message: bytes) -> None:
        self._outbox.put(message)

    def receive(self, after_sending: bytes | None = None) -> bytes:
        if after_sending is not None:
            self.send(after_sending)
        try:
            reply: bytes = next(self._call)
        except (grpc.RpcError, StopIteration):
            raise ConnectionResetError("the stream ended before the reply") from None
        return reply

    def cancel(self) -> None:
        self._call.cancel()
        self._outbox.put(None)

    close = cancel


_chosen: StreamType | None = None
_choosing = threading.Lock()


def stream_type(
    channel: grpc.Channel, metadata: Metadata, timeout: float, check_server: Callable[[], object]
) -> StreamType:
    """Chosen once for the process, by one call whose answer is known.

    `check_server` raises if the server does not answer a public call, and then nothing is concluded.
    """
    global _chosen
    if _chosen:
        return _chosen
    if failure := _private_layer_failure(channel, metadata, timeout):
        check_server()
    with _choosing:
        if failure and not _chosen:
            log.warning(
                "small requests over gRPC will be slower: segregated_call of grpcio %s does not work (%s), "
                "so its public streams are used",
                grpc.__version__,
                failure,
            )
        _chosen = _chosen or (PublicStream if failure else SegregatedStream)
        return _chosen


def _private_layer_failure(channel: grpc.Channel, metadata: Metadata, timeout: float) -> str | None:
    try:
        method = "/clinfer.v1.Runtime/GetServerInfo"
        with closing(SegregatedStream(channel, method, metadata, timeout)) as stream:
            reply = stream.receive(after_sending=pb.GetServerInfoRequest().SerializeToString())
        return None if pb.ServerInfo.FromString(reply).instance else "it gave a wrong reply"
    except Exception as error:  # a private interface may change in any way
        return repr(error)
