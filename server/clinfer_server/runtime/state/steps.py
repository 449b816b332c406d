"""Turns a request into a step: the sequence's state goes in, and some outputs become the next state."""

import math
from collections.abc import Callable, Mapping
from collections.abc import Sequence as Items
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np

from clinfer.descriptions import SequenceControl, Shape
from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer.retention import Step
from clinfer.tensor_info import Array, TensorInfo, shape_text
from clinfer_server.graph import Graph
from clinfer_server.passes.state import State
from clinfer_server.passes.state.description import HAS_PAST, MASK
from clinfer_server.passes.state.pairs import may_be
from clinfer_server.runtime.batching.joining import Joiner
from clinfer_server.runtime.batching.policy import Block
from clinfer_server.runtime.memory.device_tensors import DeviceTensor, TensorKeeper
from clinfer_server.runtime.request import Request
from clinfer_server.runtime.scheduling.job import Outcome
from clinfer_server.runtime.state.cache_pool import CachePool
from clinfer_server.runtime.state.sequences import Sequence, SequenceTable, Version

T = TypeVar("T")

_MOST_JOINED_BYTES = 64 << 10
"""A batch's carried state passes through the host, so a step with more runs alone."""


class Stepper:
    def __init__(
        self, state: State, graph: Graph, keeper: TensorKeeper, max_sequences: int, idle_seconds: float
    ) -> None:
        self._state, self._keeper = state, keeper
        self._inputs = {name: graph.tensors[name] for name in graph.inputs}
        self._outputs = frozenset(state.carried.values())
        in_place, memory = state.in_place, keeper.memory
        self.pool = CachePool(in_place.pools, keeper, memory) if in_place and memory else None
        self._starts = in_place.starts if in_place else ""
        self.sequences = SequenceTable(max_sequences, idle_seconds, self.pool)

    @property
    def device_bytes(self) -> int:
        return self.sequences.carried_bytes + (self.pool.nbytes if self.pool else 0)

    def prepare(self, request: Request, step: Step, sequence: Sequence, base: Version) -> int:
        """Add the hidden inputs to a checked request. Returns the caches' length after it."""
        state, values = self._state, request.values
        length = base.length + _added(state, lambda name: values[name].shape)
        if self._outputs:
            values.update(state.initial, **base.tensors)
            request.kept |= self._outputs.difference(request.targets)
            request.alone |= sum([x.nbytes for x in base.tensors.values()]) > _MOST_JOINED_BYTES
        for name in state.optional.difference(values):
            values[name] = _usual_value(self._inputs[name], base.length, length)
        for name, control in state.controls.items():
            values[name] = _control_value(self._inputs[name], control, step)
        if self.pool:
            if length == base.length:
                raise InvalidArgumentError(
                    "a step must add at least one entry to the caches, got an empty input"
                )
            values.update(self.pool.tensors)
            values[self._starts] = np.empty((1, length), np.int32)
            request.extent = sequence.extent
        return length

    def run(self, requests: Items[Request], run: Callable[[], T]) -> T:
        """With the run slot: make room in the caches, and run.

        A run that waits for the compiler gives up its slot, and the pools may be replaced meanwhile. Then it
        has written to the old ones, so it runs again.
        """
        while pool := self.pool:
            for request in requests:
                assert request.extent
                pool.reserve(request.extent, request.values[self._starts].shape[1])
            tensors = pool.tensors
            for request in requests:
                assert request.extent
                request.values.update(tensors)
                cast(Array, request.values[self._starts]).fill(request.extent.start)
            result = run()
            if pool.tensors is tensors:
                return result
        return run()

    def next_tensors(self, outputs: Mapping[str, Any], base: Version) -> dict[str, DeviceTensor]:
        tensors = dict(base.tensors)
        for name, output in self._state.carried.items():
            value = outputs[output]
            if name in self._state.set_once and not math.prod(value.shape):
                continue
            if (old := tensors.get(name)) is None or old.shape != value.shape:
                self._check_feeds(name, output, value.shape)
            tensors[name] = value if isinstance(value, DeviceTensor) else self._keeper.on_host(value)
        return tensors

    def without_state(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """Outputs that are state, and are to be returned too, come to the host here."""
        if not self._outputs:
            return outputs
        visible = ((name, x) for name, x in outputs.items() if name not in self._state.hidden_outputs)
        return {name: x.array if isinstance(x, DeviceTensor) else x for name, x in visible}

    def _check_feeds(self, name: str, output: str, shape: Shape) -> None:
        if not may_be(info := self._inputs[name], shape):
            raise InvalidArgumentError(
                f"output {output!r} has the shape {list(shape)}, and cannot feed input {name!r} of "
                f"{shape_text(info.shape)}"
            )


class StepJoiner(Joiner):
    """Steps of different sequences are rows of one run. Each row has its own place in the pools."""

    def __init__(self, stepper: Stepper, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stepper = stepper

    def run(self, requests: Items[Request], blocks: Items[Block]) -> list[Outcome] | None:
        try:
            return self._stepper.run(requests, partial(super().run, requests, blocks))
        except ResourceExhaustedError:
            return None


def first_shapes(state: State, graph: Graph, given: Mapping[str, Shape]) -> dict[str, Shape]:
    """The shapes of all the graph's inputs at a first step, from those of the request's."""
    length = _added(state, given.__getitem__)
    shapes = {name: _usual_value(graph.tensors[name], 0, length).shape for name in state.optional}
    shapes |= {name: value.shape for name, value in state.initial.items()}
    shapes |= {name: _control_shape(graph.tensors[name]) for name in state.controls}
    if in_place := state.in_place:
        shapes |= {x.name: (x.planes, length, x.entry_size) for x in in_place.pools}
        shapes[in_place.starts] = 1, length
    shapes |= given
    return {name: shapes[name] for name in graph.inputs}


def _added(state: State, shape_of: Callable[[str], Shape]) -> int:
    """The entries that a step adds to the caches."""
    count = state.count or 0
    return count if isinstance(count, int) else shape_of(count.name)[count.axis]


def _usual_value(info: TensorInfo, past: int, total: int) -> Array:
    if info.name == HAS_PAST:
        return np.array([past > 0], info.dtype)
    return (
        np.ones((1, total), info.dtype)
        if info.name == MASK
        else np.arange(past, total, dtype=info.dtype)[None]
    )


def _control_shape(info: TensorInfo) -> Shape:
    return tuple(
        size if isinstance(size, int) else 1 for size in ((1,) if info.shape is None else info.shape)
    )


def _control_value(info: TensorInfo, control: SequenceControl, step: Step) -> Array:
    holds = {"start": step.starts, "end": step.ends}.get(control.kind, True)
    value = step.sequence if control.kind == "id" else control.values[holds]
    try:
        return np.full(
            _control_shape(info), np.array(str(value) if info.dtype.hasobject else value, info.dtype)
        )
    except (OverflowError, ValueError):
        raise InvalidArgumentError(f"input {info.name!r} of {info.dtype} cannot hold {value!r}") from None
