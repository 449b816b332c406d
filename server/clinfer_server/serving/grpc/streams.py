"""Streams of workloads: many requests on one call, each with its own reply or error."""

import math
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from time import monotonic
from typing import Protocol

import grpc

from clinfer.errors import Error, InvalidArgumentError
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import fragments, status
from clinfer.wire.fields import Buffer
from clinfer.wire.streams import KEY_METADATA, MAX_KEY_LENGTH
from clinfer_server.backends.cancellation import Cancelled

MAX_IN_FLIGHT = 64
"""Past this, a stream is not read until a reply has gone out."""
_KEPT_KEYS = 16384


def deadline_of(context: grpc.ServicerContext) -> float:
    remaining = context.time_remaining()
    return monotonic() + remaining if remaining < 1e9 else math.inf  # gRPC's "none" is centuries away


def ended(context: grpc.ServicerContext) -> Cancelled:
    return lambda: not context.is_active()


class Handler(Protocol):
    def request_id(self, message: Buffer) -> int:
        """With 0, the request is answered before the next one is read."""

    def handle(
        self, message: Buffer, arrived: float, deadline: float, cancelled: Callable[[], bool], caller: str
    ) -> list[Buffer]: ...


class Streams:
    """The streams that are open."""

    def __init__(self, threads: Executor) -> None:
        fragments.keep_freed_memory()
        self._threads = threads
        self._open: set[WorkloadStream] = set()
        self._cancelled: OrderedDict[str, None] = OrderedDict()
        """The latest keys, for streams that are still on their way."""
        self._lock = threading.Lock()

    def serve(
        self,
        handler: Handler,
        messages: Iterator[bytes],
        context: grpc.ServicerContext,
        send: Callable[[bytes | None], None],
    ) -> None:
        stream = WorkloadStream(handler, context, send)
        with self._lock:
            self._open.add(stream)
            if stream.key in self._cancelled:
                stream.cancel()
        try:
            stream.serve(messages, self._threads)
        finally:
            self._open.remove(stream)

    def cancel(self, keys: Iterable[str]) -> None:
        wanted = dict.fromkeys(keys)
        if not all(0 < len(key) <= MAX_KEY_LENGTH for key in wanted):
            raise InvalidArgumentError(f"a stream's key has 1 to {MAX_KEY_LENGTH} characters")
        with self._lock:
            self._cancelled.update(wanted)
            while len(self._cancelled) > _KEPT_KEYS:
                self._cancelled.popitem(last=False)
        for stream in list(self._open):
            if stream.key in wanted:
                stream.cancel()

    def drain(self) -> None:
        for stream in list(self._open):
            stream.end(grpc.StatusCode.UNAVAILABLE, "the server is stopping")


class WorkloadStream:
    def __init__(
        self, handler: Handler, context: grpc.ServicerContext, send: Callable[[bytes | None], None]
    ) -> None:
        self._handler = handler
        self._context = context
        self._is_cancelled = False
        self._send = send
        self._caller = context.peer()
        self._deadline = deadline_of(context)
        metadata = context.invocation_metadata()
        self._fragmented = fragments.METADATA in metadata
        self.key = next((value for name, value in metadata if name == KEY_METADATA), None)
        self._state = threading.Lock()
        self._answered = threading.Condition(self._state)
        self._unanswered = 0
        self._outbox: deque[list[Buffer]] = deque()
        """Replies to send. The thread that finds it empty drains it, so a stalled caller blocks only one."""
        self._ending = False

    def serve(self, messages: Iterator[bytes], threads: Executor) -> None:
        try:
            for first in messages:
                message, arrived = fragments.join(first, messages), monotonic()
                number = self._handler.request_id(message)
                with self._state:
                    while self._unanswered == MAX_IN_FLIGHT:
                        self._answered.wait()
                    if self._ending:
                        return
                    self._unanswered += 1
                if number:
                    threads.submit(self._answer, message, number, arrived)
                else:
                    self._answer(message, number, arrived)
                del first, message  # an idle stream holds no tensors
        finally:
            with self._state:
                self._answered.wait_for(lambda: not self._unanswered)
        self.end()

    def end(self, code: grpc.StatusCode = grpc.StatusCode.OK, details: str = "") -> None:
        """Take no more requests, and end the call once those that were taken are answered."""
        with self._state:
            if self._ending:
                return
            self._ending = True
            self._context.set_code(code)
            self._context.set_details(details)
            if not self._unanswered:
                self._send(None)

    def cancel(self) -> None:
        self._is_cancelled = True  # gRPC would say so only a moment later
        self._context.cancel()

    def _cancelled(self) -> bool:
        return self._is_cancelled or not self._context.is_active()

    def _answer(self, message: Buffer, number: int, arrived: float) -> None:
        try:
            reply = self._handler.handle(message, arrived, self._deadline, self._cancelled, self._caller)
        except Error as error:
            reply = [pb.WorkloadResponse(id=number, error=status.to_proto(error)).SerializeToString()]
        with self._state:
            self._outbox.append(reply)
            is_sender = len(self._outbox) == 1
        while is_sender:
            self._send_whole(self._outbox[0])
            with self._state:
                self._outbox.popleft()
                self._unanswered -= 1
                self._answered.notify()
                is_sender = bool(self._outbox)
                if self._ending and not self._unanswered:
                    self._send(None)

    def _send_whole(self, reply: list[Buffer]) -> None:
        try:
            for piece in fragments.cut(reply) if self._fragmented else (b"".join(reply),):
                self._send(piece)
        except MemoryError:  # or the caller would wait for this reply for ever
            self._context.cancel()
