"""A recurrent layer on a CPU: a core for each row, with a step's tensors on its stack."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.nest import widest_vector
from clinfer_server.backends.opencl.compiler.codegen.recurrence import write_recurrence, write_totals
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.recurrence import Recurrence
from clinfer_server.backends.opencl.compiler.ir.tensor import Reduce, Tensor
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import Store
from clinfer_server.backends.opencl.targets.cpu.writer import CpuWriter

MOST_SUMS = 8
"""Vectors that a CPU adds to side by side, since each addition waits for the one before."""
_MOST_LOOPED = 1 << 15
"""Multiplications in a step. Past this, the cores gain by sharing it."""
_MOST_LOOPED_IF_OPEN = 1 << 20
"""Weights. The loop then takes up to twice as long, but spares a compile for each range of lengths."""


def is_better_looped(weights: int, length: Size, batch: Size, cores: int) -> bool:
    if isinstance(length, int):
        return ix.evaluate(batch) * weights <= _MOST_LOOPED
    rows = max(cores, _MOST_LOOPED_IF_OPEN // 2 // weights)
    return weights <= _MOST_LOOPED_IF_OPEN and batch <= rows


def write_cpu_recurrence(writer: CpuWriter, variant: int) -> Grid:
    layer = writer.spec.sketch.anchor
    assert isinstance(layer, Recurrence)
    return write_recurrence(writer, layer, _OneCore(writer))


class _OneCore:
    """It takes a row in vectors. Instead of a tail, the last ones move back and repeat some results."""

    size = 1

    def __init__(self, writer: CpuWriter) -> None:
        self._writer = writer

    def keep(self, tensor: Tensor) -> None:
        self._writer.declare(tensor)

    def store(self, loop: Variable, stores: Sequence[Store]) -> None:
        with self._vectors(loop, 1) as (at,):
            for store in stores:
                self._writer.store(store, at)

    def reduce(self, stage: Reduce) -> None:
        with self._vectors(stage.axes[1], MOST_SUMS) as places:
            write_totals(self._writer, stage, places, unroll=2)

    @contextmanager
    def _vectors(self, loop: Variable, most: int) -> Iterator[list[ex.Substituter]]:
        """Up to `most` neighbouring vectors at a time."""
        writer, length = self._writer, int(loop.extent)
        width = widest_vector(loop, writer.target)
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
