"""The table of rules, and one node as a rule sees it.

A rule defines the padded axes of a node's outputs, and masks the padding that the node would read. It must
account for each input that is padded or holds the length; a node with any other such input is not proved.
"""

import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.graph import Graph
from clinfer_server.passes.batch_axis.facts import Fact
from clinfer_server.passes.batch_axis.interpreter import NodeFacts
from clinfer_server.passes.batch_axis.operands import NodeOperands
from clinfer_server.passes.batch_axis.sizes import Size, UnprovedError
from clinfer_server.passes.batch_axis.transfer import Signature
from clinfer_server.passes.length_axis.formulas import Formulas, Number
from clinfer_server.passes.length_axis.masks import Masker
from clinfer_server.passes.length_axis.tensors import Axis, Tensor
from clinfer_server.passes.registry import Registry

Rule: TypeAlias = Callable[["RuleContext"], object]

RULES = Registry[Rule]()
rule = RULES.register


def tensor_of(name: str, fact: Fact, formulas: Formulas, outers: Mapping[int, Size] | None = None) -> Tensor:
    axes = [Axis(formulas.resolve(size), (outers or {}).get(i, 1)) for i, size in enumerate(fact.sizes or ())]
    values = None if fact.values is None else list(map(formulas.resolve, fact.values))
    padded = [index for index, axis in enumerate(axes) if formulas.varies(axis.size)]
    return Tensor(name, fact, axes, padded, values, any(map(formulas.varies, values or ())))


