"""Plan templates: a compiled schedule without its IR, laid out anew for each shape that passes its guards."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from clinfer.tensor_info import TensorInfo
from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
from clinfer_server.backends.opencl.compiler.conditions import Conditions
from clinfer_server.backends.opencl.compiler.descriptions import SizedWorkloads, describe
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Values
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant, Tensor
from clinfer_server.backends.opencl.compiler.memory_plan import Block, plan_arena
from clinfer_server.backends.opencl.compiler.schedule import Schedule, check_elements
from clinfer_server.backends.protocol import PlanInfo

UNIT = 128
"""Tensors start on multiples of this many bytes, and offsets count in it."""

ARENA, FAULTS, FIRST_PORT = 0, 1, 2
"""Buffer indices: the arena, the fault flags, then a port for each input and output, then the weights."""


Location: TypeAlias = tuple[int, int]
"""A buffer index and an offset. Plans hold very many, and the garbage collector skips only plain tuples."""


class Intermediate(NamedTuple):
    """A tensor in the arena, and the first and last steps that use it."""

    elements: Size
    itemsize: int
    first: int
    last: int


class WeightKey(NamedTuple):
    key: Hashable


class Dispatch(NamedTuple):
    """One kernel's arguments and grid, for one shape."""

    locations: Sequence[Location]
    sizes: Sequence[int]
    groups: int


Dispatches: TypeAlias = tuple[tuple[Sequence[Location], Sequence[int], int], ...]
"""The fields of each step's Dispatch, as plain tuples for the same reason."""


@dataclass(frozen=True)
class PlanStep:
    """One kernel launch, in terms of the open sizes."""

    kernel: str
    group_size: int
    groups: Size
    tensors: Sequence[Location | WeightKey | int]
    """An int is a position among the template's intermediates."""
    sizes: Sequence[Size]


@dataclass(frozen=True)
class PlanLayout:
    """A template's memory plan and sizes for one set of shapes."""

    info: PlanInfo
    offsets: Sequence[int]
    values: Values


def units(size: int) -> int:
    return -(-size // UNIT)


class Template:
    def __init__(self, schedule: Schedule, kernels: Sequence[Kernel]) -> None:
        dtypes = [schedule.stored_as(tensor) for tensor in schedule.inputs]
        self.conditions = Conditions(schedule.inputs, dtypes, schedule.guards, schedule.request)
        self.is_exact = not self.conditions.has_open_shapes
        self.is_fixed = self.is_exact and not self.conditions.derived
        """Whether every size is a literal in the kernels."""
        self._outputs = [
            (n, schedule.stored_as(t), t.shape)
            for n, t in zip(schedule.graph.outputs, schedule.outputs, strict=True)
        ]
        self._descriptions = list(describe(schedule, kernels))
        self.in_place = set(_in_place(schedule))
        self.faults = [each.checking_nodes for each in self._descriptions if each.checking_nodes]

        ports = (*schedule.inputs, *schedule.outputs)
        storage: dict[Tensor, Location | WeightKey | int] = {
            t: (FIRST_PORT + i, 0) for i, t in enumerate(ports)
        }
        self.slicing = schedule.slicing
        if self.slicing:
            storage |= dict.fromkeys(schedule.input_slices, (FIRST_PORT + self.slicing.position, 0))
        storage |= {fault: (FAULTS, i) for i, fault in enumerate(k.fault for k in kernels if k.fault)}
        self._intermediates: list[Intermediate] = []
        weights = {}
        for step, kernel in enumerate(kernels):
            for tensor in kernel.tensors:
                if isinstance(tensor, Constant):
                    storage[tensor] = WeightKey(tensor.key)
                    weights[tensor.key] = int(tensor.size) * tensor.dtype.itemsize
                elif tensor not in storage:
                    storage[tensor] = len(self._intermediates)
                    self._intermediates.append(
                        Intermediate(tensor.size, schedule.stored_as(tensor).itemsize, step, step)
                    )
                elif isinstance(position := storage[tensor], int):
                    self._intermediates[position] = self._intermediates[position]._replace(last=step)
        self._weight_bytes = sum(weights.values())
        self.steps = [
            PlanStep(k.name, k.grid.group_size, k.grid.groups, [storage[t] for t in k.tensors], k.sizes)
            for k in kernels
        ]

    def lay_out(self, values: Values) -> PlanLayout:
        shapes = [tuple(ix.evaluate(size, values) for size in shape) for _, _, shape in self._outputs]
        counts = [ix.evaluate(each.elements, values) for each in self._intermediates]
        check_elements(max((*counts, *(int(ix.product(shape)) for shape in shapes)), default=0))
        pairs = zip(counts, self._intermediates, strict=True)
        offsets, size = plan_arena(
            [Block(units(n * each.itemsize), each.first, each.last) for n, each in pairs]
        )
        plan_info = PlanInfo(
            workloads=SizedWorkloads(self._descriptions, values),
            outputs=[
                TensorInfo(n, dtype, shape)
                for (n, dtype, _), shape in zip(self._outputs, shapes, strict=True)
            ],
            weight_bytes=self._weight_bytes,
            arena_bytes=size * UNIT,
        )
        return PlanLayout(plan_info, offsets, values)

    def dispatches(self, layout: PlanLayout, weights: Mapping[Hashable, Location]) -> Dispatches:
        def locate(where: Location | WeightKey | int) -> Location:
            if isinstance(where, int):
                return ARENA, layout.offsets[where]
            return weights[where.key] if isinstance(where, WeightKey) else where

        return tuple(
            (
                tuple(map(locate, step.tensors)),
                tuple(ix.evaluate(size, layout.values) % 2**32 for size in step.sizes),
                ix.evaluate(step.groups, layout.values),
            )
            for step in self.steps
        )


def _in_place(schedule: Schedule) -> Iterator[tuple[int, int]]:
    """The pairs of an input and an output that may share memory. Only a schedule of one kernel has any."""
    for spec in schedule.specs if len(schedule.specs) == 1 else ():
        for position, tensor in enumerate(schedule.inputs):
            if spec.may_overwrite(tensor):
                yield position, schedule.outputs.index(spec.stores[0].tensor)
