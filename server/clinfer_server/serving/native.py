"""The messages of clinfer's own protocol for workloads."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from clinfer.errors import Error
from clinfer.retention import Retention
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import messages, status, workloads
from clinfer.wire.fields import Buffer, parse
from clinfer_server.serving.failures import public
from clinfer_server.serving.workload import Result, Workload

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["Runtime"]


class Head(NamedTuple):
    """All of a WorkloadRequest but its inputs."""

    network: str
    outputs: Mapping[str, str]
    timeout: float
    id: int | None
    """None if the message is no WorkloadRequest at all."""
    reply_head: bytes
    retention: Retention | None = None

    @property
    def overlaps(self) -> bool:
        return bool(self.id)

    def reply(self, result: Result) -> list[Buffer]:
        return workloads.encode(self.reply_head, result.outputs)  # type: ignore[arg-type]

    def streamed(self, outcome: Result | Error) -> list[Buffer]:
        """A failure is a reply too, unless it has no id to go under."""
        if not isinstance(outcome, Error):
            return self.reply(outcome)
        if self.id is None:
            raise outcome
        return [pb.WorkloadResponse(id=self.id, error=status.to_proto(outcome)).SerializeToString()]


class RequestReader:
    """Thread-safe. It learns the layouts of the requests that it reads, so each stream has its own."""

    def __init__(self) -> None:
        self._reader = workloads.Reader(read_head)

    def __call__(self, message: Buffer) -> tuple[Workload, Head]:
        try:
            layout = self._reader.layout(message)
            head, inputs = layout.head, layout.tensors(message, aligned=False)
            given = head.network, inputs, head.outputs, head.timeout, layout.whole
            return Workload(*given, retention=head.retention), head
        except Exception as exception:
            head = Head("", {}, math.inf, None, b"")
            with suppress(Error):
                head = read_head(workloads.head_of(message))
            return Workload("", error=public(exception)), head


def read_head(head: bytes) -> Head:
    request = parse(pb.WorkloadRequest, head)
    reply = pb.WorkloadResponse(id=request.id).SerializeToString()
    timeout, retention = request.timeout_us / 1e6 or math.inf, messages.retention_from_proto(request)
    return Head(request.network, dict(request.outputs), timeout, request.id, reply, retention)
