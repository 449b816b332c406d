"""Batch slicing, which overlaps a large input's upload with computing on the part that has arrived.

The first kernels are repeated for a few slices of the batch, and write into the tensors that the rest read.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from clinfer_server.backends.opencl.compiler.costs import Rates
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Alias,
    Constant,
    Input,
    Map,
    Matmul,
    Reduce,
    Tensor,
    copy,
)
from clinfer_server.backends.opencl.compiler.passes.fusion import KernelSketch, fuse

_SLICES = 4
_MIN_GAIN_SECONDS = 50e-6
"""The gain must cover the extra uploads, and kernels that no longer saturate the device."""


class Slicing(NamedTuple):
    """The position of the sliced input, and where each slice ends in its bytes and in the plan's steps."""

    position: int
    byte_ends: Sequence[int]
    step_ends: Sequence[int]


class SlicedSketches(NamedTuple):
    sketches: list[KernelSketch]
    input_slices: Sequence[Input] = ()
    slicing: Slicing | None = None


def slice_for_overlap(
    sketches: list[KernelSketch], inputs: Sequence[Input], outputs: Sequence[Tensor], rates: Rates
) -> SlicedSketches:
    """The sketches, sliced if the cost model predicts a gain. Every size must be fixed."""
    source = max(inputs, key=_bytes, default=None)
    if source is None or not source.rank or (batch := int(source.shape[0])) < 2:
        return SlicedSketches(sketches)
    count = min(_SLICES, batch)
    if not (length := _best_length(sketches, source, count, rates)):
        return SlicedSketches(sketches)
    head, rest = sketches[:length], sketches[length:]
    needed = {*outputs, *(tensor for sketch in rest for tensor in sketch.inputs)}
    tensors = sorted(
        (tensor for sketch in head for tensor in sketch.values), key=lambda tensor: tensor.serial
    )
    ends = [batch * (number + 1) // count for number in range(count)]
    slices, per_slice = [], []
    for start, end in itertools.pairwise([0, *ends]):
        slices.append(Input((end - start, *source.shape[1:]), source.example))
        per_slice.append(fuse(list(_results(tensors, needed, {source: slices[-1]}, start))))
    slicing = Slicing(
        inputs.index(source),
        [_bytes(source) // batch * end for end in ends],
        list(itertools.accumulate(map(len, per_slice))),
    )
    return SlicedSketches([*itertools.chain(*per_slice), *rest], slices, slicing)


def _bytes(tensor: Tensor) -> int:
    return int(tensor.size) * tensor.dtype.itemsize


def _best_length(sketches: Sequence[KernelSketch], source: Input, count: int, rates: Rates) -> int:
    """How many leading kernels to repeat for each slice, or 0.

    They must include every kernel that reads the input, since it exists only as slices.
    """
    upload, busy, extra = _bytes(source) / rates.bus_bytes, 0.0, 0.0
    least = max((n for n, sketch in enumerate(sketches, 1) if source in sketch.inputs), default=1)
    gains, sliced = {0: _MIN_GAIN_SECONDS}, set[Tensor]([source])
    # A slice's kernels must be launched by the time that the next slice arrives.
    for length, sketch in enumerate(sketches[: int(upload / count / rates.busy_launch_seconds)], 1):
        sliced |= sketch.values.keys()
        if not all(_keeps_samples_apart(tensor, source, sliced) for tensor in sketch.values):
            break
        reads = [
            (tensor in sliced, int(tensor.size) * rates.element_bytes)
            for tensor in (*sketch.inputs, sketch.anchor)
        ]
        in_parts, whole = (sum(size for is_cut, size in reads if is_cut == kind) for kind in (True, False))
        busy += rates.seconds(in_parts, int(sum(tensor.flops for tensor in sketch.values)))
        extra += rates.kernel_seconds + rates.seconds(whole, 0)  # every slice reads all the weights
        if length >= least:
            gains[length] = (min(busy, upload) / count - extra) * (count - 1)
    return max(gains, key=gains.__getitem__)


def _keeps_samples_apart(tensor: Tensor, source: Input, sliced: set[Tensor]) -> bool:
    """Whether its first axis is the batch, and each sample reads only the same sample of sliced tensors."""
    if (
        not (isinstance(tensor, Reduce) or type(tensor) is Map or type(tensor) is Matmul)
        or tensor.shape[:1] != source.shape[:1]
    ):
        return False
    return all(
        load.index[0] == tensor.axes[0].index
        if load.tensor in sliced
        else isinstance(load.tensor, Constant | Input)
        for load in ex.loads_in(*tensor.expressions)
    )


def _results(
    tensors: Sequence[Tensor], needed: set[Tensor], slices: dict[Tensor, Tensor], start: int
) -> Iterator[Map]:
    """One slice of each tensor that is needed later, stored in its part of the whole tensor."""
    (first,) = slices.values()
    for tensor in tensors:
        assert isinstance(tensor, Map | Reduce | Matmul)
        part = slices[tensor] = _slice_of(tensor, Variable(first.shape[0]), start, slices)
        part.node, part.order, part.is_auxiliary = tensor.node, tensor.order, tensor.is_auxiliary
        part.rounds_products = tensor.rounds_products
        alias = tensor.alias if isinstance(tensor, Map) else None
        if alias or tensor in needed:
            whole, (top, *others) = alias or Alias(tensor, (0,) * tensor.rank)
            result = copy(part, order=part.order)
            result.node, result.alias = tensor.node, Alias(whole, (top + start, *others))
            yield result


def _slice_of(
    tensor: Map | Reduce | Matmul, sample: Variable, start: int, slices: dict[Tensor, Tensor]
) -> Tensor:
    def redirected(load: Expr) -> Expr:
        part = slices.get(load.tensor)
        return part.load((sample.index, *load.index[1:]), load.mask) if part else load

    batch, axes = tensor.axes[0], (sample, *tensor.axes[1:])
    moved = (ex.substitute(expr, {batch: sample.index + start}) for expr in tensor.expressions)
    first, *others = (ex.rewrite(expr, loads=redirected) for expr in moved)
    if isinstance(tensor, Map):
        return Map(
            axes,
            first,
            tensor.dtype,
            order=tensor.order,
            tile=tensor.tile,
            is_anchor=tensor.is_anchor,
            method=tensor.method,
        )
    if isinstance(tensor, Reduce):
        return type(tensor)(axes, tensor.reduced, first, tensor.combiner, tensor.dtype)
    columns = tuple(sample if axis is batch else axis for axis in tensor.columns)
    return Matmul(
        axes, tensor.k, columns, first, *others, method=tensor.method, dot=tensor.dot, b_zero=tensor.b_zero
    )
