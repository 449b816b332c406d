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
from clinfer_server.serving.models.interface import Interface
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
        network, served = self._repository.find(workload.network, workload.version or "")
        info, interface = network.info, served.interface if served else None
        inputs: Mapping[str, Any] = workload.inputs
        wanted, timeout, policy = workload.outputs, workload.timeout, None
        if interface and interface.has_queue_policies:
            policy, timeout = interface.queue_policy(workload.priority, timeout)
        if interface and interface.describes(inputs):
            inputs, wanted = _for_model(inputs, interface), wanted or interface.listed_outputs
        else:
            interface = None
        result_of = partial(_result, wanted, workload.classes, info, interface)
        if not workload.names_regions():
            return Resolved(network, inputs, wanted, timeout, policy, result_of)
        owned = self._regions.of(peer, wait=wait)
        inputs = {
            name: _slice(owned, value, value.dtype)
            if isinstance(value, RegionPart) and value.dtype
            else value
            for name, value in inputs.items()
        }
        outputs: dict[str, RegionSlice | None] = dict.fromkeys(wanted)
        for output in (*info.outputs, *info.bare_outputs):  # the engine reports a name that is not among them
            for name in (output.name, output.alias or output.name):
                if isinstance(part := wanted.get(name), RegionPart):
                    outputs[name] = _slice(owned, part, output.dtype)
        return Resolved(network, inputs, outputs, timeout, policy, result_of)


def _for_model(inputs: Mapping[str, Any], interface: Interface) -> Mapping[str, Any]:
    """Checked against config.pbtxt, and reshaped as it says. Nothing is copied."""
    for name, value in inputs.items():
        if (tensor := interface.inputs.get(name)) and (shape := tensor.for_model(value.shape)) != value.shape:
            reshaped = value._replace(shape=shape) if isinstance(value, RegionPart) else value.reshape(shape)
            inputs = {**inputs, name: reshaped}
    return inputs


def _slice(owned: Mapping[str, Registered], part: RegionPart, dtype: DType) -> RegionSlice:
    return find(owned, part.region).region_slice(part.offset, part.size, dtype, part.shape)


def _result(
    wanted: Mapping[str, object],
    classes: Mapping[str, int],
    network: NetworkInfo,
    interface: Interface | None,
    outputs: Outputs,
) -> Result:
    """Raises if the protocol cannot carry it, so that the request counts as failed."""
    results: dict[str, Array | RegionPart] = {}
    size = 0
    for name in wanted or outputs:
        array = outputs[name]
        tensors.datatype_of(name, array.dtype)
        if interface and (tensor := interface.reshaped_outputs.get(name)):
            array = array.reshape(tensor.for_caller(array.shape))
        if isinstance(part := wanted.get(name), RegionPart):
            results[name] = part._replace(dtype=array.dtype, shape=array.shape)
        elif name in classes:
            results[name] = _top_classes(name, array, classes[name], network, interface)
        else:
            results[name] = array
            size += array.nbytes
    check_total(size)
    return Result(results, network.version)


def _top_classes(
    name: str, scores: Array, count: int, network: NetworkInfo, interface: Interface | None
) -> Array:
    """Of each row, if config.pbtxt has a max_batch_size. Without that file, if the first size is open."""
    if interface:
        by_row = bool(interface.config.max_batch_size)
        return tensors.top_classes(name, scores, count, interface.labels.get(name, ()), by_row=by_row)
    info = next(info for info in (*network.outputs, *network.bare_outputs) if name in (info.name, info.alias))
    by_row = scores.ndim > 1 and not (info.shape and isinstance(info.shape[0], int))
    return tensors.top_classes(name, scores, count, (), by_row=by_row)