@dataclass
class RuleContext(NodeOperands[Tensor]):
    graph: Graph
    facts: NodeFacts
    formulas: Formulas
    masker: Masker
    accounted: set[int] = field(default_factory=set)
    outputs: list[Tensor] = field(default_factory=list)
    new_inputs: dict[int, str] = field(default_factory=dict)
    """What the node reads in place of some inputs."""
    is_replaced: bool = False

    @property
    def signature(self) -> Signature:
        if self.facts.signature is None:
            raise UnprovedError("has a form that no rule covers")
        return self.facts.signature

    def axis(self, default: int = 0) -> int:
        """The attribute `axis`, for the first input."""
        return range(self[0].rank)[int(self.attribute("axis", default))]

    def take(self, index: int) -> Tensor:
        """An input that is read as data."""
        if self[index].holds_length:
            raise self.unproved(index)
        self.accounted.add(index)
        return self[index]

    def values(self, index: int, attribute: str = "") -> Sequence[Size]:
        """An input's values, which may vary; or those of the attribute that older opsets have."""
        if (tensor := self.get(index)) is None:
            return list(np.ravel(self.attribute(attribute, ())).tolist())
        if tensor.values is None:
            raise UnprovedError(f"depends on {tensor.name!r}, whose values are not known at load")
        self.accounted.add(index)
        return tensor.values

    def integers(self, index: int, attribute: str = "") -> list[int]:
        values = self.values(index, attribute)
        known = [value for value in values if isinstance(value, int)]
        if len(known) < len(values):
            raise UnprovedError(f"depends on {self[index].name!r}, whose values are not known at load")
        return known

    def unproved(self, index: int) -> UnprovedError:
        """The error for an input that this node cannot take."""
        if self[index].holds_length:
            return UnprovedError(f"computes with the length, through {self[index].name!r}")
        return UnprovedError(f"would read the padding of {self[index].name!r}")

    def common(self, axes: Collection[Axis]) -> Axis | None:
        """What the axes broadcast to. None if it does not vary, and is left to the batch proof."""
        first, *others = dict.fromkeys(axis for axis in axes if axis.size != 1) or [Axis(1)]
        if not any(self.formulas.varies(axis.size) for axis in axes):
            return None if others else first
        for axis in others:
            if self.formulas.varies(axis.size) != self.formulas.varies(first.size):
                raise UnprovedError("pairs the length with a size that does not depend on it")
            self.formulas.require(operator.eq, axis.size, first.size)
            self.formulas.require(operator.eq, axis.outer, first.outer)
        return first

    def follow(self, reads: Collection[Hashable] = ()) -> list[Tensor]:
        """For an operator that is independent at each index of every label that it keeps.

        The labels are the batch proof's. That of a padded axis may be dropped only if it is in `reads`, and
        then the rule must keep the padding out.
        """
        operands, outputs = self.signature
        found: dict[Hashable, list[Axis]] = {}
        for index, labels in operands.items():
            x = self.take(index)
            for label, axis in zip(labels, x.axes, strict=True):
                found.setdefault(label, []).append(axis)
            for label in (labels[axis] for axis in x.padded):
                if label not in reads and any(label not in each for each in outputs):
                    raise self.unproved(index)
        axes = {label: self.common(each) for label, each in found.items()}
        return self.define(*([axes.get(label) for label in labels] for labels in outputs))

    def broadcast(self, indices: Collection[int], *more: Sequence[Axis]) -> list[Axis | None]:
        """The axes that these inputs, and any more shapes, broadcast to."""
        shapes = [*(self.take(index).axes for index in indices), *more]
        places = range(-max(map(len, shapes)), 0)
        return [self.common([axes[at] for axes in shapes if len(axes) >= -at]) for at in places]

    def define(self, *shapes: Sequence[Axis | None]) -> list[Tensor]:
        """The outputs, from their axes. Only one that does not vary may be None."""
        for name, fact, axes in zip(self.node.outputs, self.facts.outputs, shapes, strict=False):
            given = {index: axis for index, axis in enumerate(axes) if axis}
            for index, axis in given.items():
                self.formulas.define(fact.shape[index], axis.size)
            y = tensor_of(name, fact, self.formulas, {index: axis.outer for index, axis in given.items()})
            varying = [index for index, axis in given.items() if self.formulas.varies(axis.size)]
            if y.padded != varying or y.holds_length or len(axes) != y.rank:
                raise UnprovedError("has a shape that no rule covers")
            for index in y.padded:
                self.formulas.require(operator.gt, y.axes[index].size, 0)
            self.outputs.append(y)
        return self.outputs

    def view(self) -> None:
        """As `follow`, for an operator that only moves or picks elements of its first input."""
        operands, outputs = self.signature
        for y, labels in zip(self.follow(), outputs, strict=True):
            y.source = self[0], {axis: list(operands[0]).index(labels[axis]) for axis in y.padded}
            y.bound = self[0].bound

    def unmixed(self, axes: Collection[int]) -> list[Tensor]:
        """For outputs shaped as the first input, and an operator that mixes elements along unpadded axes."""
        if any(axis % self[0].rank in self[0].padded for axis in axes):
            raise self.unproved(0)
        return self.define(self.take(0).axes)

    def require_indices_below(self, size: Size) -> None:
        """For the second input."""
        if (bound := self[1].bound) is None:
            raise UnprovedError(f"picks along the length by {self[1].name!r}, which may point at padding")
        self.formulas.require(operator.le, bound, size)

    def mask(self, index: int, axes: Collection[int], value: Number) -> None:
        """Let the node read the value in place of the input's padding along these axes."""
        self.new_inputs[index] = self.masker.masked(self.take(index), axes, value)

    def emit(self, op: str, *inputs: str | Array | np.generic, **attributes: Any) -> str:
        return self.masker.emit(op, *inputs, **attributes)

    def keep(self, output: str = "") -> str:
        """Emit the node itself, with its new inputs, and perhaps another name for its first output."""
        node, output = self.node, output or self.node.outputs[0]
        count = max(len(node.inputs), max(self.new_inputs, default=-1) + 1)
        inputs = tuple(self.new_inputs.get(i, name) for i, name in enumerate((*node.inputs, *[""] * count)))
        self.masker.keep(node, replace(node, inputs=inputs[:count], outputs=(output, *node.outputs[1:])))
        return output

    def uncorrected(self) -> str:
        """Emit the node itself, for a rule that goes on to `replace` its result."""
        return self.keep(self.masker.names.fresh(f"{self.node.name}/uncorrected"))

    def replace(self, op: str, *inputs: str | Array | np.generic, **attributes: Any) -> None:
        """Emit another node for the first output."""
        self.masker.emit(op, *inputs, output=self.node.outputs[0], **attributes)
        self.is_replaced = True

    def replace_by_picking(self, data: str, like: str, axis: int, places: Callable[[str], str]) -> None:
        """The output, shaped as `like`, takes from `data` at the places that its own positions map to."""
        masker = self.masker
        wanted = places(masker.positions(like, axis, self.outputs[0].rank - 1 - axis))
        size = masker.padded_size(data, axis)
        inside = self.emit("And", self.emit("Greater", wanted, np.int32(-1)), self.emit("Less", wanted, size))
        indices = self.emit(
            "Expand", self.emit("Where", inside, wanted, np.int32(0)), self.emit("Shape", like)
        )
        self.replace("GatherElements", data, indices, axis=axis)
