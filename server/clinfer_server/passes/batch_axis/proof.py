"""Searches for the input axes along which requests can be joined, and interprets the graph for each."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from clinfer.descriptions import Shape
from clinfer.errors import InvalidModelError
from clinfer.tensor_info import TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.limits import OLDEST_OPSET
from clinfer_server.graph.structure import all_nodes
from clinfer_server.passes.batch_axis.dynamic_scales import with_scale_for_each_request
from clinfer_server.passes.batch_axis.facts import Fact
from clinfer_server.passes.batch_axis.interpreter import AbstractInterpreter, NodeFacts
from clinfer_server.passes.batch_axis.sizes import ROWS, UnprovedError, derived
from clinfer_server.passes.expansion import expand

_HIDE_SCALES = ("DynamicQuantizeMatMul", "MatMulIntegerToFloat")
"""These are expanded for any backend, so that each request of a batch can have a scale of its own."""

_MOST_ATTEMPTS = 32
_MOST_STEPS_FOR_A_NODE = 16
_SPARE_STEPS = 10_000

InputAxis = tuple[str, int]
"""An input, and one of its axes."""


class GraphFacts(NamedTuple):
    """What the interpreter found, for proofs that build on it."""

    graph: Graph
    inputs: Mapping[str, Fact]
    nodes: Mapping[Node, NodeFacts]
    per_request_nodes: Mapping[Node, NodeFacts]


@dataclass(frozen=True)
class Proof:
    """Requests can be joined if they have the same shapes but for the batch axes, and equal other inputs."""

    inputs: Mapping[str, int]
    """The batch axis of each input that has one."""
    outputs: Mapping[str, int]
    """The same for outputs. Each row has an equal, contiguous part of the axis. Other outputs are shared."""
    equal_sizes: Sequence[Sequence[InputAxis]]
    """Sizes that the model names alike. The proof holds for requests in which they are equal."""
    graph: Graph
    """What runs a batch: the graph itself, unless it quantises dynamically."""
    membership: str | None
    """The extra input of such a graph: booleans [requests, rows] that give each row's request."""
    facts: GraphFacts

    def holds_for(self, shapes: Mapping[str, Shape]) -> bool:
        """Whether a request has no empty input, and equal sizes where the proof takes them to be."""
        return not any(0 in shape for shape in shapes.values()) and all(
            len({shapes[name][axis] for name, axis in group}) == 1
            for group in (self.inputs.items(), *self.equal_sizes)
        )

    def with_rows(self, shapes: Mapping[str, Shape], rows: int) -> dict[str, Shape]:
        changed = dict(shapes)
        for name, axis in self.inputs.items():
            changed[name] = (*shapes[name][:axis], rows, *shapes[name][axis + 1 :])
        return changed


def prove(graph: Graph) -> Proof:
    """Raises UnprovedError, with the reason for the likeliest choice of axes."""
    for name in (*graph.inputs, *graph.outputs):
        if graph.tensors[name].dtype.hasobject:
            raise UnprovedError(f"{name!r} holds text, and only numbers are joined")
    if graph.opsets.get("", OLDEST_OPSET) < OLDEST_OPSET:
        raise UnprovedError(f"the model's opset is older than {OLDEST_OPSET}, and broadcasts by other rules")
    try:
        graph = expand(graph, keep={node.name for node in all_nodes(graph) if node.op not in _HIDE_SCALES})
    except InvalidModelError as error:
        raise UnprovedError(str(error)) from None
    open_sizes = _open_sizes([graph.tensors[name] for name in graph.inputs])
    interpreter = AbstractInterpreter(
        _SPARE_STEPS + _MOST_STEPS_FOR_A_NODE * sum(1 for _ in all_nodes(graph))
    )
    reasons = []
    for axes in itertools.islice(_choices(open_sizes), _MOST_ATTEMPTS):
        try:
            return _prove_along(graph, axes, open_sizes, interpreter)
        except UnprovedError as error:
            reasons.append((*next(iter(axes.items())), str(error)))
    if not reasons:
        raise UnprovedError("no input has an open axis to join requests along")
    name, axis, reason = reasons[0]
    raise UnprovedError(f"with the batch on axis {axis} of {name!r}, {reason}" if reasons[1:] else reason)


def _open_sizes(infos: Sequence[TensorInfo]) -> dict[InputAxis, Hashable]:
    """Each open size's name, or else its own axis. A name that one input repeats, like "?", is ignored."""
    shapes = {info.name: info.shape or () for info in infos}
    vague = {None, *(size for shape in shapes.values() for size in shape if shape.count(size) > 1)}
    return {
        (name, axis): (name, axis) if size in vague else size
        for name, shape in shapes.items()
        for axis, size in enumerate(shape)
        if not isinstance(size, int)
    }


def _choices(open_sizes: Mapping[InputAxis, Hashable]) -> Iterator[dict[str, int]]:
    """Tries each open size as the batch. An input that lacks it has the batch on another axis, or none."""

    def completions(size: Hashable) -> Iterator[dict[str, int]]:
        named = {name: axis for (name, axis), each in open_sizes.items() if each == size}
        others: dict[str, list[int | None]] = {}
        for name, axis in open_sizes:
            if name not in named:
                others.setdefault(name, [None]).insert(-1, axis)
        for axes in itertools.product(*others.values()):
            yield named | {name: axis for name, axis in zip(others, axes, strict=True) if axis is not None}

    sizes = sorted(dict.fromkeys(open_sizes.values()), key=lambda size: "batch" not in str(size).lower())
    seen = []
    for choices in itertools.zip_longest(*map(completions, sizes[:_MOST_ATTEMPTS])):
        for axes in filter(None, choices):
            if axes not in seen:
                seen.append(axes)
                yield axes


def _prove_along(
    graph: Graph,
    axes: Mapping[str, int],
    open_sizes: Mapping[InputAxis, Hashable],
    interpreter: AbstractInterpreter,
) -> Proof:
    others = {
        input_axis: size
        for input_axis, size in open_sizes.items()
        if axes.get(input_axis[0]) != input_axis[1]
    }

    def fact_of(name: str) -> Fact:
        shape = graph.tensors[name].shape
        sizes = (
            size if isinstance(size, int) else derived(others[name, axis]) if (name, axis) in others else ROWS
            for axis, size in enumerate(shape or ())
        )
        return Fact(None if shape is None else tuple(sizes), dtype=graph.tensors[name].dtype)

    interpreter.per_request_nodes.clear()
    inputs = {name: fact_of(name) for name in graph.inputs}
    outputs = dict(zip(graph.outputs, interpreter.run({}, graph, list(inputs.values())), strict=True))
    for name, fact in outputs.items():
        if fact.axis is None and not fact.is_shared:
            raise UnprovedError(f"output {name!r} holds the size of the batch, or a dynamic scale")
        if fact.outer not in (1, None):
            raise UnprovedError(f"output {name!r} interleaves the rows of the batch")
    alike: dict[Hashable, list[InputAxis]] = {}
    for input_axis, size in others.items():
        alike.setdefault(size, []).append(input_axis)
    return Proof(
        axes,
        {name: fact.axis for name, fact in outputs.items() if fact.axis is not None},
        [group for group in alike.values() if len(group) > 1],
        *with_scale_for_each_request(graph, interpreter.per_request_nodes),
        GraphFacts(graph, inputs, interpreter.nodes, interpreter.per_request_nodes),
    )
