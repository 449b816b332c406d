"""A persistent RNN on a GPU: a work-group loops over each sequence, with its state in local memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.recurrence import write_recurrence, write_totals
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.compiler.ir.recurrence import Recurrence
from clinfer_server.backends.opencl.compiler.ir.tensor import Reduce, Tensor
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import Store
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter, group_size

MAX_LOOPED_WEIGHTS = 1 << 17
"""Up to this many, one work-group reads a time step's weights in less time than a launch takes."""


def write_gpu_recurrence(writer: GpuWriter, variant: int) -> Grid:
    layer = writer.spec.sketch.anchor
    assert isinstance(layer, Recurrence)
    return write_recurrence(writer, layer, _WorkGroup(writer, layer))


class _WorkGroup:
    """Runs each part of a time step as a loop that the work-items share, and then a barrier.

    Where there is no local memory, the group is one work-item, and the state is private.
    """

    def __init__(self, writer: GpuWriter, layer: Recurrence) -> None:
        widest = max(int(part.size) for part in layer.body)
        size = min(group_size(1 << 30, writer.target), max(64, 1 << (widest - 1).bit_length()))
        self.size = size if writer.spec.limits.local_memory else 1
        self._writer = writer

    def keep(self, tensor: Tensor) -> None:
        (self._writer.share if self.size > 1 else self._writer.declare)(tensor)

    def store(self, loop: Variable, stores: Sequence[Store]) -> None:
        with self._strided_loop(loop):
            for store in stores:
                self._writer.store(store, ex.Substituter({}))

    def reduce(self, part: Reduce) -> None:
        with self._strided_loop(part.axes[1]):
            write_totals(self._writer, part, [ex.Substituter({})], unroll=16)

    @contextmanager
    def _strided_loop(self, loop: Variable) -> Iterator[None]:
        with self._writer.loop(loop, "item", step=self.size, unroll=1):
            yield
        if self.size > 1:
            self._writer.line("barrier(CLK_LOCAL_MEM_FENCE);")
