"""Keeps the smallest integer from being divided by -1, which kills an x86 process with SIGFPE."""

from dataclasses import replace

import numpy as np
from onnx import helper

from clinfer.tensor_info import Array
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.structure import Names, names_in_use, with_subgraphs


def guard_division(graph: Graph) -> Graph:
    """The graph with each risky `a / b` as `a / (b * s) * s`, where `s` is -1 if `b` is, and else 1."""
    return _guarded(graph, names_in_use(graph))


def _guarded(graph: Graph, names: Names) -> Graph:
    nodes: list[Node] = []
    constants = dict(graph.constants)

    def constant(value: Array) -> str:
        constants[name := names.fresh("guard")] = value
        return name

    def emit(op: str, *inputs: str, **attributes: int) -> str:
        name = names.fresh("guard")
        nodes.append(Node(name, op, inputs, (name,), attributes))
        return name

    for node in graph.nodes:
        if not _is_risky(node, graph):
            nodes.append(with_subgraphs(node, lambda inner: _guarded(inner, names)))
            continue
        dividend, divisor = node.inputs
        dtype = graph.tensors[divisor].dtype
        is_minus_one = emit("Equal", divisor, constant(np.array(-1, dtype)))
        flag = emit("Cast", is_minus_one, to=helper.np_dtype_to_tensor_dtype(dtype))
        sign = emit("Sub", emit("Sub", constant(np.array(1, dtype)), flag), flag)
        quotient = names.fresh("guard")
        nodes.append(replace(node, inputs=(dividend, emit("Mul", divisor, sign)), outputs=(quotient,)))
        nodes.append(Node(quotient, "Mul", (quotient, sign), node.outputs))
    return replace(graph, nodes=tuple(nodes), constants=constants)


def _is_risky(node: Node, graph: Graph) -> bool:
    if (node.domain, node.op) != ("", "Div"):
        return False
    info, value = graph.tensors.get(node.inputs[1]), graph.constants.get(node.inputs[1])
    return info is not None and info.dtype in (np.int32, np.int64) and (value is None or -1 in value)
