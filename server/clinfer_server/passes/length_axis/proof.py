"""Searches for the input axes that are the length, and gives the host what it needs to pad and to cut."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from clinfer.descriptions import Shape
from clinfer.errors import InvalidModelError
from clinfer.tensor_info import Array
from clinfer_server.graph import Graph
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.passes.batch_axis.dynamic_scales import with_scale_for_each_request
from clinfer_server.passes.batch_axis.proof import GraphFacts, InputAxis, Proof
from clinfer_server.passes.batch_axis.sizes import ROWS, Size, UnprovedError
from clinfer_server.passes.length_axis.formulas import Formulas, Number
from clinfer_server.passes.length_axis.interpreter import interpret
from clinfer_server.passes.length_axis.masks import Masker
from clinfer_server.passes.length_axis.tensors import Tensor

_OLDEST_OPSET = 11
"""The first with Range, from which masks are made."""

_MOST_NAMED_CHOICES = 3


@dataclass(frozen=True)
class RequestSizes:
    """What follows from a request's shapes, whatever its number of rows."""

    length: int
    kind: tuple[Number, ...]
    """What requests must agree on to be padded together, beyond the sizes of their other axes."""
    padded: tuple[Number, ...]
    """The sizes of the graph's padded axes."""
    outputs: Mapping[str, tuple[slice, ...]]
    """The request's own part of each output that has padding."""
    values: Mapping[Size, Number]

    def fits_in(self, longest: "RequestSizes") -> bool:
        """A size need not grow with the length: `n % 4` does not."""
        return self.kind == longest.kind and all(map(operator.le, self.padded, longest.padded))


class LengthProof:
    """Requests that the batch proof would join but for their lengths can be padded with zeros, and joined.

    Each must have `sizes`, and these must fit in those of the longest, to whose length all are padded.
    """

    def __init__(self, proof: Proof, lengths: Sequence[Size]) -> None:
        """Raises UnprovedError unless these open sizes of the inputs can together be the length."""
        self._proof, facts = proof, proof.facts
        self._open_axes = _open_axes(facts)
        self.inputs: Mapping[str, int] = dict(axis for size in lengths for axis in self._open_axes[size])
        """The length axis of each input that has one."""
        self._formulas = Formulas(self._open_axes, lengths)
        self._masker = Masker(facts.graph, self._formulas)
        tensors = interpret(facts, self._formulas, self._masker)
        self._outputs = {
            y.name: _padded_sizes(y) for y in map(tensors.get, facts.graph.outputs) if y and y.varies
        }
        self._padded = list({x.axes[axis].size for x in tensors.values() for axis in x.padded})
        repeated = (size for key in self._masker.row_inputs for size in (key.value, key.outer, key.inner))
        self._needed = {*self._padded, *self._formulas.uniform, *repeated}

    def rewritten(self) -> Graph:
        """What runs a padded batch. It has the inputs of the batch proof's graph, and `row_inputs`."""
        known = self._proof.facts.per_request_nodes
        facts = {
            **known,
            **{node: known[was] for node, was in self._masker.originals.items() if was in known},
        }
        try:
            graph = infer_tensors(self._masker.graph())
        except InvalidModelError as error:
            raise UnprovedError(f"with its padding masked, {error}") from None
        return with_scale_for_each_request(graph, facts, self._proof.membership or "")[0]

    def sizes(self, shapes: Mapping[str, Shape]) -> RequestSizes | None:
        """None if the proof does not hold for the request, as when it is shorter than a window."""
        length, *others = (shapes[name][axis] for name, axis in self.inputs.items())
        given = {size: shapes[name][axis] for size, [(name, axis), *_] in self._open_axes.items()}
        if any(other != length for other in others):
            return None
        if (values := self._formulas.evaluate(self._needed, given)) is None:
            return None
        return RequestSizes(
            length,
            tuple(values[size] for size in self._formulas.uniform),
            tuple(values[size] for size in self._padded),
            {
                name: tuple(slice(size and values[size]) for size in sizes)
                for name, sizes in self._outputs.items()
            },
            values,
        )

    def row_inputs(
        self, requests: Sequence[RequestSizes], rows: Sequence[int], longest: RequestSizes
    ) -> dict[str, Array]:
        """The rewritten graph's extra inputs, for requests with these numbers of rows."""
        arrays = {}
        for (value, dtype, outer, inner), name in self._masker.row_inputs.items():
            own = np.array([request.values[value] for request in requests])
            each_row = own.astype(dtype).repeat(np.multiply(rows, int(longest.values[inner])))
            arrays[name] = each_row if outer == 1 else np.tile(each_row, int(longest.values[outer]))
        return arrays


def prove_lengths(proof: Proof) -> LengthProof | None:
    """None if no input has an open size that could be a length.

    Raises UnprovedError, with the reason for the likeliest choice of axes.
    """
    reasons = []
    for lengths in _choices(proof):
        if proof.graph.opsets.get("", 1) < _OLDEST_OPSET:
            raise UnprovedError(f"the model's opset is older than {_OLDEST_OPSET}, which masks need")
        try:
            return LengthProof(proof, lengths)
        except UnprovedError as error:
            name, axis = _open_axes(proof.facts)[lengths[0]][0]
            reasons.append(f"with the length on axis {axis} of {name!r}, {error}")
    if reasons:
        raise UnprovedError(reasons[0])
    return None


def _open_axes(facts: GraphFacts) -> dict[Size, list[InputAxis]]:
    """Where the inputs have each of their open sizes, other than the rows."""
    axes: dict[Size, list[InputAxis]] = {}
    for name, fact in facts.inputs.items():
        for axis, size in enumerate(fact.sizes or ()):
            if not isinstance(size, int) and size != ROWS:
                axes.setdefault(size, []).append((name, axis))
    return axes


def _choices(proof: Proof) -> Iterator[list[Size]]:
    """Each open size that only batched inputs have; then the last of every input, named alike or not."""
    axes = {
        size: places
        for size, places in _open_axes(proof.facts).items()
        if all(name in proof.inputs for name, _ in places)
    }
    likeliest = sorted(axes, key=lambda size: (len(axes[size]), axes[size][0][1]), reverse=True)
    yield from ([size] for size in likeliest[:_MOST_NAMED_CHOICES])
    last = {
        name: size for name, fact in proof.facts.inputs.items() for size in fact.sizes or () if size in axes
    }
    together = list(dict.fromkeys(last.values()))
    if len(together) > 1 and sum(len(axes[size]) for size in together) == len(last):
        yield together


def _padded_sizes(output: Tensor) -> list[Size | None]:
    if output.holds_length or not all(output.axes[axis].is_plain for axis in output.padded):
        raise UnprovedError(f"output {output.name!r} holds the length, or merges it with another axis")
    return [size if axis in output.padded else None for axis, (size, _) in enumerate(output.axes)]
