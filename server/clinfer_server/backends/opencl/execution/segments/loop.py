"""A Loop. The host counts the iterations and reads the condition; every other value stays on the device."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import cast

import numpy as np

from clinfer.descriptions import Shape
from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer.tensor_info import DType
from clinfer_server.backends.cancellation import RunClock, RunLimit, run_limit
from clinfer_server.backends.opencl.compiler.segmenting.split import SegmentGraph
from clinfer_server.backends.opencl.execution.segments.runner import (
    DeviceRunner,
    DryRunner,
    Runner,
    Segment,
    blank,
)
from clinfer_server.backends.opencl.execution.segments.scan_output import ScanOutput
from clinfer_server.backends.protocol import HostTensor, NodeRefusedError
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.declarations import as_declared
from clinfer_server.graph.loops import passed_on

_MOST_REHEARSED_ITERATIONS = 1024
"""A load compiles for the sizes that carried values grow to in so many."""
_MOST_COMPILE_SECONDS = 60
"""A wait for the compiler does not count against a Loop's time limit, up to here."""


class Loop:
    def __init__(self, node: Node, graph: SegmentGraph, build: Callable[[Graph], Segment]) -> None:
        body: Graph = node.attributes["body"]
        self._node = node
        # A value that an iteration only passes on takes no kernel.
        self._body = build(replace(body, outputs=tuple(passed_on(name, body) for name in body.outputs)))
        place = {name: position for position, name in enumerate(node.reads)}
        self._trip_count, self._condition = (place.get(name) for name in (*node.inputs, "", "")[:2])
        self._carried = [place[name] for name in node.inputs[2:]]
        self._captured = [place[name] for name in body.captures]
        self._is_constant = [name in graph.constants for name in body.captures]
        self._counter_rank, condition_rank = (_rank(body, name) for name in body.inputs[:2])
        self._holds = HostTensor(np.array(True, ndmin=condition_rank))
        self._items = [body.tensors.get(name) for name in body.outputs[1 + len(self._carried) :]]
        self._graph = graph
        self._rehearses_growth = True
        """False once the body has rejected made-up sizes, so that it is not lowered for them again."""

    def run(self, inputs: Sequence[HostTensor], runner: Runner) -> list[HostTensor]:
        carried = [inputs[position] for position in self._carried]
        captured = [inputs[position] for position in self._captured]
        if isinstance(runner, DryRunner):
            return self._rehearse(carried, captured, runner)
        runner = cast(DeviceRunner, runner)
        most = math.inf if self._trip_count is None else self._value(inputs[self._trip_count], "trip count")
        carried = list(map(runner.resident, carried))
        if most <= 0 or not (self._condition is None or self._value(inputs[self._condition], "condition")):
            return [*carried, *self._empty_scan_outputs(carried, captured)]
        captured = [
            tensor if is_constant else runner.resident(tensor)
            for tensor, is_constant in zip(captured, self._is_constant, strict=True)
        ]
        return self._iterate(most, carried, captured, runner)

    def _iterate(
        self, most: float, carried: list[HostTensor], captured: Sequence[HostTensor], runner: DeviceRunner
    ) -> list[HostTensor]:
        limit = run_limit.get() or RunLimit()
        clock, next_check, compiled = RunClock(limit), 0.0, runner.compile_seconds
        scan_outputs = [ScanOutput(self._node, runner) for _ in self._items]
        iteration, goes_on = 0, True
        while goes_on and iteration < most:
            if (now := monotonic()) >= next_check:
                clock.allow(min(runner.compile_seconds - compiled, _MOST_COMPILE_SECONDS))
                clock.check()
                next_check = now + clock.seconds_to_next_check
            condition, carried, items = self._step(iteration, carried, captured, runner)
            for scan_output, item in zip(scan_outputs, items):  # noqa: B905 (strict is slow)
                self._check_bytes((iteration + 1) * item.array.nbytes, limit)
                scan_output.append(item)
            for tensor in carried:
                self._check_bytes(tensor.array.nbytes, limit)
            iteration, goes_on = iteration + 1, bool(self._value(condition, "condition"))
        return [*carried, *(each.finish() for each in scan_outputs)]

    def _step(
        self, iteration: int, carried: Sequence[HostTensor], captured: Sequence[HostTensor], runner: Runner
    ) -> tuple[HostTensor, list[HostTensor], list[HostTensor]]:
        """The condition, the new carried values, and an item of each scan output."""
        counter = HostTensor(np.array(iteration, np.int64, ndmin=self._counter_rank))
        results = self._body.run([counter, self._holds, *carried, *captured], runner)
        return results[0], results[1 : 1 + len(carried)], results[1 + len(carried) :]

    def _value(self, tensor: HostTensor, role: str) -> int:
        if tensor.array.size != 1:
            raise InvalidArgumentError(f"{self._node} needs one {role}, not {list(tensor.array.shape)}")
        return int(tensor.array.item())

    def _check_bytes(self, size: int, limit: RunLimit) -> None:
        if size > limit.tensor_bytes:
            raise ResourceExhaustedError(
                f"a tensor of {self._node} needs {size} bytes, and a tensor may have {limit.tensor_bytes}"
            )

    def _empty_scan_outputs(
        self, carried: Sequence[HostTensor], captured: Sequence[HostTensor]
    ) -> list[HostTensor]:
        """Their other sizes are those of a first iteration. If that is not valid, open ones are 0."""
        kinds = None
        if not all(item and item.is_fixed for item in self._items):
            runner = DryRunner(lambda executable, arrays: executable.plan(arrays).info, lambda *_: 0)
            with suppress(InvalidArgumentError):
                kinds = [(x.array.shape, x.array.dtype) for x in self._step(0, carried, captured, runner)[2]]
        return [HostTensor(np.empty((0, *shape), dtype)) for shape, dtype in kinds or self._declared_items()]

    def _declared_items(self) -> list[tuple[Shape, DType]]:
        if None in self._items:
            raise NodeRefusedError(self._node.name, "with no iterations, a scan output's type is not known")
        items = (as_declared(item, self._graph) for item in filter(None, self._items))
        return [
            (tuple(n if isinstance(n, int) else 0 for n in item.shape or ()), item.dtype) for item in items
        ]

    def _rehearse(
        self, carried: Sequence[HostTensor], captured: Sequence[HostTensor], runner: DryRunner
    ) -> list[HostTensor]:
        """Plans the first iteration and, if carried values change shape, the second and the last."""
        count = runner.count(self._holds, _MOST_REHEARSED_ITERATIONS)
        try:
            _, first, items = self._step(0, carried, captured, runner)
        except InvalidArgumentError:  # a request is valid all the same if it has no iterations
            return [*carried, *(blank((0, *shape), dtype) for shape, dtype in self._declared_items())]
        last = first
        if self._rehearses_growth and count > 1 and _shapes(first) != _shapes(carried):
            try:
                with runner.unlisted():
                    _, second, _ = self._step(1, first, captured, runner)
                    grown = [_extrapolated(*pair, count - 3) for pair in zip(first, second, strict=True)]
                    last = self._step(count - 1, grown, captured, runner)[1] if count > 2 else second
            except (InvalidArgumentError, ResourceExhaustedError, NodeRefusedError):
                self._rehearses_growth = False
        stacks = (blank((count, *item.array.shape), item.array.dtype) for item in items)
        return [*(last if count else carried), *stacks]


def _rank(body: Graph, name: str) -> int:
    """Files have the iteration number and the condition as scalars, or as vectors."""
    return len(body.tensors[name].shape or ()) if name in body.tensors else 0


def _shapes(tensors: Sequence[HostTensor]) -> list[Shape]:
    return [tensor.array.shape for tensor in tensors]


def _extrapolated(before: HostTensor, after: HostTensor, steps: int) -> HostTensor:
    """The tensor once each of its sizes has changed so many more times by as much."""
    sizes = zip(before.array.shape, after.array.shape, strict=False)
    return blank(tuple(max(new + (new - old) * steps, 0) for old, new in sizes), after.array.dtype)
