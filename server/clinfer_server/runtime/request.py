"""A request, and the checking of its tensors against a network's inputs and outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.array_utils import byte_bounds

from clinfer import strings
from clinfer.aliases import by_name
from clinfer.descriptions import Shape
from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array, DType
from clinfer_server.backends.cancellation import Cancelled, check_wanted
from clinfer_server.backends.protocol import Backend, HostTensor, Plan
from clinfer_server.runtime.memory.device_tensors import DeviceTensor, TensorKeeper
from clinfer_server.runtime.memory.imports import ImportTable
from clinfer_server.runtime.memory.regions import THIS_PROCESS
from clinfer_server.runtime.memory.views import DmaBufView, RegionSlice, TensorView
from clinfer_server.runtime.queue_policy import QueuePolicy
from clinfer_server.runtime.signature import Ports
from clinfer_server.runtime.state.sessions import TENSOR_PREFIX, Sessions

if TYPE_CHECKING:
    from clinfer_server.runtime.stage import Stage
    from clinfer_server.runtime.state.cache_pool import Extent

Operand = Array | RegionSlice | str
"""An array, shared memory to import for this call, or the id of an import or a device tensor."""


class Stack:
    """Inputs of several requests as the rows of one. A backend gathers them from where they lie."""

    def __init__(self, parts: Sequence["Value"]) -> None:
        self.parts = parts
        self.dtype: DType = parts[0].dtype
        self.shape: Shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])

    @property
    def array(self) -> Array:
        return np.concatenate([array_of(part) for part in self.parts])

    def on(self, backend: Backend) -> HostTensor:
        blank = np.broadcast_to(np.zeros((), self.dtype), self.shape)
        return HostTensor(blank, None, [host_tensor(_in_host_memory(part), backend) for part in self.parts])


Value = Array | TensorView | Stack | DeviceTensor
Target = TensorView | RegionSlice

_HELD = (TensorView, Stack, DeviceTensor)


def _in_host_memory(value: Value) -> Value:
    return value.in_host_memory() if isinstance(value, TensorView) else value


def array_of(value: Value) -> Array:
    if isinstance(value, TensorView):
        return value.in_host_memory().array
    return value.array if isinstance(value, Stack | DeviceTensor) else value


def host_tensor(value: Value, backend: Backend) -> HostTensor:
    return value.on(backend) if isinstance(value, _HELD) else HostTensor(value)


@dataclass(slots=True)
class Request:
    values: dict[str, Value]
    """The inputs. Arrays are C-contiguous and native, and views are mapped."""
    targets: dict[str, Target]
    """Where outputs go. A region slice is room for an output whose shape is not known yet."""
    hot: bool = False
    """Whether the same shapes are sure to come again."""
    known_overlaps: dict[str, list[str]] | None = None
    joined: bool = False
    """Whether it is a batch. Batches come in too many sizes to specialise, so they use general kernels."""
    deadline: float = math.inf
    cancelled: Cancelled | None = None
    """Whether the caller has gone. Any thread may ask."""
    counted: bool = True
    """Whether metrics and profiles count it. They leave warm-up out."""
    ran_as: "tuple[Stage, Plan] | None" = None
    """Set by a run that took just one plan, to which a prepared request can then be bound."""
    exposed: tuple[TensorView, ...] = ()
    """The targets that a backend was given to write, which it does whether or not the caller has gone."""
    unread: tuple[tuple[TensorView, Array], ...] = ()
    """Inputs in named segments that are not mapped, each with the array in `values` that is to hold it."""
    has_dma_bufs: bool = False
    string_bytes: int = 0
    """The text of the inputs that are strings, which their arrays' `nbytes` leave out."""
    aliases: Mapping[str, str] | None = None
    """Name -> alias, for the outputs that the caller named so."""
    keeper: TensorKeeper | None = None
    kept: frozenset[str] = frozenset()
    """The outputs that a stage on the device leaves there, as tensors of `keeper`."""
    alone: bool = False
    """Whether it joins no batch, whose outputs all go to the host."""
    extent: "Extent | None" = None
    """Its sequence's place in the caches' pools."""
    queue_policy: QueuePolicy | None = None

    @property
    def may_expire(self) -> bool:
        return self.deadline < math.inf

    def read_segments(self) -> None:
        unread, self.unread = self.unread, ()
        for view, array in unread:
            view.read_into(array)

    def arrays(self) -> dict[str, Array]:
        return {name: array_of(value) for name, value in self.values.items()}

    def deliver(self, name: str, result: Array) -> Array:
        """Copy a result to its target, if it has one."""
        target = self.targets.get(name)
        if target is None:
            return result
        check_wanted(self.cancelled)
        return target.fit(name, result.shape).checked().write(result)

    def overlaps(self) -> dict[str, list[str]]:
        """For each output that shares memory with inputs, their names. Raises if two outputs do."""
        if self.known_overlaps is not None:
            return self.known_overlaps
        if not self.targets:
            return {}
        ranges = [(target.extent, name, True) for name, target in self.targets.items()]
        in_process = THIS_PROCESS in [file for (file, _, _), _, _ in ranges]
        for name, value in self.values.items():
            if isinstance(value, TensorView):
                ranges.append((value.extent, name, False))
            elif in_process and not isinstance(value, DeviceTensor):
                ranges.append(((THIS_PROCESS, *byte_bounds(array_of(value))), name, False))
        ranges.sort()
        found: dict[str, list[str]] = {}
        for index, ((file, _, end), name, is_output) in enumerate(ranges, 1):
            while index < len(ranges) and ranges[index][0] < (file, end):
                (_, other_start, other_end), other, also_output = ranges[index]
                index += 1
                if other_start == other_end:
                    continue
                if is_output and also_output:
                    raise InvalidArgumentError(
                        f"outputs {name!r} and {other!r} overlap; give each its own memory"
                    )
                if is_output or also_output:
                    found.setdefault(name if is_output else other, []).append(other if is_output else name)
        self.known_overlaps = found
        return found


