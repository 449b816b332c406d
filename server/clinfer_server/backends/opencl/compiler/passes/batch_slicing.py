"""Starting on a large batch while most of it is still on its way to a GPU's own memory.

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
_LEAST_GAIN_SECONDS = 50e-6
"""It has to pay for more uploads, and for kernels that no longer fill the device."""


class Slicing(NamedTuple):
    """Which input is cut, and where each slice ends among its bytes and among the steps."""

    position: int
    byte_ends: Sequence[int]
    step_ends: Sequence[int]


class Sliced(NamedTuple):
    sketches: list[KernelSketch]
    pieces: Sequence[Input] = ()
    slicing: Slicing | None = None


def in_slices(
    sketches: list[KernelSketch], inputs: Sequence[Input], outputs: Sequence[Tensor], rates: Rates
) -> Sliced:
    """The sketches as they are, unless slices would be quicker. Every size must be known."""
    source = max(inputs, key=_bytes, default=None)
    if source is None or not source.rank or (batch := int(source.shape[0])) < 2:
        return Sliced(sketches)
    count = min(_SLICES, batch)
    if not (length := _best_length(sketches, source, count, rates)):
        return Sliced(sketches)
    head, rest = sketches[:length], sketches[length:]
    needed = {*outputs, *(tensor for sketch in rest for tensor in sketch.inputs)}
    tensors = sorted(
        (tensor for sketch in head for tensor in sketch.values), key=lambda tensor: tensor.serial
    )
    ends = [batch * (number + 1) // count for number in range(count)]
    pieces, sections = [], []
    for start, end in itertools.pairwise([0, *ends]):
        pieces.append(Input((end - start, *source.shape[1:]), source.example))
        sections.append(fuse(list(_results(tensors, needed, {source: pieces[-1]}, start))))
    slicing = Slicing(
        inputs.index(source),
        [_bytes(source) // batch * end for end in ends],
        list(itertools.accumulate(map(len, sections))),
    )
    return Sliced([*itertools.chain(*sections), *rest], pieces, slicing)


def _bytes(tensor: Tensor) -> int:
    return int(tensor.size) * tensor.dtype.itemsize


def _best_length(sketches: Sequence[KernelSketch], source: Input, count: int, rates: Rates) -> int:
    """How many kernels to repeat. They must include all that read the input, which is nowhere whole."""
    upload, busy, extra = _bytes(source) / rates.bus_bytes, 0.0, 0.0
    least = max((n for n, sketch in enumerate(sketches, 1) if source in sketch.inputs), default=1)
    gains, made = {0: _LEAST_GAIN_SECONDS}, set[Tensor]([source])
    # A slice's kernels must be launched by the time that the next slice arrives.
    for length, sketch in enumerate(sketches[: int(upload / count / rates.busy_launch_seconds)], 1):
        made |= sketch.values.keys()
        if not all(_keeps_samples_apart(tensor, source, made) for tensor in sketch.values):
            break
        reads = [
            (tensor in made, int(tensor.size) * rates.element_bytes)
            for tensor in (*sketch.inputs, sketch.anchor)
        ]
        in_parts, whole = (sum(size for is_cut, size in reads if is_cut == kind) for kind in (True, False))
        busy += rates.seconds(in_parts, int(sum(tensor.flops for tensor in sketch.values)))
        extra += rates.kernel_seconds + rates.seconds(whole, 0)  # every slice reads all the weights
        if length >= least:
            gains[length] = (min(busy, upload) / count - extra) * (count - 1)
    return max(gains, key=gains.__getitem__)


def _keeps_samples_apart(tensor: Tensor, source: Input, made: set[Tensor]) -> bool:
    """Whether its first axis is the batch, and it reads the same sample of all that will be in slices."""
    if (
        not (isinstance(tensor, Map | Reduce) or type(tensor) is Matmul)
        or tensor.shape[:1] != source.shape[:1]
    ):
        return False
    return all(
        load.index[0] == tensor.axes[0].index
        if load.tensor in made
        else isinstance(load.tensor, Constant | Input)
        for load in ex.loads_in(*tensor.expressions)
    )


def _results(
    tensors: Sequence[Tensor], needed: set[Tensor], pieces: dict[Tensor, Tensor], start: int
) -> Iterator[Map]:
    """Copies of one slice of the tensors, to where the whole would have been stored."""
    (first,) = pieces.values()
    for tensor in tensors:
        assert isinstance(tensor, Map | Reduce | Matmul)
        piece = pieces[tensor] = _piece(tensor, Variable(first.shape[0]), start, pieces)
        piece.node, piece.order, piece.is_auxiliary = tensor.node, tensor.order, tensor.is_auxiliary
        alias = tensor.alias if isinstance(tensor, Map) else None
        if alias or tensor in needed:
            whole, (top, *others) = alias or Alias(tensor, (0,) * tensor.rank)
            result = copy(piece, order=piece.order)
            result.node, result.alias = tensor.node, Alias(whole, (top + start, *others))
            yield result


def _piece(
    tensor: Map | Reduce | Matmul, sample: Variable, start: int, pieces: dict[Tensor, Tensor]
) -> Tensor:
    def redirected(load: Expr) -> Expr:
        piece = pieces.get(load.tensor)
        return piece.load((sample.index, *load.index[1:]), load.mask) if piece else load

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
    return Matmul(axes, tensor.depth, columns, first, *others, method=tensor.method)
