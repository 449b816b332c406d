"""What only the engine's process knows of an inference request: the version, the regions and the classes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from clinfer.descriptions import NetworkInfo
from clinfer.runtime_api import Outputs
from clinfer.tensor_info import Array, DType
from clinfer.wire.workloads import check_total
from clinfer_server.runtime import RegionSlice
from clinfer_server.runtime.network import LoadedNetwork
from clinfer_server.runtime.queue_policy import QueuePolicy
from clinfer_server.serving.models.repository import Repository
from clinfer_server.serving.oip import tensors
from clinfer_server.serving.oip.regions import Regions, Registered, find
from clinfer_server.serving.workload import RegionPart, Result, Workload


class Resolved(NamedTuple):
    """A request as the engine takes it, and what makes the result of its answer."""

    network: LoadedNetwork
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    timeout: float
    queue_policy: QueuePolicy | None
    result_of: Callable[[Outputs], Result]


class Resolver:
    def __init__(self, repository: Repository, regions: Regions) -> None:
        self._repository = repository
        self._regions = regions

    def resolve(self, workload: Workload, peer: str, *, wait: bool) -> Resolved:
        """Without `wait` it may raise BlockingIOError, as `Callers.identify` does."""
        loaded = self._repository.find(workload.network)
        network, version = self._repository.served(workload.network, workload.version or "")
        result_of = partial(_result, workload.outputs, workload.classes, network, version)
        if not workload.names_regions():
            return Resolved(loaded, workload.inputs, workload.outputs, workload.timeout, None, result_of)
        owned = self._regions.of(peer, wait=wait)
        inputs = {
            name: _slice(owned, value, value.dtype)
            if isinstance(value, RegionPart) and value.dtype
            else value
            for name, value in workload.inputs.items()
        }
        outputs: dict[str, RegionSlice | None] = dict.fromkeys(workload.outputs)
        for info in network.outputs:  # the engine reports a name that is not among them
            for name in (info.name, info.alias or info.name):
                if isinstance(part := workload.outputs.get(name), RegionPart):
                    outputs[name] = _slice(owned, part, info.dtype)
        return Resolved(loaded, inputs, outputs, workload.timeout, None, result_of)


def _slice(owned: Mapping[str, Registered], part: RegionPart, dtype: DType) -> RegionSlice:
    return find(owned, part.region).region_slice(part.offset, part.size, dtype, part.shape)


def _result(
    wanted: Mapping[str, object],
    classes: Mapping[str, int],
    network: NetworkInfo,
    version: str,
    outputs: Outputs,
) -> Result:
    """Raises if the protocol cannot carry it, so that the request counts as failed."""
    results: dict[str, Array | RegionPart] = {}
    size = 0
    for name in wanted or outputs:
        array = outputs[name]
        tensors.datatype_of(name, array.dtype)
        if isinstance(part := wanted.get(name), RegionPart):
            results[name] = part._replace(dtype=array.dtype, shape=array.shape)
        elif name in classes:
            info = next(info for info in network.outputs if name in (info.name, info.alias))
            results[name] = tensors.top_classes(info, array, classes[name])
        else:
            results[name] = array
            size += array.nbytes
    check_total(size)
    return Result(results, version)
