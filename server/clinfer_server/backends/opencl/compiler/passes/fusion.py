"""Operator fusion: each tensor greedily joins a producer's kernel sketch, or starts a new one.

There is no list of patterns. A tensor fits if its loops can be renamed to the sketch's, and it then reads
each tensor of the sketch at the very element that the kernel has just computed.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size, Substitution, Variable
from clinfer_server.backends.opencl.compiler.ir.rounding import with_rounded_products
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Axes,
    Combiner,
    Join,
    Map,
    Matmul,
    Reduce,
    Tensor,
    computed,
    index_of,
    memory_order,
)

MAX_MEMBERS = 48
MAX_ARGUMENTS = 32
"""OpenCL promises only 1,024 bytes of kernel arguments."""


class Accumulation(NamedTuple):
    """One reduction in a kernel. `result` stands for its total in later expressions."""

    result: Expr
    term: Expr
    combiner: Combiner


class KernelSketch:
    """A kernel's anchor, which defines its loops, and the tensors fused with it in terms of those loops."""

    def __init__(self, anchor: Tensor, refusal: str | None = None) -> None:
        self.anchor = anchor
        self.refusal = refusal
        """Why the anchor could not join the sketch before this one."""
        self.axes: Axes = ()
        self.reduced: Axes = ()
        self.accumulations: list[Accumulation] = []
        self.values: dict[Tensor, Expr] = {}
        self.places: dict[Tensor, Shape] = {}
        """The index, in terms of the loops, of each member and of each input that is read exactly once."""
        self.inputs = dict.fromkeys(anchor.sources)
        if isinstance(anchor, Map | Reduce | Matmul):
            self.axes = tuple(anchor.axes[axis] for axis in anchor.order)
            self._take(anchor, {})
        else:
            self.values[anchor] = ex.FALSE

    def add(self, tensor: Tensor) -> str | None:
        """Fuse the tensor; or return why it does not fit, and change nothing."""
        fit = self._fit(tensor)
        if isinstance(fit, str):
            return fit
        assert isinstance(tensor, Map | Reduce)
        self.inputs.update(dict.fromkeys(source for source in tensor.sources if source not in self.values))
        self._take(tensor, fit)
        return None

    def _fit(self, tensor: Tensor) -> Substitution | str:
        if not self.places or not isinstance(tensor, Map | Reduce) or tensor.is_anchor:
            return "a kernel has one anchor, and this operator needs to be one"
        if isinstance(tensor, Reduce) and self.anchor.is_anchor:
            return "a reduction needs whole rows, and this kernel works on tiles"
        if len(self.values) >= MAX_MEMBERS or len({*self.inputs, *tensor.sources}) > MAX_ARGUMENTS:
            return "the kernel is full"
        if any(
            part in self.values for join in tensor.sources if isinstance(join, Join) for part in join.parts
        ):
            return "it reads a concatenation that this kernel is still writing"
        loops = _loops(tensor)
        loads = [load for load in ex.loads_in(tensor.expr) if load.tensor in self.places]
        for load in sorted(loads, key=lambda load: load.tensor not in self.values):
            if (strides := _whole_read(load, loops)) is None:
                continue
            position = ix.flatten(self.places[load.tensor], load.tensor.shape)
            renaming = {loop: position // stride % loop.extent for loop, stride in strides.items()}
            if load.tensor.shape == tensor.shape and load.index == index_of(loops):
                renaming = dict(zip(loops, self.places[load.tensor], strict=True))
            elif not all(map(ix.is_cheap, renaming.values())):
                return "its positions in this kernel would take too much index arithmetic"
            renamed = (ex.substitute(other, renaming) for other in loads if other.tensor in self.values)
            if all(other is other.tensor[self.places[other.tensor]] for other in renamed):
                return self._same_rows(tensor, renaming) if isinstance(tensor, Reduce) else renaming
        if self._is_sibling(tensor):
            return dict(zip(loops, self.places[self.anchor], strict=True))
        return "it needs elements other than those that the kernel has at hand"

    def _is_sibling(self, tensor: Tensor) -> bool:
        """Horizontal fusion: independent maps of one shape share loops, as an embedding sum's gathers do."""
        anchor = self.anchor
        return (
            all(isinstance(each, Map) and not each.is_anchor for each in (anchor, tensor))
            and not self.accumulations
            and (tensor.shape, tensor.order) == (anchor.shape, anchor.order)
            and self.values.keys().isdisjoint(tensor.sources)
        )

    def _same_rows(self, tensor: Reduce, renaming: Substitution) -> Substitution | str:
        kept, reduced = (
            ix.variables_of(*(renaming.get(axis, 0) for axis in axes))
            for axes in (tensor.axes, tensor.reduced)
        )
        if kept & reduced or (self.reduced and reduced != set(self.reduced)):
            return "it reduces over other axes than the kernel does"
        return renaming

    def _take(self, tensor: Map | Reduce | Matmul, renaming: Substitution) -> None:
        self.places[tensor] = tuple(ix.substitute(i, renaming) for i in index_of(tensor.axes))
        result = tensor[self.places[tensor]]
        if isinstance(tensor, Matmul):
            self.values[tensor] = result
            return
        rename = ex.Substituter(renaming)
        for load in ex.loads_in(tensor.expr):
            if load.tensor not in self.places and _whole_read(load, _loops(tensor)) is not None:
                self.places[load.tensor] = rename(load).index
        expr = ex.rewrite(rename(tensor.expr), loads=lambda load: self.values.get(load.tensor, load))
        if tensor.rounds_products:
            expr = with_rounded_products(expr, kept=self.values.values())
        if isinstance(tensor, Map):
            self.values[tensor] = expr
            return
        if not self.reduced:
            reduced = ix.variables_of(*(ix.substitute(axis.index, renaming) for axis in tensor.reduced))
            unordered = tuple(sorted(reduced))
            self.reduced = tuple(unordered[axis] for axis in memory_order(unordered, expr))
            self.axes = tuple(axis for axis in self.axes if axis not in reduced)
        self.values[tensor] = result
        self.accumulations.append(Accumulation(result, expr, tensor.combiner))


def _loops(tensor: Map | Reduce) -> Axes:
    return (*tensor.axes, *tensor.reduced) if isinstance(tensor, Reduce) else tensor.axes


def _whole_read(load: Expr, loops: Axes) -> dict[Variable, Size] | None:
    """Each loop's stride, if the loops read every element of the tensor exactly once."""
    tensor = load.tensor
    if load.mask is not ex.TRUE or tensor.size != ix.count(loops):
        return None
    position = ix.flatten(load.index, tensor.shape)
    strides = {loop: ix.stride_of(position, loop) for loop in loops if loop.extent != 1}
    by_stride = {stride: loop for loop, stride in strides.items()}
    found: dict[Variable, Size] = {}
    covered: Size = 1
    while covered in by_stride:
        loop = by_stride.pop(covered)
        found[loop] = covered
        covered *= loop.extent
    return found if len(found) == len(strides) else None


def fuse(outputs: Sequence[Tensor], *, enabled: bool = True) -> list[KernelSketch]:
    """Sketches that compute the outputs, in an order that can be run.

    With fusion off, only the tensors made for one node share a kernel, and the copy into an output.
    """
    order: dict[KernelSketch, int] = {}
    producers: dict[Tensor, list[KernelSketch]] = {}
    consumed: set[KernelSketch] = set()
    for tensor in computed(outputs):
        needed = list(
            dict.fromkeys(sketch for source in tensor.sources for sketch in producers.get(source, ()))
        )
        if isinstance(tensor, Join):
            producers[tensor] = needed
            continue
        newest = max((order[sketch] for sketch in needed), default=-1)
        # A sketch that has no consumer yet can be moved after the tensor's other producers.
        candidates = [
            s
            for s in (*needed, *itertools.islice(reversed(order), 1))
            if order[s] >= newest or s not in consumed
        ]
        candidates.sort(key=lambda sketch: (sketch not in needed, -order[sketch]))
        if not enabled:
            is_output = tensor in outputs
            candidates = [
                s for s in candidates if s.anchor.node is tensor.node or (is_output and s in needed)
            ]
        sketch = _place(tensor, candidates)
        if order.get(sketch, -2) < newest:
            order.pop(sketch, None)
            order[sketch] = next(ix.serials)
        consumed.update(other for other in needed if other is not sketch)
        producers[tensor] = [sketch]
    return list(order)


def _place(tensor: Tensor, candidates: Sequence[KernelSketch]) -> KernelSketch:
    """The first sketch that takes the tensor, or else a new one."""
    refusals = []
    for sketch in candidates:
        if (refusal := sketch.add(tensor)) is None:
            return sketch
        refusals.append(refusal)
    return KernelSketch(tensor, next(iter(refusals), None))
