"""Transposed convolution with few filters on a CPU, by polyphase decomposition."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant, Tensor, axes_of, index_of, view
from clinfer_server.backends.opencl.compiler.ir.verified import CancellationCheck, VerifiedMap
from clinfer_server.backends.opencl.compiler.lowering.operators.transposed import covering, overlap_count
from clinfer_server.backends.opencl.compiler.lowering.window_geometry import (
    FEW_CHANNELS,
    WindowDimension,
    window_dimensions,
)
from clinfer_server.backends.opencl.compiler.target import Target


def lower_transposed(
    x: Tensor, w: Tensor, window: Sequence[WindowDimension], group: int, target: Target
) -> Tensor | None:
    """None unless the filters are few and the windows overlap."""
    has_few_filters = group == 1 and ix.evaluate(w.shape[1]) < FEW_CHANNELS
    overlap = max(map(overlap_count, window)) > 1 and all(s.dilation == 1 and s.before >= 0 for s in window)
    if has_few_filters and overlap and isinstance(w, Constant) and ex.working_type(w.dtype) == ex.FLOAT32:
        return _by_phases(x, w, window, target)
    return None


def _by_phases(x: Tensor, w: Constant, window: Sequence[WindowDimension], target: Target) -> Tensor:
    """One plain convolution with a set of filters for each phase of the stride, which fills the vectors."""
    (channels, filters), rank = map(int, w.shape[:2]), len(window)
    overlaps, strides = list(map(overlap_count, window)), [dim.stride for dim in window]
    shape = (math.prod(strides) * filters, channels, *overlaps)

    def make() -> Array:
        spare = [(0, count * dim.stride - dim.taps) for count, dim in zip(overlaps, window, strict=True)]
        sides = itertools.chain(*zip(overlaps, strides, strict=True))
        taps = np.pad(w.make(), [(0, 0), (0, 0), *spare]).reshape(channels, filters, *sides)
        windows, phases = (range(first, 2 + 2 * rank, 2) for first in (2, 3))
        return np.flip(taps, tuple(windows)).transpose(*phases, 1, 0, *windows).reshape(shape)

    after = [(dim.before + dim.size - 1) // dim.stride + 1 - dim.outputs for dim in window]
    pads = [*(count - 1 for count in overlaps), *(pad if pad > 0 else 0 for pad in after)]
    weights = Constant((w.key, "phases", *strides), shape, w.dtype, make)
    phased = target.lower_convolution(x, weights, window_dimensions(x.shape[2:], overlaps, pads=pads), 1)

    def element(i: Shape) -> Expr:
        positions = [place + dim.before for place, dim in zip(i[2:], window, strict=True)]
        places, phase = zip(*((p // n, p % n) for p, n in zip(positions, strides, strict=True)), strict=True)
        return phased[(i[0], ix.flatten((*phase, i[1]), (*strides, filters)), *places)]

    result = view((x.shape[0], filters, *(dim.size for dim in window)), element, x.dtype)
    return _verified(result, x, w, window) if any(s.taps % s.stride for s in window) else result


def _verified(phased: Tensor, x: Tensor, w: Tensor, window: Sequence[WindowDimension]) -> Tensor:
    """The zeros that pad the shorter phases spread a NaN or an infinity, so such sums are recomputed."""
    axes, summed = axes_of(phased.shape), axes_of((*map(overlap_count, window), x.shape[1]))
    (n, f, *positions), (*nth, c) = index_of(axes), index_of(summed)
    places, taps, exists = zip(*map(covering, window, positions, nth), strict=True)
    term = ex.masked(reduce(Expr.__and__, exists), x[(n, c, *places)] * w[(c, f, *taps)])
    value = phased[index_of(axes)]
    check = CancellationCheck(term, ex.apply("fabs", value))
    return VerifiedMap(axes, value, check, summed, x.dtype, order=tuple(range(x.rank)), method="phases")
