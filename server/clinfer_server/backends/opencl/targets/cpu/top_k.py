"""Top-k on a CPU: a min-heap of the best so far, whose root rejects most of a long row a vector at a time."""

from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor, axes_of, index_of, view
from clinfer_server.backends.opencl.targets.cpu.tasks import over_tasks
from clinfer_server.backends.opencl.targets.cpu.writer import CpuWriter

_INSERTION_COST = 100


class TopK(Tensor):
    """For each row of signed integers, pairs of a key and its position: the `count` greatest, in order."""

    def __init__(self, keys: Tensor, count: Size) -> None:
        super().__init__((*keys.shape[:-1], count, 2), ex.INT64)
        self.axes = axes_of(keys.shape)
        self.key = keys[index_of(self.axes)]

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.key,)


def top_positions(keys: Tensor, count: Size) -> Tensor:
    pairs = TopK(keys, count)
    return view(pairs.shape[:-1], lambda i: pairs[(*i, 1)])


def write_top_k(writer: CpuWriter, variant: int) -> Grid:
    top_k, width = writer.spec.sketch.anchor, writer.target.hardware.vector_width
    assert isinstance(top_k, TopK)
    *rows, along = top_k.axes
    chunk, key_type = Variable(ix.extent(ix.ceil_div(along.extent, width))), c_type(top_k.key.dtype)
    start, count = chunk.index * width, writer.size(top_k.shape[-2])

    def offer(lane: Size) -> None:
        key = ex.substitute(top_k.key, {along: start + lane})
        first = writer.size(writer.first_lane(start + lane))
        is_better = writer.value(key > writer.named(worst, key.dtype, is_uniform=True))
        is_wanted = f"ANY({is_better})" if writer.varies(key) else is_better
        keys = writer.vector(key)
        with writer.block(f"if ({first} < {count} || {is_wanted})"):
            writer.line(f"const {c_type(key.dtype, writer.width)} keys = {keys};")
            writer.line(f"for (uint i = 0; i < {writer.width}; ++i)")
            writer.line(f"    offer({heap}, {count}, (Entry){{((const {key_type}*)&keys)[i], {first} + i}});")
            writer.line(f"{worst} = {heap}->key;")

    work = ix.evaluate(chunk.extent + top_k.shape[-2] * _INSERTION_COST)
    with over_tasks(writer, rows, work) as grid:
        pointer = writer.destination(top_k, top_k.address((*index_of(tuple(rows)), 0, 0)))
        heap, worst = writer.let("global Entry*", f"(global Entry*){pointer}"), writer.let(key_type, "0")
        with writer.loop(chunk):
            writer.each_lane(start, along.extent, width, offer)
        writer.line(f"sort_heap({heap}, {count});")
    return grid._replace(method="heap", slowdown=16)
