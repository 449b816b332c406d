"""The table of transfer functions, and one node as a transfer function sees it.

A transfer function gives the facts of a node's outputs. It must account for each input that is not shared,
by `follow`, `take` or `values`; a node with any other such input is not proved.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from clinfer.errors import InvalidModelError
from clinfer.tensor_info import TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.passes.batch_axis.facts import Fact
from clinfer_server.passes.batch_axis.operands import NodeOperands
from clinfer_server.passes.batch_axis.sizes import Size, UnprovedError, broadcast, fresh
from clinfer_server.passes.registry import Registry

Labels: TypeAlias = Sequence[Hashable]
"""A label for each axis of a tensor, as in Einsum."""


class Signature(NamedTuple):
    """The labels of a node's inputs, by their index, and of its outputs."""

    operands: Mapping[int, Labels]
    outputs: Sequence[Labels]


TransferFunction: TypeAlias = Callable[["TransferContext"], Sequence[Fact]]

TRANSFER_FUNCTIONS = Registry[TransferFunction]()
transfer = TRANSFER_FUNCTIONS.register


@dataclass
class TransferContext(NodeOperands[Fact]):
    opsets: Mapping[str, int]
    enter: Callable[[Graph, Sequence[Fact]], list[Fact]]
    """Interprets a subgraph: from the facts of its inputs to those of its outputs."""
    accounted: set[int] = field(default_factory=set)
    signature: Signature | None = None
    """What was given to `follow`."""

    @property
    def opset(self) -> int:
        return self.opsets.get("", 1)

    def axis(self, default: int = 0, rank: int | None = None) -> int:
        """The attribute `axis`, for the first input unless a rank is given."""
        return range(self[0].rank if rank is None else rank)[int(self.attribute("axis", default))]

    def take(self, index: int) -> Fact:
        """A batched or shared input."""
        if self[index].axis is None and not self[index].is_shared:
            raise self.unproved(index)
        self.accounted.add(index)
        return self[index]

    def values(self, index: int, attribute: str = "") -> Sequence[Size] | None:
        """An input's values, which may hold `ROWS`; or those of the attribute that older opsets have."""
        if (fact := self.get(index)) is None:
            return None if (given := self.attribute(attribute)) is None else np.ravel(given).tolist()
        if fact.values is None:
            raise self.unproved(index)
        self.accounted.add(index)
        return fact.values

    def integers(self, index: int, attribute: str) -> list[int]:
        values = self.values(index, attribute) or ()
        known = [value for value in values if isinstance(value, int)]
        if len(known) < len(values):
            raise UnprovedError(f"has {attribute} that are not known at load")
        return known

    def accept_scales(self, *indices: int) -> None:
        """Let these inputs be per-request. `dynamic_scales.py` must know how to rewrite the node."""
        self.accounted.update(index for index in indices if (fact := self.get(index)) and fact.per_request)

    def unproved(self, index: int) -> UnprovedError:
        """The error for an input that this node cannot take."""
        fact, name = self[index], self.node.inputs[index]
        if fact.holds_batch_size:
            return UnprovedError(f"computes with the size of the batch, through {name!r}")
        if fact.per_request:
            return UnprovedError(f"cannot take a dynamic scale for each request in {name!r}")
        if fact.axis is None:
            return UnprovedError(f"depends on {name!r}, whose length is unknown")
        return UnprovedError(f"takes {name!r} for the whole batch, but it differs from row to row")

    def follow(
        self,
        operands: Mapping[int, Labels],
        *outputs: Labels,
        sizes: Mapping[Hashable, Size] | None = None,
        broadcasts: bool = False,
    ) -> list[Fact]:
        """For an operator that is independent, and the same, at each index of every label that it keeps.

        The size of a label that only outputs have is in `sizes`, or else is left to ONNX's inference.
        """
        operands = {index: labels for index, labels in operands.items() if self.get(index)}
        self.signature = Signature(operands, outputs[: len(self.node.outputs)])
        labelled = [(self.take(index), labels) for index, labels in operands.items()]
        return self.combine(labelled, *outputs, sizes=sizes, broadcasts=broadcasts)

    def combine(
        self,
        operands: Sequence[tuple[Fact, Labels]],
        *outputs: Labels,
        sizes: Mapping[Hashable, Size] | None = None,
        broadcasts: bool = False,
    ) -> list[Fact]:
        """As `follow`, for facts that are accounted for."""
        found: dict[Hashable, list[Size]] = {}
        for fact, labels in operands:
            for label, size in zip(labels, fact.shape, strict=True):
                found.setdefault(label, []).append(size)
        batched = [(fact, labels[fact.axis]) for fact, labels in operands if fact.axis is not None]
        outers = {fact.outer for fact, _ in batched} - {None}
        if len({label for _, label in batched}) > 1 or len(outers) > 1:
            raise UnprovedError("pairs each row with other rows")
        for fact, label in batched[:1]:
            assert fact.axis is not None
            size = fact.shape[fact.axis]
            if any(list(labels).count(label) != 1 for labels in outputs[: len(self.node.outputs)]):
                raise UnprovedError("works across the rows of the batch")
            if any(other != size and not (broadcasts and other == 1) for other in found[label]):
                raise UnprovedError("pairs the batch axis with an axis of another size")
            found[label] = [size]

        def size_of(output: int, axis: int, label: Hashable) -> Size:
            if label in found:
                return reduce(broadcast, found[label]) if broadcasts else found[label][0]
            if sizes and label in sizes:
                return sizes[label]
            inferred = self.inferred[output].sizes
            return inferred[axis] if inferred and len(inferred) == len(outputs[output]) else fresh()

        outer = next(iter(outers), None)
        return [
            Fact(tuple(size_of(output, axis, label) for axis, label in enumerate(labels)), outer)
            for output, labels in enumerate(outputs[: len(self.node.outputs)])
        ]

    def like(self, op: str, indices: Sequence[int], **attributes: Any) -> Sequence[Fact]:
        """Apply a standard operator's transfer function to just these inputs."""
        indices = [index for index in indices if self.get(index)]
        names = tuple(self.node.inputs[index] for index in indices)
        node = Node(self.node.name, op, names, self.node.outputs, {**self.node.attributes, **attributes})
        ctx = replace(self, node=node, inputs=[self[index] for index in indices], accounted=set())
        outputs = TRANSFER_FUNCTIONS[op](ctx)
        self.accounted.update(indices[index] for index in ctx.accounted)
        if ctx.signature:
            operands = {indices[index]: labels for index, labels in ctx.signature.operands.items()}
            self.signature = Signature(operands, ctx.signature.outputs)
        return outputs

    @cached_property
    def inferred(self) -> list[Fact]:
        """The outputs' shapes by ONNX's inference on this node alone, which trusts no declaration."""
        unknown = [Fact(None)] * len(self.node.outputs)
        given = {self.node.inputs[index]: self[index] for index in self.present}
        if any(self.node.subgraphs):
            return unknown
        tensors, constants, named = {}, {}, dict[object, Size]()
        for name, fact in given.items():
            if fact.dtype is None:
                return unknown
            named.update((repr(size), size) for size in fact.sizes or ())
            shape = tuple(s if isinstance(s, int) else repr(s) for s in fact.sizes or ())
            tensors[name] = TensorInfo(name, fact.dtype, None if fact.sizes is None else shape)
            if fact.values is not None and all(isinstance(value, int) for value in fact.values):
                constants[name] = fact.array.astype(fact.dtype)
        inputs = tuple(name for name in given if name not in constants)
        outputs = tuple(filter(None, self.node.outputs))
        try:
            found = infer_tensors(Graph((self.node,), inputs, outputs, constants, tensors, self.opsets))
        except InvalidModelError:
            return unknown
        shapes = (found.tensors[name].shape if name in found.tensors else None for name in self.node.outputs)
        return [
            Fact(None)
            if shape is None
            else Fact(tuple(s if isinstance(s, int) else named.get(s) or fresh() for s in shape))
            for shape in shapes
        ]


def aligned(rank: int) -> list[Hashable]:
    """Labels that count from the last axis, as broadcasting does."""
    return list(range(-rank, 0))


def renamed(rank: int, axes: Sequence[int], tag: object = "new") -> list[Hashable]:
    """As `aligned`, with labels of their own for these axes."""
    labels = aligned(rank)
    for axis in axes:
        labels[axis] = (tag, axis % rank)
    return labels
