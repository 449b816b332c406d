"""The one handler of workloads, for every transport: a request's bytes in, the reply's out."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from clinfer.errors import Error
from clinfer.tensor_info import Array
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import workloads
from clinfer.wire.fields import Buffer, parse
from clinfer_server.runtime import Engine
from clinfer_server.serving.metrics.request_log import RequestLog

Handlers: TypeAlias = Callable[[str], "WorkloadHandler"]
"""Makes a handler for the named transport."""


class _Head(NamedTuple):
    network: str
    outputs: Mapping[str, str]
    timeout: float
    id: int
    reply: bytes


class Repeat(NamedTuple):
    """A parsed request that a connection repeats, and whose whole reply is `head.reply`."""

    head: _Head
    inputs: Mapping[str, Array | str]
    key: Hashable


class WorkloadHandler:
    """Thread-safe. Each connection has its own, which learns the layouts of that caller's requests."""

    def __init__(self, engine: Engine, log: RequestLog, transport: str) -> None:
        self._engine = engine
        self._log = log
        self._transport = transport
        self._reader = workloads.Reader(_read_head)

    def request_id(self, message: Buffer) -> int:
        try:
            return self._reader.layout(message).head.id
        except Error:  # `handle` will report it, under this id
            return _read_head(workloads.head_of(message)).id

    def repeat_of(self, message: Buffer) -> Repeat:
        """A request that was just answered with no inline output."""
        layout = self._reader.layout(message)
        return Repeat(layout.head, layout.tensors(message), layout.whole)

    def warm_up(self, message: Buffer) -> None:
        layout = self._reader.layout(message)
        self._engine.warm_up(layout.head.network, layout.tensors(message), layout.head.outputs, layout.whole)

    def handle_batch(
        self, repeats: Sequence[Repeat], arrived: float, cancelled: Sequence[Callable[[], bool]]
    ) -> list[bool]:
        """Which of these requests to one network were served. `handle` serves the others, or says why not."""
        network = repeats[0].head.network
        deadline = arrived + min(each.head.timeout for each in repeats)
        calls = [(each.inputs, each.head.outputs) for each in repeats]
        keys = [each.key for each in repeats]
        served = self._engine.enqueue_batch(network, calls, deadline, cancelled, keys)
        for _ in range(sum(served)):
            self._log.record(network, self._transport, arrived)
        return served

    def handle(
        self,
        message: Buffer,
        arrived: float,
        deadline: float,
        cancelled: Callable[[], bool],
        on_dequeue: Callable[[], None] | None = None,
    ) -> list[Buffer]:
        """Times are `time.monotonic`'s; no deadline is infinity. Raises only clinfer's errors."""
        network = ""
        try:
            layout = self._reader.layout(message)
            network, outputs, timeout, _, reply_head = layout.head
            if arrived + timeout < deadline:
                deadline = arrived + timeout
            inputs = layout.tensors(message)
            results = self._engine.enqueue(
                network, inputs, outputs, deadline, cancelled, layout.whole, on_dequeue
            )
            if len(results) == len(outputs):
                reply: list[Buffer] = [reply_head]
            else:
                for name in outputs:
                    del results[name]
                reply = workloads.encode(reply_head, results)
        except Exception as exception:
            raise self._log.record_failure(network, self._transport, arrived, exception) from None
        self._log.record(network, self._transport, arrived)
        return reply


def _read_head(head: bytes) -> _Head:
    request = parse(pb.WorkloadRequest, head)
    reply = pb.WorkloadResponse(id=request.id).SerializeToString()
    return _Head(
        request.network, dict(request.outputs), request.timeout_us / 1e6 or math.inf, request.id, reply
    )
