"""Tile fusion on a CPU: consecutive kernels run tile by tile, so that their intermediates stay in cache.

Each kernel's outer loops are cut into the same number of tiles. If every tile of one kernel reads only the
same tile of what those before it wrote, one task can run them all, with no halo and nothing recomputed. A
tensor that nothing else reads then shrinks to one tile. This joins Winograd's three steps, and depthwise
with pointwise layers.
"""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Axes,
    Constant,
    Join,
    Map,
    Matmul,
    Reduce,
    Tensor,
)
from clinfer_server.backends.opencl.compiler.ir.verified import CancellationCheck, VerifiedMap
from clinfer_server.backends.opencl.compiler.lowering.attention import Attention
from clinfer_server.backends.opencl.compiler.passes.fusion import MAX_ARGUMENTS, Accumulation
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import (
    KernelSpec,
    PrivateTile,
    Store,
    TileFusion,
)
from clinfer_server.backends.opencl.targets.cpu.block_lowering import BlockMatmul

# In bytes, for a core with 1 MB of cache to itself.
_CACHED = 50_000
"""Nothing is gained on a tensor that has less than this for each core."""
_MAX_TILE = 640_000
_BEST_TILE = 160_000
_MAX_WEIGHTS = 640_000

_MIN_ROWS = 12
_MIN_TILES_PER_CORE = 3
_MAX_MEMBERS = 4


def fuse(specs: Sequence[KernelSpec], outputs: Sequence[Tensor]) -> list[KernelSpec]:
    readers = Counter([*outputs, *(tensor for spec in specs for tensor in spec.sketch.inputs)])
    result: list[KernelSpec] = []
    while specs:
        length, count = 1, None
        while length < min(len(specs), _MAX_MEMBERS) and (found := _tile_count(specs[: length + 1])):
            length, count = length + 1, found
        result.append(_fused(specs[:length], count, readers) if count else specs[0])
        specs = specs[length:]
    return result


def _bytes(tensor: Tensor) -> int:
    return ix.evaluate(tensor.size) * tensor.dtype.itemsize


def _intermediates(writers: Sequence[KernelSpec], readers: Sequence[KernelSpec]) -> list[Tensor]:
    written = dict.fromkeys(store.tensor for spec in writers for store in spec.stores)
    return [tensor for tensor in written if any(tensor in spec.sketch.inputs for spec in readers)]


