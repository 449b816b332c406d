"""Forms of a model that tell rounding from a fault."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.graph import Graph, Node

_HALF_ROUNDING = 2**-11
_MAX_PARAMETERS = 8
"""A constant this small may be an exponent or a Resize's scales, which must stay exact."""


def dynamically_quantised(graph: Graph) -> list[str]:
    """The computed tensors whose scales follow their values."""
    names = (node.inputs[0] for node in graph.nodes if node.op == "DynamicQuantizeLinear")
    return [name for name in dict.fromkeys(names) if name in graph.producers]


def with_outputs(graph: Graph, names: list[str]) -> Graph:
    return replace(graph, outputs=tuple(dict.fromkeys([*graph.outputs, *names])))


def cut_at_quantisers(graph: Graph, values: Mapping[str, Array]) -> tuple[Graph, dict[str, Array]]:
    """A graph whose dynamic quantisers read those values of their operands, and its new inputs.

    A last bit can move an activation to the next integer, and each later quantiser magnifies that: ONNX
    Runtime's own answer for an 8-bit MiniLM can move by 13%. After the cut, no error passes a quantiser.
    """
    given = {name: f"{name}/given" for name in dynamically_quantised(graph)}
    inputs = {new: values[name] for name, new in given.items()}

    def cut(node: Node) -> Node:
        if node.op != "DynamicQuantizeLinear":
            return node
        return replace(node, inputs=tuple(given.get(name, name) for name in node.inputs))

    infos = {name: TensorInfo(name, array.dtype, array.shape) for name, array in inputs.items()}
    return replace(
        graph,
        nodes=tuple(map(cut, graph.nodes)),
        inputs=(*graph.inputs, *inputs),
        tensors={**graph.tensors, **infos},
    ), inputs


def with_disturbed_weights(graph: Graph, random: np.random.Generator) -> Graph:
    """Each moves by as much as float16 may round it. Rounding would not do: many are float16 values."""

    def disturbed(value: Any) -> Any:
        if isinstance(value, Graph):
            return with_disturbed_weights(value, random)
        if isinstance(value, np.ndarray) and value.dtype == np.float32 and value.size > _MAX_PARAMETERS:
            return value * (1 + _HALF_ROUNDING * (2 * random.random(value.shape, np.float32) - 1))
        return value

    def each_of(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: disturbed(value) for name, value in values.items()}

    nodes = tuple(replace(node, attributes=each_of(node.attributes)) for node in graph.nodes)
    return replace(graph, nodes=nodes, constants=each_of(graph.constants))
