"""Workload requests, encoded once, and the decoding of their replies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from clinfer.errors import InvalidArgumentError
from clinfer.remote.pool import ConnectionPool
from clinfer.retention import KeptTensor, Retention
from clinfer.runtime_api import Outputs, Pending, deliver
from clinfer.tensor_info import Array
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import messages, status, workloads
from clinfer.wire.fields import Buffer, parse


class CallFactory:
    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._reader = workloads.Reader(_read_head)

    def prepare(
        self,
        network: str,
        inputs: Mapping[str, Array | str],
        outputs: Mapping[str, Array | str],
        retention: Retention | None = None,
    ) -> "RemoteCall":
        """The request is encoded here, once. An output is an import id, or an array to fill."""
        imported: list[tuple[str, str]] = []
        arrays: Outputs = {}
        for name, output in outputs.items():
            if isinstance(output, str):
                imported.append((name, output))
            else:
                arrays[name] = output
        try:
            head = _head(network, *imported)
            if retention:
                head += messages.retention_to_proto(retention).SerializeToString()
            request = workloads.encode(head, inputs)
        except (TypeError, ValueError):
            raise InvalidArgumentError(f"tensors' names must be text, got {[*inputs, *outputs]}") from None
        if imported and not any(isinstance(part, memoryview) for part in request):
            request = [b"".join(request)]  # a binding's is sent again and again
        # An imported output may be an input too, so such a request must not run twice.
        return RemoteCall(self._pool, self._reader, request, not imported, arrays)


@dataclass(slots=True)
class RemoteCall:
    pool: ConnectionPool
    reader: "workloads.Reader[pb.WorkloadResponse | None]"
    request: Sequence[Buffer]
    repeatable: bool
    destinations: Outputs

    def __call__(self, timeout: float | None, future: Pending | None) -> Outputs:
        reply = self.pool.exchange(self.request, timeout, future, self.repeatable)
        return self.read(reply, future) if reply or self.destinations else {}

    def read(self, reply: Buffer, future: Pending | None = None) -> Outputs:
        results: Outputs = {}
        if reply:
            layout = self.reader.layout(reply)
            if layout.head:
                results = _kept(layout.head)
            read_only = isinstance(reply, bytes)
            for name, array in layout.tensors(reply, is_reply=True).items():
                assert not isinstance(array, str)
                results[name] = array.copy() if read_only else array
        if self.destinations:
            deliver(results, self.destinations, future)
        return results


@lru_cache(1024)
def _head(network: str, *imported_outputs: tuple[str, str]) -> bytes:
    return pb.WorkloadRequest(network=network, outputs=dict(imported_outputs)).SerializeToString()


def _read_head(head: bytes) -> pb.WorkloadResponse | None:
    """None for a reply that has only inline outputs."""
    response = parse(pb.WorkloadResponse, head)
    return response if response.HasField("error") or response.kept else None


def _kept(response: pb.WorkloadResponse) -> dict[str, Any]:
    if response.HasField("error"):
        raise status.from_proto(response.error)
    return {
        each.name: KeptTensor(
            each.import_id, messages.dtype_from_proto(each.name, each.dtype), (*each.shape,)
        )
        for each in response.kept
    }
