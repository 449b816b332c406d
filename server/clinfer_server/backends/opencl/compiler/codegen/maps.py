"""The generator for Map: elementwise chains, copies, gathers and unrolled windows."""

import itertools
from collections.abc import Callable, Sequence

from clinfer_server.backends.opencl.compiler.codegen.grid import overlapping
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.codegen.nest import LoopNest, vector_width, widest_vector
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Map
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec


def write_map(
    writer: KernelWriter, variant: int, revise: Callable[[Sequence[ex.Substituter]], None] | None = None
) -> Grid:
    """`revise` is called before a tile is stored, with a substituter for each of its elements."""
    spec, anchor = writer.spec, writer.spec.sketch.anchor
    assert isinstance(anchor, Map)
    tile = {anchor.axes[axis]: length for axis, length in anchor.tile.items() if anchor.shape[axis] != 1}
    items = ix.evaluate(anchor.size // spec.target.hardware.vector_width // ix.product(tile.values()))
    is_optional = bool(tile) and spec.target.heuristics.tunes_windows
    if is_optional and (items < spec.target.items_to_saturate) != bool(variant):
        tile = {}
    nest = LoopNest(spec, apart=tile)
    across = next((axis for axis in reversed(nest.axes) if axis not in tile), Variable(1))
    overlaps = may_overlap(spec) and isinstance(across.extent, int)
    width = widest_vector(across, spec.target) if overlaps else vector_width(across.extent, spec.target)
    steps = {**dict.fromkeys(nest.axes, 1), **tile, across: width}
    loops = {axis: Variable(ix.extent(ix.ceil_div(axis.extent, step))) for axis, step in steps.items()}
    origin = {axis: loop.index * steps[axis] for axis, loop in loops.items()}

    def write_lanes(lane: Size) -> None:
        start = origin | {across: origin[across] + lane}
        offsets = itertools.product(*map(range, tile.values()))
        places = {
            o: nest.at(start | {a: start[a] + i for a, i in zip(tile, o, strict=True)}) for o in offsets
        }
        if revise:
            revise(list(places.values()))
        values = [at(spec.sketch.values[anchor]) for at in places.values()] if tile else []
        if all(map(_is_always_inside, ex.loads_in(*values))):
            for value in values:
                writer.value(value)
        write_tile(places, start, ())

    def write_tile(
        places: dict[tuple[int, ...], ex.Substituter], start: dict[Variable, Size], at: tuple[int, ...]
    ) -> None:
        """Each element's bounds check nests in that of the one before, so that it can reuse its values."""
        if len(at) == len(tile):
            return writer.store_all(spec.stores, places[at])
        axis = list(tile)[len(at)]

        def write_from(offset: int) -> None:
            write_tile(places, start, (*at, offset))
            if offset + 1 < tile[axis]:
                inside = ex.within(start[axis] + offset + 1, axis.extent)
                if inside is not ex.FALSE:
                    with writer.when(inside):
                        write_from(offset + 1)

        return write_from(0)

    with writer.over_grid(list(loops.values()), nest.work * int(ix.product(tile.values()))) as grid:
        if overlaps:
            origin[across] = overlapping(writer, loops[across].index, width, across.extent)
        writer.each_lane(origin[across], width if overlaps else across.extent, width, write_lanes)
    return grid._replace(method=anchor.method, variants=1 + is_optional)


def may_overlap(spec: KernelSpec) -> bool:
    """Whether the last vector may move back and repeat some results, in place of a tail."""
    return spec.target.heuristics.allows_vector_tails and not any(map(spec.may_overwrite, spec.sketch.inputs))


def _is_always_inside(load: ex.Expr) -> bool:
    return all(map(ix.is_within, load.index, load.tensor.shape))
