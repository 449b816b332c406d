"""The generator for Recurrence: all time steps in one kernel, with a work-group for each batch row.

A launch would take longer than a small step, and one loop serves sequences of every length. The target's
`RecurrenceGroup` decides where a step's tensors are kept, and how the work-items share and synchronise them.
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


class RecurrenceGroup(Protocol):
    """The work-items that take one row of the batch through every step."""

    size: int

    def keep(self, tensor: Tensor) -> None:
        """Allocate one step's tensor in memory that the whole group can read."""

    def store(self, loop: Variable, stores: Sequence[Store]) -> None:
        """Make the stores for each value of the loop, and make them visible to the group."""

    def reduce(self, part: Reduce) -> None:
        """Compute the part, and make it visible to the group."""


def write_recurrence(writer: KernelWriter, layer: Recurrence, group: RecurrenceGroup) -> Grid:
    unit = layer.unit.index
    writer.define(layer.row, "group")
    for tensor in (*layer.states, *layer.body):
        group.keep(tensor)
    group.store(layer.unit, [Store(s, (0, unit), x) for s, x in zip(layer.states, layer.first, strict=True)])
    with writer.loop(layer.count, unroll=1):
        for part in layer.body:
            if isinstance(part, Reduce):
                group.reduce(part)
            else:
                assert isinstance(part, Map)
                group.store(part.axes[1], [_store_of(part, part.expr)])
        results = []
        for number, (state, value) in enumerate(zip(layer.states, layer.next, strict=True)):
            results.append(Store(state, (0, unit), value))
            results.append(Store(layer, (number, layer.time, layer.row.index, unit), value))
        group.store(layer.unit, results)
    return Grid(layer.row.extent, group.size, "recurrence")


def _store_of(part: Map | Reduce, value: Expr) -> Store:
    return Store(part, (0, part.axes[1].index), value)


def write_totals(writer: KernelWriter, part: Reduce, places: Sequence[ex.Substituter], unroll: int) -> None:
    (combine, identity), (step,) = part.combiner, part.reduced
    names = [
        writer.let(c_type(identity.dtype, writer.width), writer.vector(identity), "total") for _ in places
    ]
    with writer.loop(step, unroll=unroll):
        for name, at in zip(names, places, strict=True):
            writer.line(
                f"{name} = {writer.vector(combine(writer.named(name, identity.dtype), at(part.expr)))};"
            )
    for name, at in zip(names, places, strict=True):
        writer.store(_store_of(part, writer.named(name, identity.dtype)), at)
