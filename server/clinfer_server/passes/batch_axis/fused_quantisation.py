"""Expands ONNX Runtime's fused dynamically quantised matmuls, so that their scales become tensors."""

from dataclasses import replace

from onnx.helper import np_dtype_to_tensor_dtype

from clinfer_server.graph import Graph, Node
from clinfer_server.graph.emitter import Emitter
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.graph.structure import Names, all_nodes, names_in_use, with_subgraphs

_OPSET_WITH_DYNAMIC_QUANTISATION = 11


def with_quantisation_unfused(graph: Graph) -> Graph:
    """The graph with DynamicQuantizeLinear and MatMulInteger instead. A graph with none is returned as is."""
    has_fused = any(node.op in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat") for node in all_nodes(graph))
    if not has_fused or graph.opsets.get("", 1) < _OPSET_WITH_DYNAMIC_QUANTISATION:
        return graph
    return infer_tensors(_unfused(graph, names_in_use(graph)))


def _unfused(graph: Graph, names: Names) -> Graph:
    out = Emitter(names)
    for node in graph.nodes:
        out.prefix = node.name
        if operands := _operands(out, node, graph):
            a, b, a_scale, b_scale, a_zero, b_zero, bias = operands
            dtype = np_dtype_to_tensor_dtype(graph.tensors[node.outputs[0]].dtype)
            sums = out.emit("Cast", out.emit("MatMulInteger", a, b, a_zero, b_zero), to=dtype)
            y = out.emit(
                "Mul", sums, out.emit("Mul", a_scale, b_scale), output="" if bias else node.outputs[0]
            )
            if bias:
                out.emit("Add", y, bias, output=node.outputs[0])
        else:
            out.nodes.append(with_subgraphs(node, lambda inner: _unfused(inner, names)))
    return replace(graph, nodes=tuple(out.nodes))


def _operands(out: Emitter, node: Node, graph: Graph) -> tuple[str, ...] | None:
    """The inputs in MatMulIntegerToFloat's order, if the node has a dynamic scale."""
    if node.domain != "com.microsoft" or not node.outputs or node.outputs[0] not in graph.tensors:
        return None
    inputs = (*node.inputs, *[""] * 7)[:7]
    if node.op == "MatMulIntegerToFloat" and all(inputs[:4]):
        source = graph.producers.get(inputs[2])
        return inputs if source and source.op == "DynamicQuantizeLinear" else None
    if node.op == "DynamicQuantizeMatMul" and all(inputs[:3]):
        x, b, b_scale, b_zero, bias = inputs[:5]
        a, a_scale, a_zero = (out.names.fresh(f"{node.name}/{part}") for part in ("codes", "scale", "zero"))
        out.nodes.append(Node(a, "DynamicQuantizeLinear", (x,), (a, a_scale, a_zero)))
        return a, b, a_scale, b_scale, a_zero, b_zero, bias
    return None
