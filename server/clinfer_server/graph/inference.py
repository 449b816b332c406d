"""Types and shapes of a graph's tensors, by ONNX's inference rules."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx
from onnx import shape_inference

from clinfer.errors import InvalidModelError
from clinfer.tensor_info import Dimension, TensorInfo
from clinfer_server.graph.corrections import graphs_in, hide_narrow_casts, open_wrong_sizes, use_better_rules
from clinfer_server.graph.from_onnx import tensor_info
from clinfer_server.graph.graph import Graph
from clinfer_server.graph.onnx_proto import opaque_results, to_model
from clinfer_server.graph.structure import with_subgraphs

_LONGEST_TRACED_VECTOR = 100_000


def infer_tensors(graph: Graph) -> Graph:
    """The graph with `tensors` worked out from its inputs and constants.

    Of what was said about other tensors, only the element type is kept, and only where no rule gives one:
    files often declare the shapes of the one input size that they were exported with.
    """
    named_sizes = {size for name in graph.inputs for size in _shape(graph.tensors.get(name))}
    model = to_model(_undeclared(graph, inputs=graph.inputs), weights=False)
    use_better_rules(model, graph.opsets.get("", 1))
    hide_narrow_casts(model)
    found = _infer(model, named_sizes, trace_values=False)
    # Following values through Shape, Gather and Concat finds more, but costs memory for each element
    # of every vector in the graph.
    vectors = (info.shape[0] for info in found.values() if info.shape and len(info.shape) == 1)
    if traces := all(size <= _LONGEST_TRACED_VECTOR for size in vectors if isinstance(size, int)):
        found = _infer(model, named_sizes, trace_values=True)
    if open_wrong_sizes(model, graph, found):
        found = _infer(model, named_sizes, trace_values=traces)
    for name in found.keys() & graph.outputs:
        found[name] = _with_size_names(found[name], _shape(graph.tensors.get(name)), named_sizes)
    found |= {name: graph.tensors[name] for name in graph.inputs if name in graph.tensors}
    return _described(graph, found)


def _shape(info: TensorInfo | None) -> tuple[Dimension, ...]:
    return info.shape or () if info else ()


def _with_size_names(info: TensorInfo, declared: Sequence[Dimension], names: set[Dimension]) -> TensorInfo:
    """A size that inference lost track of is still open if it takes an input's name, as the file says."""
    if not info.shape or len(info.shape) != len(declared):
        return info
    named = (name if isinstance(name, str) and name in names else None for name in declared)
    sizes = zip(info.shape, named, strict=True)
    return replace(info, shape=tuple(name if size is None else size for size, name in sizes))


def _undeclared(graph: Graph, inputs: Collection[str] = ()) -> Graph:
    """The graph with only what inference has to be told."""
    tensors = {
        name: graph.tensors[name] if name in inputs else replace(graph.tensors[name], shape=None)
        for name in (*graph.inputs, *opaque_results(graph))
        if name in graph.tensors
    }
    nodes = (
        with_subgraphs(node, _undeclared_body if node.op == "Loop" else _undeclared) for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes), tensors=tensors)


def _undeclared_body(body: Graph) -> Graph:
    """Only the file can say whether a Loop's counter and condition are scalars or one-element vectors."""
    return _undeclared(body, inputs=body.inputs[:2])


def _infer(
    model: onnx.ModelProto, named_sizes: set[Dimension], *, trace_values: bool
) -> dict[str, TensorInfo]:
    try:
        inferred = shape_inference.infer_shapes(model, data_prop=trace_values)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise InvalidModelError(f"the model is inconsistent: {error}") from None
    found = {}
    for proto in graphs_in(inferred.graph):
        for value in (*proto.input, *proto.value_info, *proto.output):
            if info := tensor_info(value.name, value.type):
                # Inference makes up names for the sizes that it cannot tell; they mean nothing to users.
                shape = info.shape and tuple(
                    size if isinstance(size, int) or size in named_sizes else None for size in info.shape
                )
                found[info.name] = TensorInfo(info.name, info.dtype, shape)
    return found


def _described(graph: Graph, found: dict[str, TensorInfo]) -> Graph:
    tensors = {}
    for name in (*graph.inputs, *graph.constants, *graph.producers, *graph.captures):
        declared = graph.tensors.get(name)
        if (value := graph.constants.get(name)) is not None:
            info = found[name] = TensorInfo(name, value.dtype, value.shape)
        elif name in found:
            info = found[name]
        elif declared:
            info = TensorInfo(name, declared.dtype, None)
        else:
            continue
        tensors[name] = (
            replace(info, quantization=declared.quantization) if declared and declared.quantization else info
        )
    nodes = tuple(with_subgraphs(node, lambda inner: _described(inner, found)) for node in graph.nodes)
    return replace(graph, nodes=nodes, tensors=tensors)
