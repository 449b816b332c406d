"""Reads what `clinfer.Graph.call` writes: an ONNX model whose Call nodes hold other models' files.

A file is held whole, as a constant, and is read as an upload is. So a chain cannot name a path.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from clinfer.building.calls import CALL, DOMAIN
from clinfer.errors import InvalidModelError
from clinfer.tensor_info import Array
from clinfer_server.formats.chain import Step, inline, naming_step, node_count
from clinfer_server.formats.metadata import Model
from clinfer_server.graph import Graph, Node, limits


def has_calls(graph: Graph) -> bool:
    return any(map(_is_call, graph.nodes))


def inline_calls(outer: Model, read: Callable[[Array, str | None], Model]) -> Model:
    """`read` takes a file's contents and a signature."""
    graph = outer.graph
    read_once = cache(lambda file, signature: read(graph.constants[file], signature or None))
    steps, count = [], 0
    for node in filter(_is_call, graph.nodes):
        file, signature, inputs, outputs = _parts(node, graph)
        with naming_step(node.name):
            steps.append(Step(node.name, read_once(file, signature), inputs, outputs))
        limits.check_node_count(count := count + node_count(steps[-1].model.graph))
    nodes = tuple(node for node in graph.nodes if not _is_call(node))
    arguments = (name for step in steps for name in step.inputs.values())
    used = {*graph.outputs, *arguments, *(name for node in nodes for name in node.reads)}
    rest = replace(
        graph,
        nodes=nodes,
        constants={name: value for name, value in graph.constants.items() if name in used},
        opsets={domain: version for domain, version in graph.opsets.items() if domain != DOMAIN},
    )
    return inline(Model(rest, outer.metadata), steps)


def _is_call(node: Node) -> bool:
    return (node.domain, node.op) == (DOMAIN, CALL)


def _parts(node: Node, graph: Graph) -> tuple[str, str, dict[str, str], dict[str, str]]:
    """The constant that holds the file, the signature, and the chain's tensors by the model's names."""
    file, *arguments = node.inputs or ("",)
    contents, signature = graph.constants.get(file), node.attributes.get("signature", "")
    inputs, outputs = (node.attributes.get(key, ()) for key in ("inputs", "outputs"))
    if contents is None or contents.dtype != np.uint8 or contents.ndim != 1:
        raise InvalidModelError(f"{node} is damaged: its first input must be a constant that holds a file")
    for names, tensors in ((inputs, arguments), (outputs, node.outputs), ((signature,), ("",))):
        are_names = isinstance(names, tuple) and all(isinstance(name, str) for name in names)
        if not (are_names and len(names) == len(tensors)):
            raise InvalidModelError(f"{node} is damaged: its attributes do not name its inputs and outputs")
    results = {own: name for own, name in zip(outputs, node.outputs, strict=True) if name}
    return file, signature, dict(zip(inputs, arguments, strict=True)), results
