"""Every step of a recurrent layer in one kernel, with a work-group for each row of the batch.

A launch would take longer than a small step, and one loop serves sequences of every length. On a GPU a step's
tensors lie in local memory, and a barrier follows each of them. On a CPU they lie on the stack.
"""

from collections.abc import Sequence
from typing import Protocol

from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.compiler.ir.recurrence import Recurrence
from clinfer_server.backends.opencl.compiler.ir.tensor import Map, Reduce, Tensor
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import Store


class Team(Protocol):
    """The work-items that take one row of the batch through every step."""

    size: int

    def keep(self, tensor: Tensor) -> None:
        """Give one step's tensor memory that the whole team reaches."""

    def store(self, loop: Variable, stores: Sequence[Store]) -> None: ...

    def reduce(self, stage: Reduce) -> None: ...


def write_recurrence(writer: KernelWriter, layer: Recurrence, team: Team) -> Grid:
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


def _whole(stage: Map | Reduce, value: Expr) -> Store:
    return Store(stage, (0, stage.axes[1].index), value)


def write_totals(writer: KernelWriter, stage: Reduce, places: Sequence[ex.Substituter], unroll: int) -> None:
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
