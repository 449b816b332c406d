"""Workloads on their way to a server."""

from collections.abc import Mapping
from concurrent.futures import Future
from functools import lru_cache
from typing import cast

import numpy as np

from clinfer.connection import Call, Outputs
from clinfer.errors import InvalidArgumentError
from clinfer.remote.pool import LanePool
from clinfer.tensor_info import Array
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import status, workloads


def prepare_call(
    pool: LanePool, network: str, inputs: Mapping[str, Array | str], outputs: Mapping[str, Array | str]
) -> Call:
    """The request is encoded here, once. An output is an import id, or an array to fill."""
    imported = tuple((name, value) for name, value in outputs.items() if isinstance(value, str))
    arrays = {name: array for name, array in outputs.items() if not isinstance(array, str)}
    try:
        request = workloads.encode(_head(network, imported), inputs)
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"tensors' names must be text, got {[*inputs, *outputs]}") from None
    repeatable = not imported  # an imported output may be an input too

    def call(timeout: float | None, future: Future[Outputs] | None) -> Outputs:
        reply = pool.exchange(request, timeout, future, repeatable)
        return _read_reply(reply, arrays) if reply or arrays else {}

    return call


@lru_cache(1024)
def _head(network: str, imported_outputs: tuple[tuple[str, str], ...]) -> bytes:
    return pb.WorkloadRequest(network=network, outputs=dict(imported_outputs)).SerializeToString()


def _read_reply(reply: workloads.Buffer, destinations: Mapping[str, Array]) -> Outputs:
    response, tensors = workloads.decode(pb.WorkloadResponse, reply)
    if response.HasField("error"):
        raise status.from_proto(response.error)
    results = cast(Outputs, tensors)
    for name, destination in destinations.items():
        if name not in results:
            raise InvalidArgumentError(f"the network has no output {name!r}; it has {list(results)}")
        result = results.pop(name)
        if (destination.dtype, destination.shape) != (result.dtype, result.shape):
            raise InvalidArgumentError(
                f"output {name!r} is {result.dtype} {list(result.shape)}, "
                f"got an array of {destination.dtype} {list(destination.shape)}"
            )
        np.copyto(destination, result)
    return {name: array if array.flags.writeable else array.copy() for name, array in results.items()}
