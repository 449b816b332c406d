"""Takes facts through a graph, node by node."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from clinfer.errors import InvalidModelError
from clinfer.tensor_info import TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.functions import function_body
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.passes.batch_axis import computing, control, moving  # noqa: F401 (they fill RULES)
from clinfer_server.passes.batch_axis.facts import Fact, of_constant
from clinfer_server.passes.batch_axis.measures import evaluate
from clinfer_server.passes.batch_axis.sizes import UnprovedError
from clinfer_server.passes.batch_axis.step import RULES, Step, full_name

_MALFORMED = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    InvalidModelError,
    LookupError,
    TypeError,
    ValueError,
)
"""Nothing has checked the ranks and attributes of a model whose shapes are open."""


class Visit(NamedTuple):
    inputs: Sequence[Fact | None]
    outputs: Sequence[Fact]


class _NodeUnprovedError(UnprovedError):
    """Its message names the node."""


class Walk:
    def __init__(self, most_steps: int) -> None:
        self.steps_left = most_steps
        self.scaled: dict[Node, Visit] = {}
        """The nodes that make or read a tensor of which each request has its own."""

    def through(self, outer: Mapping[str, Fact], graph: Graph, inputs: Sequence[Fact]) -> list[Fact]:
        facts = ChainMap({name: of_constant(value) for name, value in graph.constants.items()}, outer)  # type: ignore[arg-type]

        def note(name: str, fact: Fact) -> None:
            info = graph.tensors.get(name)
            facts[name] = replace(fact, dtype=info.dtype if info else fact.dtype).with_symbols()

        for name, fact in zip(graph.inputs, inputs, strict=True):
            note(name, fact)
        for node in graph.nodes:
            given = [facts[name] if name else None for name in node.inputs]
            step = Step(node, given, graph.opsets, partial(self.through, facts))
            try:
                results = self._outputs(step, all(facts[name].is_shared for name in node.reads))
            except _NodeUnprovedError:
                raise
            except UnprovedError as error:
                raise _NodeUnprovedError(f"{node} {error}") from None
            except _MALFORMED:
                raise _NodeUnprovedError(f"{node} has a form that no rule covers") from None
            if any(fact and fact.per_request for fact in (*given, *results)):
                self.scaled[node] = Visit(given, results)
            for name, fact in zip(node.outputs, results, strict=False):
                note(name, fact)
        return [facts[name] for name in graph.outputs]

    def _outputs(self, step: Step, is_shared: bool) -> Sequence[Fact]:
        self.steps_left -= 1
        if self.steps_left < 0:
            raise UnprovedError("is nested too deeply to follow")
        if _is_random(step):
            raise UnprovedError("is random, so that a joined run would not draw what a lone one does")
        with suppress(UnprovedError, *_MALFORMED):  # then its rule has the last word
            if results := evaluate(step):
                return results
        try:
            return self._by_rule(replace(step, accounted=set()))
        except (UnprovedError, *_MALFORMED):
            # A function of shared tensors is shared: for that, a rule only gives a better shape.
            if is_shared and not step.node.domain and not any(step.node.subgraphs):
                return step.inferred
            raise

    def _by_rule(self, step: Step) -> Sequence[Fact]:
        results = RULES.get(full_name(step.node), self._expand)(step)
        if any(step.node.outputs[len(results) :]):
            raise UnprovedError("has an output that no rule covers")
        for index in step.present:
            if index not in step.accounted and not step[index].is_shared:
                raise step.fault(index)
        return results

    def _expand(self, step: Step) -> list[Fact]:
        """By the function that defines the operator in ONNX."""
        for index in step.present:
            if step[index].per_request:
                raise step.fault(index)
        infos = [
            TensorInfo(name, fact.dtype, tuple(s if isinstance(s, int) else None for s in fact.shape))
            if fact and fact.dtype is not None
            else None
            for name, fact in zip(step.node.inputs, step.inputs, strict=True)
        ]
        if (body := function_body(step.node, infos, step.opsets)) is None:
            raise UnprovedError("is not known to keep rows apart")
        try:
            results = iter(self.through({}, infer_tensors(body), list(map(step.take, step.present))))
        except _NodeUnprovedError as error:
            raise UnprovedError(f"is not proved: in its definition, {error}") from None
        return [next(results) if name else Fact(None) for name in step.node.outputs]


def _is_random(step: Step) -> bool:
    if step.node.op == "Dropout":
        return (training := step.get(2)) is not None and training.values != (0,)
    return step.node.op.startswith("Random") or step.node.op in ("Bernoulli", "Multinomial")
