"""Every step of a small recurrent layer in one launch on a GPU, with a work-group for each row of the batch.

A launch would take longer than such a step. Here a step's tensors lie in local memory, and a barrier follows
each of them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from clinfer_server.backends.opencl.fusion import computed
from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir import index as ix
from clinfer_server.backends.opencl.ir.expr import Expr
from clinfer_server.backends.opencl.ir.index import Size, Variable
from clinfer_server.backends.opencl.ir.tensor import Map, Reduce, Tensor
from clinfer_server.backends.opencl.kernels.grid import group_size
from clinfer_server.backends.opencl.kernels.kernel import Grid, Store
from clinfer_server.backends.opencl.kernels.memory import KernelWriter
from clinfer_server.backends.opencl.kernels.table import generator
from clinfer_server.backends.opencl.kernels.writer import c_type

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
    widest = max(int(stage.size) for stage in layer.stages)
    size = min(group_size(1 << 30, writer.job.target), max(64, 1 << (widest - 1).bit_length()))
    place, here = layer.place.index, ex.Substituter({})

    @contextmanager
    def together(loop: Variable) -> Iterator[None]:
        with writer.loop(loop, "item", step=size, unroll=1):
            yield
        writer.line("barrier(CLK_LOCAL_MEM_FENCE);")

    writer.define(layer.row, "group")
    for tensor in (*layer.states, *layer.stages):
        writer.share(tensor)
    with together(layer.place):
        for state, value in zip(layer.states, layer.first, strict=True):
            writer.store(Store(state, (0, place), value), here)
    with writer.loop(layer.count, unroll=1):
        for stage in layer.stages:
            assert isinstance(stage, Map | Reduce)
            with together(stage.axes[1]):
                value = _total(writer, stage) if isinstance(stage, Reduce) else stage.expr
                writer.store(Store(stage, (0, stage.axes[1].index), value), here)
        with together(layer.place):
            for number, (state, value) in enumerate(zip(layer.states, layer.next, strict=True)):
                writer.store(Store(state, (0, place), value), here)
                writer.store(Store(layer, (number, layer.time, layer.row.index, place), value), here)
    return Grid(layer.row.extent, size, "recurrence")


def _total(writer: KernelWriter, stage: Reduce) -> Expr:
    (combine, identity), (step,) = stage.combiner, stage.reduced
    name = writer.let(c_type(identity.dtype), writer.value(identity), "total")
    with writer.loop(step, unroll=16):
        writer.line(f"{name} = {writer.value(combine(writer.named(name, identity.dtype), stage.expr))};")
    return writer.named(name, identity.dtype)
