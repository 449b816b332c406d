"""Plan templates: a compiled schedule without its IR, laid out anew for each shape that passes its guards."""

import math
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
from clinfer_server.backends.opencl.compiler.descriptions import (
    Description,
    SizedWorkloads,
    Workloads,
    describe,
)
from clinfer_server.backends.opencl.compiler.empty_sizes import guarded_work
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Values
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant, InPlace, Tensor
from clinfer_server.backends.opencl.compiler.memory_plan import Block, plan_arena
from clinfer_server.backends.opencl.compiler.schedule import Schedule, check_elements
from clinfer_server.backends.opencl.compiler.size_function import (
    Number,
    SizeFunctionWriter,
    Slot,
    Term,
    tuple_of,
)
from clinfer_server.backends.protocol import NodeRefusedError, PartRefusedError, PlanInfo
from clinfer_server.graph.caches import find_caches

UNIT = 128
"""Tensors start on multiples of this many bytes, and offsets count in it."""

ARENA, FAULTS, FIRST_PORT = 0, 1, 2
"""Buffer indices: the arena, the fault flags, then a port for each input and output, then the weights."""

_LEAST_WORK_TO_TILE = 1_000_000
"""Operations or bytes. Kernels that all have fewer take as long as their launches, however they are tiled."""

Location: TypeAlias = tuple[int, Number]
"""A buffer index and an offset."""


class WeightKey(NamedTuple):
    key: Hashable


class Dispatch(NamedTuple):
    """One kernel's arguments and grid."""

    locations: Sequence[Location]
    sizes: Sequence[Number]
    groups: Number


@dataclass(frozen=True)
class PlanStep:
    """One kernel launch, before the weights have a place."""

    position: int
    kernel: str
    group_size: int
    groups: Number
    tensors: Sequence[Location | WeightKey]
    sizes: Sequence[Number]


class PlanLayout(NamedTuple):
    """A template's memory plan and sizes for one set of shapes."""

    info: PlanInfo
    workloads: SizedWorkloads
    numbers: Array
    """The value of each `Slot`."""
    may_skip: bool


