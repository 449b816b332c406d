"""In-register transposes and interleaves, for a CPU's maps whose accesses run along different axes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from clinfer_server.backends.opencl.compiler.codegen.grid import overlapping
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.maps import may_overlap, write_map
from clinfer_server.backends.opencl.compiler.codegen.nest import LoopNest, widest_vector
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Map
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import Store
from clinfer_server.backends.opencl.targets.cpu.tasks import over_tasks
from clinfer_server.backends.opencl.targets.cpu.writer import MAX_SHUFFLED_STRIDE, CpuWriter

_MAX_INTERLEAVED = 3
_MIN_SIDE = 4


def write_cpu_map(writer: CpuWriter, variant: int) -> Grid:
    anchor = writer.spec.sketch.anchor
    assert isinstance(anchor, Map)
    is_tiled = any(anchor.shape[axis] != 1 for axis in anchor.tile)
    if (
        may_overlap(writer.spec)
        and not is_tiled
        and (grid := _write_transposing(writer, LoopNest(writer.spec)))
    ):
        return grid._replace(method=anchor.method)
    return write_map(writer, variant)


def _write_transposing(writer: CpuWriter, nest: LoopNest) -> Grid | None:
    """Writes nothing, and gives None, if plain vectors along the last loop are as good."""
    if len(nest.axes) < 2 or not isinstance((across := nest.axes[-1]).extent, int):
        return None
    long = [axis for axis in nest.axes[:-1] if isinstance(axis.extent, int) and axis.extent >= _MIN_SIDE]
    if across.extent <= _MAX_INTERLEAVED:
        return _write_interleaved(writer, nest) if nest.axes[-2] in long else None
    at, stores = nest.at({}), writer.spec.stores
    loads = ex.loads_in(*(store.value for store in stores))
    for down in reversed(long):

        def runs_down(address: Size, least_stride: int, down: Variable = down) -> bool:
            stride = ix.stride_of(at.size(address), across)
            is_far = stride is not None and ix.evaluate(stride) > least_stride
            return is_far and ix.stride_of(at.size(address), down) == 1

        transposed_loads = [load for load in loads if runs_down(load.address, MAX_SHUFFLED_STRIDE)]
        transposed_stores = [store for store in stores if runs_down(store.address, 1)]
        if transposed_loads or transposed_stores:
            return _write_squares(writer, nest, down, transposed_loads, transposed_stores)
    return None


@contextmanager
def _over_tiles(
    writer: CpuWriter, nest: LoopNest, sides: dict[Variable, int]
) -> Iterator[tuple[Grid, dict[Variable, Size]]]:
    """Gives where each tile starts. The last one on an axis moves back, and repeats some results."""
    tiles = {axis: Variable(ix.ceil_div(axis.extent, side)) for axis, side in sides.items()}
    loops = [*(axis for axis in nest.axes if axis not in sides), *tiles.values()]
    with over_tasks(writer, loops, nest.work * min(sides.values())) as grid:
        yield grid, {axis: overlapping(writer, tiles[axis].index, sides[axis], axis.extent) for axis in sides}


def _write_squares(
    writer: CpuWriter, nest: LoopNest, down: Variable, loads: Sequence[ex.Expr], stores: Sequence[Store]
) -> Grid:
    """These loads and stores run `down`. Each is moved as a square of vectors, which is transposed."""
    across = nest.axes[-1]
    side = min(widest_vector(axis, writer.target) for axis in (down, across))

    @contextmanager
    def each_vector(along: Variable, other: Variable) -> Iterator[tuple[str, ex.Substituter]]:
        with writer.loop(row := Variable(side)), writer.lanes(side) as lane:
            yield (
                writer.size(row.index),
                nest.at({along: start[along] + lane, other: start[other] + row.index}),
            )

    def square(value: ex.Expr) -> str:
        writer.line(f"{c_type(value.dtype, side)} {(name := writer.fresh('square'))}[{side}];")
        return name

    def transpose(name: str, value: ex.Expr) -> None:
        writer.line(f"TRANSPOSE({c_type(value.dtype, side)}, {side}, {name});")

    with _over_tiles(writer, nest, {down: side, across: side}) as (grid, start):
        read, written = {load: square(load) for load in loads}, {s: square(s.value) for s in stores}
        for load, name in read.items():
            with each_vector(down, across) as (row, at):
                writer.line(f"{name}[{row}] = {writer.vector(at(load))};")
            transpose(name, load)
        with each_vector(across, down) as (row, at):
            for load, name in read.items():
                writer.assume(at(load), f"{name}[{row}]")
            writer.store_all((store for store in writer.spec.stores if store not in written), at)
            for store, name in written.items():
                writer.line(f"{name}[{row}] = {writer.vector(at(store.value))};")
        for store, name in written.items():
            transpose(name, store.value)
            with each_vector(down, across) as (row, at):
                writer.write(store.tensor, at.size(store.address), f"{name}[{row}]")
    return grid


def _write_interleaved(writer: CpuWriter, nest: LoopNest) -> Grid:
    """The last loop is too short for vectors, as a pixel's colours are. So they run along the one before."""
    *_, along, short = nest.axes
    width, count = widest_vector(along, writer.target), int(short.extent)
    with _over_tiles(writer, nest, {along: width}) as (grid, start), writer.lanes(width) as lane:
        places = [nest.at({along: start[along] + lane, short: i}) for i in range(count)]
        for store in writer.spec.stores:
            address = nest.at({}).size(store.address)
            if (ix.stride_of(address, along), ix.stride_of(address, short)) != (count, 1):
                for at in places:
                    writer.store(store, at)
                continue
            type_name = c_type(store.value.dtype, width)
            vectors = [writer.let(f"const {type_name}", writer.vector(at(store.value))) for at in places]
            picks = [(number, i) for i in range(width) for number in range(count)]
            itemsize = 4 if store.value.dtype == ex.BOOL else store.value.dtype.itemsize
            first = writer.first_lane(places[0].size(store.address))
            for offset in range(0, count * width, width):
                mixed = writer.shuffle(vectors, picks[offset : offset + width], itemsize)
                writer.write(store.tensor, first + offset + lane, mixed)
    return grid
