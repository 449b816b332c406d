"""A persistent RNN on a CPU: a core loops over each sequence, with its state on the stack."""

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

ACCUMULATORS = 8
"""Independent vector sums, to hide the latency of each addition."""
_MAX_LOOPED_WORK = 1 << 15
"""Multiplications in a time step. Past this, the cores gain by sharing each step."""
_MAX_LOOPED_WEIGHTS = 1 << 20
"""Weights, if the length is open. The loop may take twice as long, but one compile serves every length."""


def should_loop(weights: int, length: Size, batch: Size, cores: int) -> bool:
    if isinstance(length, int):
        return ix.evaluate(batch) * weights <= _MAX_LOOPED_WORK
    rows = max(cores, _MAX_LOOPED_WEIGHTS // 2 // weights)
    return weights <= _MAX_LOOPED_WEIGHTS and batch <= rows


def write_cpu_recurrence(writer: CpuWriter, variant: int) -> Grid:
    layer = writer.spec.sketch.anchor
    assert isinstance(layer, Recurrence)
    return write_recurrence(writer, layer, _OneCore(writer))


class _OneCore:
    """Runs each part as a loop of vectors. Instead of a tail, the last ones overlap those before."""

    size = 1

    def __init__(self, writer: CpuWriter) -> None:
        self._writer = writer

    def keep(self, tensor: Tensor) -> None:
        self._writer.declare(tensor)

    def store(self, loop: Variable, stores: Sequence[Store]) -> None:
        with self._vectors(loop, 1) as (at,):
            for store in stores:
                self._writer.store(store, at)

    def reduce(self, part: Reduce) -> None:
        with self._vectors(part.axes[1], ACCUMULATORS) as places:
            write_totals(self._writer, part, places, unroll=2)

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
