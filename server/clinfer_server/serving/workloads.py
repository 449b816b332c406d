"""The one handler of workloads, for every transport: a request's bytes in, the reply's out."""

import math
from collections.abc import Callable, Mapping
from time import monotonic
from typing import NamedTuple

from clinfer.errors import Error, NotFoundError
from clinfer.tensor_info import Array
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import status, workloads
from clinfer.wire.workloads import Buffer
from clinfer_server.runtime import Engine
from clinfer_server.serving.failures import public
from clinfer_server.serving.request_log import RequestLog

_REMEMBERED_REQUESTS = 4096
_REMEMBERED_BYTES = 2048


class _Request(NamedTuple):
    network: str
    inputs: Mapping[str, Array | str]
    outputs: Mapping[str, str]
    timeout: float
    reply_head: bytes


class WorkloadHandler:
    def __init__(self, engine: Engine, log: RequestLog) -> None:
        self._engine = engine
        self._log = log
        self._known: dict[bytes, _Request] = {}

    def handle(
        self, message: Buffer, transport: str, arrived: float, deadline: float, cancelled: Callable[[], bool]
    ) -> list[Buffer]:
        """Times are `time.monotonic`'s; no deadline is infinity. Raises only clinfer's errors."""
        network = ""
        try:
            network, inputs, outputs, timeout, reply_head = self._read(message)
            deadline = min(deadline, arrived + timeout)
            results = self._engine.enqueue(
                network, inputs, outputs, None if deadline == math.inf else deadline, cancelled
            )
            if len(results) == len(outputs):
                reply: list[Buffer] = [reply_head]
            else:
                reply = workloads.encode(reply_head, {k: v for k, v in results.items() if k not in outputs})
        except Exception as exception:
            raise self._counted(public(exception), network, transport, arrived) from None
        self._log.record(network, transport, "OK", monotonic() - arrived)
        return reply

    def _read(self, message: Buffer) -> _Request:
        """A loop over imported memory sends the same bytes each time, so they are decoded once."""
        key = bytes(message) if len(message) <= _REMEMBERED_BYTES else None
        if key and (request := self._known.get(key)):
            return request
        head, inputs = workloads.decode(pb.WorkloadRequest, message)
        reply_head = pb.WorkloadResponse(id=head.id).SerializeToString() if head.id else b""
        request = _Request(
            head.network, inputs, dict(head.outputs), head.timeout_us / 1e6 or math.inf, reply_head
        )
        if key and not head.id and not head.timeout_us and all(isinstance(v, str) for v in inputs.values()):
            if len(self._known) >= _REMEMBERED_REQUESTS:
                self._known.clear()
            self._known[key] = request
        return request

    def _counted(self, error: Error, network: str, transport: str, arrived: float) -> Error:
        try:
            self._engine.describe(network)
        except NotFoundError:
            network = ""  # a name that a caller made up must not become a metric's label
        self._log.record(network, transport, status.code_of(error).name, monotonic() - arrived)
        return error
