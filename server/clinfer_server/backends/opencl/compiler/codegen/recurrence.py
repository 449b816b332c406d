"""Every step of a recurrent layer in one kernel, with a work-group for each row of the batch.

A launch would take longer than a small step, and one loop serves sequences of every length. On a GPU a step's
tensors lie in local memory, and a barrier follows each of them. On a CPU they lie on the stack.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from clinfer_server.backends.opencl.compiler.codegen.grid import group_size
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid, Store
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.codegen.nest import widest_vector
from clinfer_server.backends.opencl.compiler.codegen.table import generator
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Map, Reduce, Tensor
from clinfer_server.backends.opencl.compiler.passes.fusion import computed

MOST_SUMS = 8
"""Vectors that a CPU adds to side by side, since each addition waits for the one before."""

Advance = Callable[[Size, Size, Sequence[Tensor]], Sequence[Tensor]]
"""From the time, the row and that row's states, to its next states. It may make maps and plain reductions."""


class Recurrence(Tensor):
    """Indexed by the state's number, the time, the row and the place: the states after each step."""

    def __init__(self, initial: Sequence[Tensor], length: Size, advance: Advance, *, backwards: bool) -> None:
        (batch, width), dtype = initial[0].shape, ex.working_type(initial[0].dtype)
        self.count, self.row, self.place = Variable(length), Variable(batch), Variable(width)
        self.time = length - 1 - self.count.index if backwards else self.count.index
        self.states = [Tensor((1, width), dtype) for _ in initial]
        self.first = [state[self.row.index, self.place.index] for state in initial]
        results = advance(self.time, self.row.index, self.states)
        self.next = [result[0, self.place.index] for result in results]
        self.stages = [tensor for tensor in computed(results) if tensor.serial > self.states[-1].serial]
        super().__init__((len(initial), length, batch, width), dtype)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return *self.first, *(expr for stage in self.stages for expr in stage.expressions)

    @property
    def operations(self) -> int:
        sums = (stage.size * ix.count(stage.reduced) for stage in self.stages if isinstance(stage, Reduce))
        return int(2 * sum(sums) // (len(self.states) * self.place.extent))

    @cached_property
    def sources(self) -> list[Tensor]:
        read = dict.fromkeys(load.tensor for load in ex.loads_in(*self.expressions))
        return [tensor for tensor in read if tensor not in (*self.states, *self.stages)]


@generator(Recurrence)
def write_recurrence(writer: KernelWriter, variant: int) -> Grid:
    layer = writer.job.sketch.anchor
    assert isinstance(layer, Recurrence)
    team = _OneCore(writer) if writer.job.target.is_cpu else _Group(writer, layer)
    place = layer.place.index
    writer.define(layer.row, "group")
    for tensor in (*layer.states, *layer.stages):
        team.keep(tensor)
    team.store(layer.place, [Store(s, (0, place), x) for s, x in zip(layer.states, layer.first, strict=True)])
    with writer.loop(layer.count, unroll=1):
        for stage in layer.stages:
            if isinstance(stage, Reduce):
                team.reduce(stage)
            else:
                assert isinstance(stage, Map)
                team.store(stage.axes[1], [_whole(stage, stage.expr)])
        results = []
        for number, (state, value) in enumerate(zip(layer.states, layer.next, strict=True)):
            results.append(Store(state, (0, place), value))
            results.append(Store(layer, (number, layer.time, layer.row.index, place), value))
        team.store(layer.place, results)
    return Grid(layer.row.extent, team.size, "recurrence")


class _Group:
    """A GPU's work-items, which take a row's elements in turn."""

    def __init__(self, writer: KernelWriter, layer: Recurrence) -> None:
        widest = max(int(stage.size) for stage in layer.stages)
        self.size = min(group_size(1 << 30, writer.job.target), max(64, 1 << (widest - 1).bit_length()))
        self._writer, self.keep = writer, writer.share

    def store(self, loop: Variable, stores: Sequence[Store]) -> None:
        with self._together(loop):
            for store in stores:
                self._writer.store(store, ex.Substituter({}))

    def reduce(self, stage: Reduce) -> None:
        with self._together(stage.axes[1]):
            _write_totals(self._writer, stage, [ex.Substituter({})], unroll=16)

    @contextmanager
    def _together(self, loop: Variable) -> Iterator[None]:
        with self._writer.loop(loop, "item", step=self.size, unroll=1):
            yield
        self._writer.line("barrier(CLK_LOCAL_MEM_FENCE);")


class _OneCore:
    """It takes a row in vectors. Instead of a tail, the last ones move back and repeat some results."""

    size = 1

    def __init__(self, writer: KernelWriter) -> None:
        self._writer, self.keep = writer, writer.declare

    def store(self, loop: Variable, stores: Sequence[Store]) -> None:
        with self._vectors(loop, 1) as (at,):
            for store in stores:
                self._writer.store(store, at)

    def reduce(self, stage: Reduce) -> None:
        with self._vectors(stage.axes[1], MOST_SUMS) as places:
            _write_totals(self._writer, stage, places, unroll=2)

    @contextmanager
    def _vectors(self, loop: Variable, most: int) -> Iterator[list[ex.Substituter]]:
        """Up to `most` neighbouring vectors at a time."""
        writer, length = self._writer, int(loop.extent)
        width = widest_vector(loop, writer.job.target)
        vectors = math.ceil(length / width)
        count = math.ceil(vectors / math.ceil(vectors / most))
        block = Variable(math.ceil(vectors / count))
        with writer.loop(block, unroll=1):
            starts = [(block.index * count + vector) * width for vector in range(count)]
            if length % (count * width):
                last = length - width
                starts = [writer.variable(last + 1, f"min({writer.size(s)}, {last}u)") for s in starts]
            with writer.lanes(width) as lane:
                yield [ex.Substituter({loop: start + lane}) for start in starts]


def _whole(stage: Map | Reduce, value: Expr) -> Store:
    return Store(stage, (0, stage.axes[1].index), value)


def _write_totals(writer: KernelWriter, stage: Reduce, places: Sequence[ex.Substituter], unroll: int) -> None:
    (combine, identity), (step,) = stage.combiner, stage.reduced
    names = [
        writer.let(c_type(identity.dtype, writer.width), writer.vector(identity), "total") for _ in places
    ]
    with writer.loop(step, unroll=unroll):
        for name, at in zip(names, places, strict=True):
            writer.line(
                f"{name} = {writer.vector(combine(writer.named(name, identity.dtype), at(stage.expr)))};"
            )
    for name, at in zip(names, places, strict=True):
        writer.store(_whole(stage, writer.named(name, identity.dtype)), at)