def check_request(
    ports: tuple[Ports, Ports],
    imports: ImportTable,
    inputs: Mapping[str, Operand],
    outputs: Mapping[str, RegionSlice | str | None] | None,
    sessions: Sessions | None = None,
) -> Request:
    input_ports, output_ports = ports
    request = Request({}, {})
    if input_ports.aliases or output_ports.aliases:
        request.aliases = {name: key for key, name in output_ports.aliases.items() if key in (outputs or ())}
        inputs, outputs = by_name(inputs, input_ports.aliases), by_name(outputs or {}, output_ports.aliases)
    value: Value
    string_count = 0
    for name, given in inputs.items():
        port = input_ports[name]
        if isinstance(given, str) and sessions and given.startswith(TENSOR_PREFIX):
            value = sessions.find(given, f"the device tensor given for input {name!r}")
        elif isinstance(given, str):
            value = imports.find(given, port.binding)
            request.hot = True
        elif isinstance(given, RegionSlice):
            value = given.as_view()
        elif given.dtype.isnative and given.flags.c_contiguous:
            value = given
        else:
            value = given.astype(given.dtype.newbyteorder("="), order="C")
        if value.dtype != port.dtype or value.shape != port.last_shape:
            port.check(value.dtype, value.shape)
            if port.dtype.hasobject:
                string_count += math.prod(value.shape)
                request.string_bytes += strings.utf8_bytes(name, array_of(value))
                strings.check_limits(string_count, request.string_bytes)
        if isinstance(value, TensorView) and value.segment:
            view = value.checked()
            if not view.mapped:
                value = np.empty(view.shape, view.dtype)
                request.unread += ((view, value),)
        request.values[name] = value
        request.has_dma_bufs |= type(value) is DmaBufView
    if len(inputs) != len(input_ports):
        input_ports.require_all(inputs)

    target: Target
    for name, wanted in outputs.items() if outputs else ():
        port = output_ports[name]
        if wanted is None:
            continue
        if isinstance(wanted, str):
            target = imports.find(wanted, port.binding)
        else:
            target = wanted if wanted.shape is None else wanted.as_view()
        if target.dtype != port.dtype or target.shape != port.last_shape:
            port.check(target.dtype, target.shape)
        request.targets[name] = target
        request.has_dma_bufs |= type(target) is DmaBufView
    return request