def _tile_count(specs: Sequence[KernelSpec]) -> int | None:
    """How many tiles suit these specs, or None if the last should not join the others."""
    cores = specs[0].target.hardware.compute_units
    if sum(map(_bytes, _intermediates(specs[:-1], specs[-1:]))) < _CACHED * cores:
        return None
    tensors = {tensor for spec in specs for tensor in (*spec.sketch.inputs, *(s.tensor for s in spec.stores))}
    verified = (spec.sketch.anchor for spec in specs if isinstance(spec.sketch.anchor, VerifiedMap))
    seldom_read = {load.tensor for each in verified for load in ex.loads_in(each.check.term)}
    weights = sum(_bytes(tensor) for tensor in tensors - seldom_read if isinstance(tensor, Constant))
    if len(tensors) > MAX_ARGUMENTS or weights > _MAX_WEIGHTS:
        return None
    intermediates = _intermediates(specs, specs)
    size = sum(map(_bytes, intermediates))

    def imbalance(count: int) -> float:
        return -(-count // cores) * cores / count - 1

    def cost(count: int) -> float:
        return imbalance(count) + 0.03 * abs(math.log2(size / count / _BEST_TILE))

    least = max(cores * _MIN_TILES_PER_CORE, size // _MAX_TILE)
    counts = set.intersection(*(set(_possible_counts(spec)) for spec in specs))
    for count in sorted((n for n in sorted(counts) if n >= least and imbalance(n) < 0.1), key=cost)[:3]:
        tile = Variable(count)
        if all(_stays_in_tile(spec, tile, intermediates) for spec in specs):
            return count
    return None


def _tileable_loops(spec: KernelSpec) -> dict[Variable, int]:
    """The loops that can be cut, from the outermost, and into how many parts at most."""
    anchor, axes = spec.sketch.anchor, spec.sketch.axes
    # Attention has tiles of its own, and each tile would unpack block weights again.
    if not isinstance(anchor, Map | Reduce | Matmul) or isinstance(anchor, Attention | BlockMatmul):
        return {}
    if isinstance(anchor, Matmul):
        axes = tuple(axis for axis in axes if axis not in anchor.columns)
    elif anchor.is_anchor or not spec.sketch.accumulations:
        axes = axes[:-1]  # vectors run along the last
    unrolled = (
        {anchor.axes[axis]: length for axis, length in anchor.tile.items()} if isinstance(anchor, Map) else {}
    )
    whole = itertools.takewhile(lambda axis: ix.is_multiple(axis.extent, unrolled.get(axis, 1)), axes)
    return {axis: int(axis.extent) // unrolled.get(axis, 1) for axis in whole}


def _possible_counts(spec: KernelSpec) -> Iterator[int]:
    """The numbers of equal tiles that suit the spec. A matmul needs enough rows for its micro-kernel."""
    rows = spec.sketch.anchor.rows if isinstance(spec.sketch.anchor, Matmul) else ()
    outer, row_count = 1, int(ix.count(rows))
    for axis, units in _tileable_loops(spec).items():
        for parts in (parts for parts in range(1, units + 1) if units % parts == 0):
            if axis in rows and parts > 1 and row_count // parts < _MIN_ROWS:
                return
            yield outer * parts
        outer, row_count = outer * units, row_count // units if axis in rows else row_count


def _cut(spec: KernelSpec, tile: Variable) -> tuple[dict[Variable, Variable], dict[Variable, Size]]:
    """For the outer loops: the shorter ones that replace them inside a tile, and their whole positions."""
    parts, left = {}, int(tile.extent)
    for axis, units in _tileable_loops(spec).items():
        parts[axis] = min(left, units)
        left //= parts[axis]
    shorter = {axis: Variable(axis.extent // count) for axis, count in parts.items()}
    starts = ix.unflatten(tile.index, list(parts.values()))
    moves = zip(shorter.items(), starts, strict=True)
    return shorter, {axis: start * new.extent + new.index for (axis, new), start in moves}


def _offset(tensor: Tensor, index: Shape, tile: Variable) -> Size:
    return tensor.address(index) - tile.index * (tensor.size // tile.extent)


def _stays_in_tile(spec: KernelSpec, tile: Variable, tensors: Sequence[Tensor]) -> bool:
    """Whether a tile of the spec touches no more than the same tile of these tensors."""
    at = ex.Substituter(_cut(spec, tile)[1])
    roots = (*spec.sketch.values.values(), *(each.term for each in spec.sketch.accumulations))
    if isinstance(anchor := spec.sketch.anchor, Matmul):
        roots += anchor.expressions
    elif isinstance(anchor, VerifiedMap):
        roots += anchor.check
    loads = [load for load in ex.loads_in(*roots) if load.tensor not in spec.sketch.values]
    if any(load.mask is not ex.TRUE for load in loads if load.tensor in tensors):
        return False
    places = [*((load.tensor, load.index) for load in loads), *((s.tensor, s.place) for s in spec.stores)]
    return all(
        isinstance(tensor.size, int)
        and tensor.size % tile.extent == 0
        and ix.is_within(_offset(tensor, tuple(map(at.size, index)), tile), tensor.size // tile.extent)
        for tensor, index in places
        if tensor in tensors
    )


def _fused(specs: Sequence[KernelSpec], count: int, readers: Counter[Tensor]) -> KernelSpec:
    tile = Variable(count)
    scratch = {
        tensor: PrivateTile([tensor.size // count], tensor.dtype)
        for tensor in _intermediates(specs, specs)
        if readers[tensor] == sum(tensor in spec.sketch.inputs for spec in specs)
        and not isinstance(tensor, Join)
    }
    sketch = copy.copy(
        next((spec for spec in specs if isinstance(spec.sketch.anchor, Matmul)), specs[0]).sketch
    )
    sketch.values = {tensor: value for spec in specs for tensor, value in spec.sketch.values.items()}
    sketch.inputs = {t: None for spec in specs for t in spec.sketch.inputs if t not in sketch.values}
    sketch.refusal = specs[0].sketch.refusal
    stores = [store for spec in specs for store in spec.stores if store.tensor not in scratch]
    fusion = TileFusion(tile, [_member(spec, tile, scratch) for spec in specs], list(scratch.values()))
    return replace(specs[0], sketch=sketch, stores=stores, tile_fusion=fusion)


def _member(spec: KernelSpec, tile: Variable, scratch: dict[Tensor, PrivateTile]) -> KernelSpec:
    """The spec for one tile."""
    shorter, moves = _cut(spec, tile)
    at = ex.Substituter(moves)

    def located(tensor: Tensor, index: Shape) -> tuple[Tensor, Shape]:
        return (scratch[tensor], (_offset(tensor, index, tile),)) if tensor in scratch else (tensor, index)

    def reload(load: Expr) -> Expr:
        tensor, index = located(load.tensor, load.index)
        return load if load.tensor in spec.sketch.values else tensor.load(index, load.mask)

    def moved(expr: Expr) -> Expr:
        return ex.rewrite(at(expr), loads=reload)

    sketch = copy.copy(old := spec.sketch)
    sketch.anchor = _shortened(old.anchor, shorter, moved)
    sketch.axes = tuple(shorter.get(axis, axis) for axis in old.axes)
    sketch.values = {**old.values, sketch.anchor: moved(old.values[old.anchor])}
    sketch.accumulations = [Accumulation(moved(r), moved(term), how) for r, term, how in old.accumulations]
    stores = [Store(*located(t, tuple(map(at.size, place))), moved(value)) for t, place, value in spec.stores]
    return replace(spec, sketch=sketch, stores=stores, is_tile_fused=True)


def _shortened(anchor: Tensor, shorter: dict[Variable, Variable], moved: Callable[[Expr], Expr]) -> Tensor:
    def replaced(axes: Axes) -> Axes:
        return tuple(shorter.get(axis, axis) for axis in axes)

    assert isinstance(anchor, Map | Reduce | Matmul)
    anchor = copy.copy(anchor)
    anchor.axes = replaced(anchor.axes)
    anchor.shape = tuple(axis.extent for axis in anchor.axes)
    if isinstance(anchor, Matmul):
        anchor.batch, anchor.rows = replaced(anchor.batch), replaced(anchor.rows)
        anchor.a, anchor.b = moved(anchor.a), moved(anchor.b)
    elif isinstance(anchor, VerifiedMap):
        anchor.check = CancellationCheck(*map(moved, anchor.check))
    return anchor
