"""The methods that run workloads, in any protocol: what unary calls and streams share, and the unary call."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Protocol, TypeAlias

from clinfer.errors import Error
from clinfer.wire.fields import Buffer
from clinfer_server.serving.failures import public
from clinfer_server.serving.grpc.call import ServerCall, no_request
from clinfer_server.serving.grpc.held_bytes import HeldBytes
from clinfer_server.serving.leader_followers import Job
from clinfer_server.serving.workload import Origin, Result, Submitter, Workload

if TYPE_CHECKING:
    from clinfer_server.runtime import RunSlot

_SLOW_BYTES = 1 << 20
"""A longer message may take so long to read that the other calls should not wait for it."""


class UnaryHead(Protocol):
    """What is kept of a request in order to answer it."""

    def reply(self, result: Result) -> list[Buffer]: ...


class Head(UnaryHead, Protocol):
    """The same, on a stream."""

    @property
    def overlaps(self) -> bool:
        """Whether a stream may read the next request before this one is answered."""

    def streamed(self, outcome: Result | Error) -> list[Buffer]:
        """The reply on a stream. If this raises, the stream ends."""


Read: TypeAlias = Callable[[Buffer], tuple[Workload, Head]]
"""It raises nothing: a faulty message gives a workload with an error."""
ReadUnary: TypeAlias = Callable[[Buffer], tuple[Workload, UnaryHead]]


@dataclass(frozen=True)
class Workloads:
    submitter: Submitter
    held: HeldBytes
    run_blocking: Callable[[Job, float], None]
    """Takes the seconds that the job is expected to need."""
    is_traced: bool = False

    def origin(self, transport: str, call: ServerCall, stream_key: str | None = None) -> Origin:
        if not self.is_traced:
            return Origin(transport, call.peer, call.deadline, stream_key)
        headers = {name.lower(): value for name, value in call.metadata}
        trace = headers.get("traceparent", ""), headers.get("tracestate", "")
        return Origin(transport, call.peer, call.deadline, stream_key, trace=trace)

    def take(self, message: Buffer, submit: "Callable[[Buffer, float], RunSlot | None]") -> None:
        """For a completion: have a message read and submitted, and run any slot that it is given."""
        if len(message) > _SLOW_BYTES:
            self.run_blocking(partial(_submit_and_run, submit, [message], monotonic()), math.inf)
        elif slot := submit(message, monotonic()):
            self.run_blocking(slot.run_once, slot.expected_seconds)


def _submit_and_run(
    submit: "Callable[[Buffer, float], RunSlot | None]", message: list[Buffer], arrived: float
) -> None:
    if slot := submit(message.pop(), arrived):
        slot.run_once()


class UnaryWorkload:
    def __init__(self, workloads: Workloads, read: ReadUnary, transport: str, call: ServerCall) -> None:
        self._workloads, self._read, self._call = workloads, read, call
        self._origin = workloads.origin(transport, call)
        self._size = 0
        self._is_submitted = False
        call.on_end(self._on_end)
        call.receive(self._on_message)

    def _on_message(self, message: bytes | None) -> None:
        if message is None:
            self._call.finish(no_request(self._call))
            return
        self._size = len(message)
        self._workloads.held.add(self._call, self._size)
        self._workloads.take(message, self._submit)

    def _submit(self, message: Buffer, arrived: float) -> "RunSlot | None":
        workload, head = self._read(message)
        self._is_submitted = True
        return self._workloads.submitter.submit(
            workload, self._origin, arrived, self._call, partial(self._answer, head)
        )

    def _answer(self, head: UnaryHead, outcome: Result | Error) -> None:
        self._is_submitted = False
        try:
            if isinstance(outcome, Error):
                self._call.finish(outcome)
            else:
                reply = head.reply(outcome)
                self._workloads.held.add(self._call, sum(map(len, reply)) - self._size)
                self._call.finish_with(reply)
        except Exception as exception:
            self._call.cancel(public(exception))

    def _on_end(self) -> None:
        if self._is_submitted:
            self._workloads.submitter.cancel(self._call)
