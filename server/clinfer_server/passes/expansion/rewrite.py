"""Replaces each node that has an expansion, in subgraphs too."""

import inspect
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache

from clinfer.errors import InvalidModelError, UnsupportedError
from clinfer_server.formats.validation import check_node
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.graph.onnx_proto import schema_of
from clinfer_server.graph.structure import all_nodes, names_in_use, with_subgraphs
from clinfer_server.passes.expansion import nchwc
from clinfer_server.passes.expansion.builder import Builder
from clinfer_server.passes.expansion.known_tensors import KnownTensors
from clinfer_server.passes.expansion.opsets import working_opset
from clinfer_server.passes.expansion.order import deepest_last
from clinfer_server.passes.expansion.table import EXPANSIONS, Expansion

log = logging.getLogger(__name__)

_signature: Callable[[Expansion], inspect.Signature] = cache(inspect.signature)


def expand(graph: Graph, keep: Collection[str] = ()) -> Graph:
    """The graph with its fused nodes expanded, except those named in `keep`.

    The node that makes a fused node's first output takes its name, and the others are named after it.
    """
    if any(node.domain == nchwc.DOMAIN for node in all_nodes(graph)):
        unblocked = nchwc.without_block_reshapes(graph)
        plain = unblocked and _expanded(unblocked, keep)
        if plain and not any(node.domain == nchwc.DOMAIN for node in all_nodes(plain)):
            return plain
        keep = {*keep, *(node.name for node in all_nodes(graph) if node.domain == nchwc.DOMAIN)}
    return _expanded(graph, keep)


def _expanded(graph: Graph, keep: Collection[str]) -> Graph:
    fused = {node for node in all_nodes(graph) if node.name not in keep and _is_fused(node, graph.opsets)}
    if not fused:
        return graph
    raised = replace(graph, opsets={**graph.opsets, "": working_opset(graph)})
    expanded = _Expander(raised, fused).expanded(raised)
    return graph if fused.issubset(all_nodes(expanded)) else infer_tensors(expanded)


def _full_name(node: Node) -> str:
    return f"{node.domain}.{node.op}" if node.domain else node.op


def _is_fused(node: Node, opsets: Mapping[str, int]) -> bool:
    """ONNX Runtime has some operators in the default domain, for the opsets in which ONNX lacks them."""
    return _full_name(node) in EXPANSIONS and schema_of(node, opsets) is None


class _Expander:
    def __init__(self, graph: Graph, fused: Collection[Node]) -> None:
        self._fused, self._names, self._tensors = fused, names_in_use(graph), KnownTensors(graph)

    def expanded(self, graph: Graph) -> Graph:
        nodes: list[Node] = []
        constants = dict(graph.constants)
        for node in graph.nodes:
            if node in self._fused and (out := self._try(node)):
                nodes += out.nodes
                constants |= out.constants
            else:
                nodes.append(with_subgraphs(node, self.expanded))
                self._tensors.add_node(nodes[-1])
        return replace(graph, nodes=deepest_last(nodes), constants=constants, opsets=self._tensors.opsets)

    def _try(self, node: Node) -> Builder | None:
        out = Builder(node, self._names, self._tensors)
        try:
            results = _results(EXPANSIONS[_full_name(node)], out)
            for each in out.nodes:
                check_node(each, self._tensors.opsets)
        except (
            ArithmeticError,
            LookupError,
            TypeError,
            ValueError,
            InvalidModelError,
            UnsupportedError,
        ) as error:
            # Nothing has checked the ranks and attributes of an operator that ONNX does not define.
            log.debug("%s is not expanded: %s", node, error)
            return None
        _pass_on_name(out, results[0])
        for name, result in zip(node.outputs, results, strict=False):
            if name:
                out.emit("Identity", result, output=name)
        return out


def _results(expansion: Expansion, out: Builder) -> Sequence[str]:
    """Runs the expansion. Raises TypeError or ValueError if it does not cover the node's form."""
    inputs, attributes = list(out.node.inputs), out.node.attributes
    while inputs and not inputs[-1]:
        inputs.pop()
    parameters = _signature(expansion).parameters.values()
    positional = [each for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    if any(each.name in attributes for each in positional):
        raise ValueError("it has an attribute with the name of an input")
    if any(
        each.default is each.empty and not name for each, name in zip(positional[1:], inputs, strict=False)
    ):
        raise ValueError("an input that it needs is left out")
    results = expansion(out, *inputs, **attributes) or ()
    results = [results] if isinstance(results, str) else results
    given = {index for index, result in enumerate(results) if result}
    if not given or any(name and index not in given for index, name in enumerate(out.node.outputs)):
        raise ValueError("no expansion gives its outputs")
    return results


def _pass_on_name(out: Builder, result: str) -> None:
    for index, node in reversed(list(enumerate(out.nodes))):
        if result in node.outputs:
            if node.op not in ("Cast", "Identity"):  # which `simplify` may remove
                out.nodes[index] = replace(node, name=out.node.name)
                return
            result = node.inputs[0]
