"""Emits the rewritten graph: the masks, and the inputs that give each row its own sizes."""

import itertools
import math
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from clinfer.tensor_info import Array, DType, TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.emitter import Emitter
from clinfer_server.graph.structure import names_in_use, prune, topologically_sorted
from clinfer_server.passes.batch_axis.sizes import ROWS, Size, UnprovedError, quotient
from clinfer_server.passes.length_axis.formulas import Formulas, Number
from clinfer_server.passes.length_axis.tensors import Tensor

INDEX = np.dtype(np.int32)


class RowInput(NamedTuple):
    """An extra input: a vector with a number for each index of a batch axis that is [outer, rows, inner]."""

    value: Size
    dtype: DType
    outer: Size
    inner: Size


class _Fill(NamedTuple):
    value: Number
    axes: set[int]


_UNTOUCHED = _Fill(math.nan, set())
"""No value equals its own."""


class Masker(Emitter):
    def __init__(self, graph: Graph, formulas: Formulas) -> None:
        super().__init__(names_in_use(graph), "lengths")
        self._graph, self._formulas = graph, formulas
        self.row_inputs: dict[RowInput, str] = {}
        self.varies_equal_rows = False
        """Whether rows that the batch proof takes to be equal, as of a tensor of ones, no longer are."""
        self.originals: dict[Node, Node] = {}
        """For each node that is kept, the one in the given graph."""
        self._fills: dict[Tensor, _Fill] = {}
        """What is written over a tensor's padding as it is made, for all of its readers."""
        self._first_with: dict[Size, tuple[str, int]] = {}
        """The earliest tensor that has each size, and its axis."""
        self._emitted: dict[Hashable, str] = {}

    def add(self, tensor: Tensor) -> None:
        for axis, (size, _) in enumerate(tensor.axes):
            self._first_with.setdefault(size, (tensor.name, axis))
        if tensor.name in self._graph.inputs:  # The host pads with zeros.
            self._fills[tensor] = _Fill(0, set(tensor.padded))

    def keep(self, original: Node, changed: Node) -> None:
        self.nodes.append(changed)
        self.originals[changed] = original

    def once(self, op: str, *inputs: str | Array | np.generic, **attributes: Any) -> str:
        """As `emit`, but equal calls share a node."""
        key = op, *map(repr, inputs), *attributes.items()
        if key not in self._emitted:
            self._emitted[key] = self.emit(op, *inputs, **attributes)
        return self._emitted[key]

    def masked(self, x: Tensor, axes: Collection[int], value: Number) -> str:
        """A tensor like `x` whose padding along these axes holds the value.

        The mask goes behind the views that lead to `x`, where it fuses with the kernel that stores the data.
        """
        if not (axes := [axis for axis in x.padded if axis in axes]) or (value == 0 and x.is_zero_padded):
            return x.name
        views = list(itertools.takewhile(lambda view: self._may_fill(view[0], value), _sources(x, axes)))
        while views and not views[-1][0].has_own_rows:
            views.pop()
        if views:
            fills = [self._fills.setdefault(view, _Fill(value, set())) for view, _ in views]
            fills[-1].axes.update(views[-1][1])
            return x.name
        return self._select(self.mask(x, axes), x.name, np.array(value, x.dtype))

    def reserve(self, x: Tensor) -> bool:
        """Let nothing be written over the tensor's padding. False if it is too late."""
        return self._fills.setdefault(x, _UNTOUCHED) is _UNTOUCHED

    def _may_fill(self, x: Tensor, value: Number) -> bool:
        """Whether no reader counts on the padding to hold something else."""
        if x in self._fills:
            return self._fills[x].value == value
        return value == 0 or (x.bound is None and x.softmax_axis is None and not x.is_zero_padded)

    def _select(self, mask: str, data: str, value: Array, output: str = "") -> str:
        if value.dtype != bool:
            return self.emit("Where", mask, data, value, output=output)
        # ONNX Runtime has no Where for booleans.
        op, mask = ("Or", self.once("Not", mask)) if value else ("And", mask)
        return self.emit(op, mask, data, output=output)

    def mask(self, x: Tensor, axes: Collection[int]) -> str:
        """Booleans that broadcast to `x`, and are false in its padding along these axes."""
        mask = ""
        for axis in sorted(axes):
            size, outer = x.axes[axis]
            positions = self.positions(*self._first_with[size], x.rank - 1 - axis)
            if outer != 1:
                runs = np.int32(outer) if isinstance(outer, int) else self.per_row(outer, x)
                run = self.once("Div", self.padded_size(*self._first_with[size]), runs)
                positions = self.once("Mod", positions, run)
            inside = self.once("Less", positions, self.per_row(self._formulas.divided(size, outer), x))
            mask = self.once("And", mask, inside) if mask else inside
        return mask

    def padded_size(self, name: str, axis: int) -> str:
        size = self.once("Gather", self.once("Shape", name), np.int64(axis))
        return self.once("Cast", size, to=TensorProto.INT32)

    def positions(self, name: str, axis: int, later_axes: int) -> str:
        """0, 1, 2 and so on along the tensor's axis, followed by as many axes of size 1."""
        numbers = self.once("Range", np.int32(0), self.padded_size(name, axis), np.int32(1))
        return self.once("Reshape", numbers, np.array([-1, *[1] * later_axes], np.int64))

    def per_row(self, value: Size, x: Tensor, dtype: DType = INDEX) -> str:
        """Each row's own value, as a tensor that broadcasts to `x`."""
        vector, axis = self.vector(value, x, dtype), x.fact.axis or 0
        # With the data's own number of rows, rather than -1, the compiler sees that the shapes are equal.
        name, its_axis = self._first_with[x.axes[axis].size]
        rows = self.once("Gather", self.once("Shape", name), np.array([its_axis], np.int64))
        ones = np.ones(x.rank, np.int64)
        sizes = (part for part in (ones[:axis], rows, ones[axis + 1 :]) if len(part))
        return self.once("Reshape", vector, self.once("Concat", *sizes, axis=0))

    def vector(self, value: Size, x: Tensor, dtype: DType = INDEX) -> str:
        """Each row's own value, for each index of the batch axis of `x`."""
        if x.fact.axis is None:
            raise UnprovedError(f"needs each row's length for {x.name!r}, which all rows share")
        if not x.has_own_rows:
            raise UnprovedError(f"needs each row's length for {x.name!r}, where it is merged with the rows")
        size, outer = x.axes[x.fact.axis].size, self._formulas.resolve(x.fact.outer or 1)
        if (inner := quotient(size, ROWS * outer)) is None or (x.fact.outer is None and inner != 1):
            raise UnprovedError(f"needs each row's length for {x.name!r}, whose rows cannot be told apart")
        self.varies_equal_rows |= x.fact.outer is None
        for each in (value, outer, inner):
            self._formulas.check_known(each)
        key = RowInput(value, dtype, outer, inner)
        if key not in self.row_inputs:
            self.row_inputs[key] = self.names.fresh("lengths")
        return self.row_inputs[key]

    def finish(self) -> None:
        """Emit the masks that `masked` promised."""
        self.prefix = "lengths"
        fills = {x: fill for x, fill in self._fills.items() if fill.axes and x.name not in self._graph.inputs}
        masks = {x: self.mask(x, fill.axes) for x, fill in fills.items()}
        unmasked = {x.name: self.names.fresh(f"{x.name}/unmasked") for x in fills}
        for index, node in enumerate(self.nodes):
            # A mask may be made from the shape of the very tensor that it is for.
            inputs = tuple(unmasked.get(name, name) if node.op == "Shape" else name for name in node.inputs)
            outputs = tuple(unmasked.get(name, name) for name in node.outputs)
            if (inputs, outputs) != (node.inputs, node.outputs):
                self.nodes[index] = replace(node, inputs=inputs, outputs=outputs)
                self.originals[self.nodes[index]] = self.originals.pop(node, node)
        for x, fill in fills.items():
            self._select(masks[x], unmasked[x.name], np.array(fill.value, x.dtype), output=x.name)

    def graph(self) -> Graph:
        """The rewritten graph, before inference."""
        given, shared = self._graph, set(self._emitted.values())
        # An operator fuses with the producer of its newest input, which should be the data.
        masks_first = sorted(self.nodes, key=lambda node: node.name not in shared)
        extra = {name: TensorInfo(name, key.dtype, (None,)) for key, name in self.row_inputs.items()}
        return prune(
            replace(
                given,
                nodes=topologically_sorted(masks_first),
                inputs=(*given.inputs, *extra),
                constants={**given.constants, **self.constants},
                tensors={**given.tensors, **extra},
            )
        )


def _sources(x: Tensor, axes: Collection[int]) -> Iterator[tuple[Tensor, Collection[int]]]:
    """The tensor, then each that it is a view of, with the axes that correspond."""
    yield x, axes
    while x.source:
        x, corresponding = x.source
        axes = [corresponding[axis] for axis in axes]
        yield x, axes
