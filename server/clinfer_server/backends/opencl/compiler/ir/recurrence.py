"""A recurrent layer as one tensor, whose kernel loops over the time steps."""

from collections.abc import Callable, Sequence
from functools import cached_property

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Reduce, Tensor, computed

Advance = Callable[[Size, Size, Sequence[Tensor]], Sequence[Tensor]]
"""From the time, the batch row and its states, to its next states. It may make only Maps and Reduces."""


class Recurrence(Tensor):
    """The states after each step, as [state, time, batch row, hidden unit]."""

    def __init__(self, initial: Sequence[Tensor], length: Size, advance: Advance, *, backwards: bool) -> None:
        (batch, width), dtype = initial[0].shape, ex.working_type(initial[0].dtype)
        self.count, self.row, self.unit = Variable(length), Variable(batch), Variable(width)
        self.time = length - 1 - self.count.index if backwards else self.count.index
        self.states = [Tensor((1, width), dtype) for _ in initial]
        self.first = [state[self.row.index, self.unit.index] for state in initial]
        results = advance(self.time, self.row.index, self.states)
        self.next = [result[0, self.unit.index] for result in results]
        self.body = [tensor for tensor in computed(results) if tensor.serial > self.states[-1].serial]
        super().__init__((len(initial), length, batch, width), dtype)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return *self.first, *(expr for part in self.body for expr in part.expressions)

    @property
    def operations(self) -> int:
        sums = (part.size * ix.count(part.reduced) for part in self.body if isinstance(part, Reduce))
        return int(2 * sum(sums) // (len(self.states) * self.unit.extent))

    @cached_property
    def sources(self) -> list[Tensor]:
        read = dict.fromkeys(load.tensor for load in ex.loads_in(*self.expressions))
        return [tensor for tensor in read if tensor not in (*self.states, *self.body)]
