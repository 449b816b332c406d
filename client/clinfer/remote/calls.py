"""Workload requests, encoded once, and the decoding of their replies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from clinfer.errors import InvalidArgumentError
from clinfer.remote.pool import ConnectionPool
from clinfer.runtime_api import Outputs, Pending, deliver
from clinfer.tensor_info import Array
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import status, workloads
from clinfer.wire.fields import Buffer, parse


class CallFactory:
    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._reader = workloads.Reader(_read_error)

    def prepare(
        self, network: str, inputs: Mapping[str, Array | str], outputs: Mapping[str, Array | str]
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
            request = workloads.encode(_head(network, *imported), inputs)
        except (TypeError, ValueError):
            raise InvalidArgumentError(f"tensors' names must be text, got {[*inputs, *outputs]}") from None
        if imported and not any(isinstance(part, memoryview) for part in request):
            request = [b"".join(request)]  # a binding's is sent again and again
        # An imported output may be an input too, so such a request must not run twice.
        return RemoteCall(self._pool, self._reader, request, not imported, arrays)


@dataclass(slots=True)
class RemoteCall:
    pool: ConnectionPool
    reader: "workloads.Reader[pb.Error | None]"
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
                raise status.from_proto(layout.head)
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


def _read_error(head: bytes) -> pb.Error | None:
    response = parse(pb.WorkloadResponse, head)
    return response.error if response.HasField("error") else None