def units(size: int) -> int:
    return -(-size // UNIT)


class Template:
    def __init__(
        self, schedule: Schedule, kernels: Sequence[Kernel], descriptions: Sequence[Description] = ()
    ) -> None:
        self.may_skip = bool(schedule.request and schedule.request.may_be_zero)
        """Whether a step may have no groups, because a count is 0."""
        works = [guarded_work(spec, schedule.guards) if self.may_skip else 1 for spec in schedule.specs]
        self.conditions = schedule.conditions()
        self.is_exact = not self.conditions.has_open_shapes
        self.is_fixed = self.is_exact and not self.conditions.derived
        """Whether every size is a literal in the kernels, so that no step has a `Slot`."""
        self.slicing = schedule.slicing
        self.in_place = set(_in_place(schedule))
        self._outputs = list(
            zip(schedule.graph.outputs, map(schedule.stored_as, schedule.outputs), strict=True)
        )
        self.fixed_shapes = [
            tuple(n if isinstance(n, int) else None for n in y.shape) for y in schedule.outputs
        ]
        """The outputs' shapes, with None for each open size."""
        descriptions = descriptions or list(describe(schedule, kernels))
        self.nodes = [each.node for each in descriptions]
        """For each step, the node to refuse if its kernel cannot run."""
        self.example_work = [(ix.evaluate(each.bytes), ix.evaluate(each.flops)) for each in descriptions]
        """Each step's bytes and operations."""
        self.faults = [each.checking_nodes for each in descriptions if each.checking_nodes]
        weights = {t.key: t for kernel in kernels for t in kernel.tensors if isinstance(t, Constant)}
        self._weight_bytes = sum(int(tensor.size) * tensor.dtype.itemsize for tensor in weights.values())
        self._open_inputs = _sizing_inputs(schedule)
        self._far = min((spec.target.heuristics.retiling_ratio for spec in schedule.specs), default=math.inf)
        limited = [spec.target.hardware for spec in schedule.specs if spec.target.options.may_refuse_part]
        self._max_arena_bytes = min((each.max_buffer_bytes for each in limited), default=math.inf)
        self._example_elements = sum(ix.evaluate(schedule.inputs[i].size) for i in self._open_inputs)

        writer = SizeFunctionWriter()
        slots: dict[str, Slot] = {}

        def number(term: Term) -> Number:
            return term % 2**32 if isinstance(term, int) else slots.setdefault(term, Slot(len(slots)))

        storage = _outside_arena(schedule, kernels)
        offsets, arena = _in_arena(schedule, kernels, storage, writer)
        storage |= {tensor: (ARENA, number(offset)) for tensor, offset in offsets.items()}
        self.steps = [
            PlanStep(
                position,
                kernel.name,
                kernel.grid.group_size,
                number(writer.unless_zero(writer.size(kernel.grid.groups), writer.size(works[position]))),
                [storage[tensor] for tensor in kernel.tensors],
                [number(writer.size(size)) for size in kernel.sizes],
            )
            for position, kernel in enumerate(kernels)
        ]
        self._workloads = Workloads(descriptions, writer)
        # The pace is only an estimate, so a network that may not use `cpu` is run whatever it says.
        paces = [pace for kernel in kernels if (pace := kernel.launching.pace)] if limited else []
        self._most_group_work = np.array([pace.group_rate * pace.timeout_seconds for pace in paces])
        results = (
            tuple_of(f"{name} & 0xFFFFFFFF" for name in slots),
            tuple_of(self._workloads.amounts),
            tuple_of(tuple_of(map(writer.size, tensor.shape)) for tensor in schedule.outputs),
            writer.maximum(writer.size(tensor.size) for tensor in (*offsets, *schedule.outputs)),
            arena,
        )
        self._sizes = writer.finish(tuple_of(results))

    def ratio(self, inputs: Sequence[Array]) -> float:
        """How many times larger the open inputs are than those that the kernels were tiled for."""
        elements = sum([inputs[position].size for position in self._open_inputs])
        return max(elements, 1) / max(self._example_elements, 1)

    def distance(self, inputs: Sequence[Array]) -> float:
        ratio = self.ratio(inputs)
        return max(ratio, 1 / ratio)

    def lay_out(self, values: Values, ratio: float = 1) -> PlanLayout:
        numbers, amounts, shapes, most_elements, arena = self._sizes(values)
        check_elements(most_elements)
        if (needed := arena * UNIT) > (limit := self._max_arena_bytes):
            reason = (
                f"its intermediate tensors need {needed:,} bytes; the device allows {limit:,} in one buffer"
            )
            raise PartRefusedError(next(filter(None, self.nodes), ""), reason)
        workloads = SizedWorkloads(self._workloads, amounts)
        if self._most_group_work.size:
            self._check_groups(workloads, numbers)
        # Smaller inputs take no longer than the example, so they have less to gain from new tiles.
        is_far = not self._far**-2 < ratio < self._far
        plan_info = PlanInfo(
            workloads=workloads,
            outputs=[TensorInfo(*port, shape) for port, shape in zip(self._outputs, shapes, strict=True)],
            weight_bytes=self._weight_bytes,
            arena_bytes=arena * UNIT,
            family=self._workloads,
            is_far_from_example=is_far and max(amounts, default=0) >= _LEAST_WORK_TO_TILE,
        )
        return PlanLayout(plan_info, workloads, np.array(numbers, np.uint32), self.may_skip)

    def _check_groups(self, workloads: SizedWorkloads, numbers: Sequence[int]) -> None:
        """A launch can be split between groups, but not within one."""
        counts = (step.groups for step in self.steps)
        groups = np.array([numbers[each.position] if isinstance(each, Slot) else each for each in counts])
        work = workloads.flops_and_bytes().sum(axis=1)
        for step in np.flatnonzero((groups > 0) & (work > self._most_group_work * groups)):
            reason = "one work-group of its kernel might run for so long that the driver resets the GPU"
            raise NodeRefusedError(self.nodes[step], reason)

    def dispatches(self, weights: Mapping[Hashable, Location]) -> list[Dispatch]:
        return [
            Dispatch(
                [weights[where.key] if isinstance(where, WeightKey) else where for where in step.tensors],
                step.sizes,
                step.groups,
            )
            for step in self.steps
        ]


def _sizing_inputs(schedule: Schedule) -> list[int]:
    """The open inputs whose sizes the tiles suit. In a decoder they are the tokens, not the caches."""
    tokens = find_caches(schedule.graph).tokens
    inputs = enumerate(zip(schedule.graph.inputs, schedule.inputs, strict=True))
    return [i for i, (name, x) in inputs if not isinstance(x.size, int) and (name in tokens or not tokens)]


def _outside_arena(schedule: Schedule, kernels: Sequence[Kernel]) -> dict[Tensor, Location | WeightKey]:
    """Where the ports, the fault flags and the weights are."""
    ports = (*schedule.inputs, *schedule.outputs)
    storage: dict[Tensor, Location | WeightKey] = {t: (FIRST_PORT + i, 0) for i, t in enumerate(ports)}
    storage |= {t: storage[t.memory] for kernel in kernels for t in kernel.tensors if isinstance(t, InPlace)}
    if schedule.slicing:
        storage |= dict.fromkeys(schedule.input_slices, (FIRST_PORT + schedule.slicing.position, 0))
    storage |= {fault: (FAULTS, i) for i, fault in enumerate(k.fault for k in kernels if k.fault)}
    storage |= {t: WeightKey(t.key) for kernel in kernels for t in kernel.tensors if isinstance(t, Constant)}
    return storage


def _in_arena(
    schedule: Schedule, kernels: Sequence[Kernel], elsewhere: Container[Tensor], writer: SizeFunctionWriter
) -> tuple[dict[Tensor, Term], Term]:
    """The offset of each intermediate, and the arena's size."""
    uses: dict[Tensor, list[int]] = {}
    for step, kernel in enumerate(kernels):
        for tensor in kernel.tensors:
            if tensor not in elsewhere:
                uses.setdefault(tensor, []).append(step)
    sizes = [ix.ceil_div(tensor.size * schedule.stored_as(tensor).itemsize, UNIT) for tensor in uses]
    pairs = zip(sizes, uses.values(), strict=True)
    blocks = [Block(ix.evaluate(size), steps[0], steps[-1]) for size, steps in pairs]
    offsets, arena = plan_arena(blocks, [writer.size(size) for size in sizes], writer)
    return dict(zip(uses, offsets, strict=True)), arena


def _in_place(schedule: Schedule) -> Iterator[tuple[int, int]]:
    """The pairs of an input and an output that may share memory. Only a schedule of one kernel has any."""
    for spec in schedule.specs if len(schedule.specs) == 1 else ():
        for position, tensor in enumerate(schedule.inputs):
            if spec.may_overwrite(tensor):
                yield position, schedule.outputs.index(spec.stores[0].tensor)
