"""Runs ONNX's type and shape inference on a graph."""

import copy
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import onnx
from onnx import shape_inference

from clinfer.errors import InvalidModelError
from clinfer.tensor_info import TensorInfo
from clinfer_server.graph.from_onnx import element_type, tensor_info
from clinfer_server.graph.graph import Graph, Node
from clinfer_server.graph.inference import classical
from clinfer_server.graph.inference.corrections import hide_narrow_casts, open_wrong_sizes, use_better_rules
from clinfer_server.graph.inference.loop_carried import LoopCarriedShapes
from clinfer_server.graph.inference.surrogates import UNKNOWN, surrogates
from clinfer_server.graph.onnx_proto import graphs_in, has_inference, to_model, to_type
from clinfer_server.graph.structure import walk, with_subgraphs

_LONGEST_PROPAGATED_VECTOR = 100_000
_SURROGATE_OPSET = 14
_MOST_ROUNDS = 12
"""Bounds the search for loop-carried shapes. A Loop takes two or three, and each later Loop one more."""


def infer_tensors(graph: Graph, assuming: Mapping[str, TensorInfo] | None = None) -> Graph:
    """The graph with `tensors` worked out from its inputs and constants, and what it is `assuming`.

    Of what was said about other tensors, only the element type is kept, and only where no rule gives one:
    files often declare the shapes of the one input size that they were exported with.
    """
    copies = (f"{__name__}.copy{number}" for number in itertools.count())
    bare = replace(
        _undeclared(graph, copies, inputs=graph.inputs), opsets={"": _SURROGATE_OPSET, **graph.opsets}
    )
    model = to_model(bare, weights=False)
    model.graph.input.add(name=UNKNOWN.name, type=to_type(UNKNOWN))
    use_better_rules(model, bare.opsets[""])
    hide_narrow_casts(model)
    names, carried = size_names(graph), LoopCarriedShapes(graph)

    def infer(assumptions: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
        given = {**(assuming or {}), **assumptions}
        found = _infer_with_values(_declaring(model, given), names)
        while open_wrong_sizes(model, graph, found):
            found = _infer_with_values(_declaring(model, given), names)
        return found

    found = infer({})
    if untyped := _declared_only(graph, found):
        with suppress(InvalidModelError):
            found, assuming = infer(untyped), {**untyped, **(assuming or {})}
    without_loop_shapes = found
    for _ in range(_MOST_ROUNDS):
        if not carried.revise(found):
            break
        found = infer(carried.assumptions)
    else:
        found = without_loop_shapes
    found |= {name: graph.tensors[name] for name in graph.inputs if name in graph.tensors}
    return _annotated(graph, found)


def _declared_only(graph: Graph, found: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """The declared types of the results that inference left untyped, as some rules do without a rank."""
    return {
        name: replace(each.tensors[name], shape=None)
        for each in walk(graph)
        for name in each.producers
        if name not in found and name in each.tensors
    }


def size_names(graph: Graph) -> set[str]:
    """The names that the graph's inputs give to their open sizes."""
    shapes = (graph.tensors[name].shape or () for name in graph.inputs if name in graph.tensors)
    return {size for shape in shapes for size in shape if isinstance(size, str)}


def _undeclared(graph: Graph, copies: Iterator[str], inputs: Collection[str] = ()) -> Graph:
    """The graph with only what inference has to be told, and only operators that it has a rule for.

    `copies` has unused names.
    """
    tensors = {
        name: graph.tensors[name] if name in inputs else replace(graph.tensors[name], shape=None)
        for name in graph.inputs
        if name in graph.tensors
    }
    nodes: list[Node] = []
    for node in graph.nodes:
        if classical.has_surrogates(node):
            nodes += classical.surrogates(node)
        elif has_inference(node, graph.opsets):
            change = _undeclared_body if node.op == "Loop" else _undeclared
            nodes.append(with_subgraphs(node, partial(change, copies=copies)))
        else:
            nodes += surrogates(node, graph)
    # Inference gives no type to an output that is a constant, an input or captured.
    outputs = list(graph.outputs)
    for index, name in enumerate(graph.outputs):
        if name not in graph.producers:
            outputs[index] = next(copies)
            nodes.append(Node("", "Identity", (name,), (outputs[index],)))
    return replace(graph, nodes=tuple(nodes), outputs=tuple(outputs), tensors=tensors)


def _undeclared_body(body: Graph, copies: Iterator[str]) -> Graph:
    """Only the file can say whether a Loop's counter and condition are scalars or one-element vectors."""
    return _undeclared(body, copies, inputs=body.inputs[:2])


def _declaring(model: onnx.ModelProto, given: Mapping[str, TensorInfo]) -> onnx.ModelProto:
    """A copy of the model that declares the `given` tensors."""
    if not given:
        return model
    model = copy.deepcopy(model)
    for proto in graphs_in(model.graph):
        results = {name for node in proto.node for name in node.output if name in given}
        for name in results - {value.name for value in proto.output}:
            proto.value_info.add(name=name)
        for value in (*proto.input, *proto.value_info, *proto.output):
            if value.name in given:
                value.type.CopyFrom(to_type(given[value.name]))
    return model


def _infer_with_values(model: onnx.ModelProto, named_sizes: set[str]) -> dict[str, TensorInfo]:
    """Data propagation, as through Shape and Gather, finds more shapes but costs memory for each element."""
    graphs = _infer(model, propagate_data=False)
    if all(size <= _LONGEST_PROPAGATED_VECTOR for graph in graphs for size in _vector_sizes(graph)):
        graphs = _infer(model, propagate_data=True)
    return _tensors_in(graphs, named_sizes)


def _infer(model: onnx.ModelProto, *, propagate_data: bool) -> list[onnx.GraphProto]:
    try:
        return list(graphs_in(shape_inference.infer_shapes(model, data_prop=propagate_data).graph))
    except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise InvalidModelError(f"the model is inconsistent: {error}") from None


def _vector_sizes(graph: onnx.GraphProto) -> Iterator[int]:
    shapes = (value.type.tensor_type.shape.dim for value in (*graph.input, *graph.value_info, *graph.output))
    yield from (shape[0].dim_value for shape in shapes if len(shape) == 1)
    yield from (each.dims[0] for each in graph.initializer if len(each.dims) == 1)


def _tensors_in(graphs: Iterable[onnx.GraphProto], named_sizes: set[str]) -> dict[str, TensorInfo]:
    found: dict[str, TensorInfo] = {}
    for proto in graphs:
        found |= {
            each.name: TensorInfo(each.name, element_type(each.name, each.data_type), tuple(each.dims))
            for each in proto.initializer
        }
        for value in (*proto.input, *proto.value_info, *proto.output):
            if info := tensor_info(value.name, value.type):
                # Inference makes up names for the sizes that it cannot tell; they mean nothing to users.
                shape = info.shape and tuple(
                    size if isinstance(size, int) or size in named_sizes else None for size in info.shape
                )
                found[info.name] = TensorInfo(info.name, info.dtype, shape)
    return found


def _annotated(graph: Graph, found: dict[str, TensorInfo]) -> Graph:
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
    nodes = (
        with_subgraphs(
            node,
            partial(_annotated, found=found) if has_inference(node, graph.opsets) else _inferred_separately,
        )
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes), tensors=tensors)


def _inferred_separately(graph: Graph) -> Graph:
    """For a subgraph of an operator such as BeamSearch, which needs the declared output shapes kept."""
    inferred = infer_tensors(graph)
    outputs = {name: graph.tensors[name] for name in graph.outputs if name in graph.tensors}
    return replace(inferred, tensors={**inferred.tensors, **outputs})
