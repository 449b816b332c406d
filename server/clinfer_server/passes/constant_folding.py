"""Constant folding, which also inlines the taken branch of an If on a constant."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import onnx

from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.from_onnx import tensor_info
from clinfer_server.graph.onnx_proto import SHAPE_DATA_SIZE, schema_of, to_node, to_tensor, to_type
from clinfer_server.passes.editor import Editor

_SMALL_RESULT = 1 << 16
"""A result with no more elements than this may be larger than its inputs."""

_BASE_BUDGET = 1 << 24
"""The elements that folding may compute in a graph with no weights."""

# Operators whose cost is proportional to their result's size. None is random, and none loops.
_FOLDABLE = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Clip", "Where"),
    *("Abs", "Neg", "Sign", "Ceil", "Floor", "Round", "Reciprocal", "Sqrt", "Exp", "Log", "Sin", "Cos"),
    *("Relu", "Sigmoid", "Tanh", "And", "Or", "Xor", "Not"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("Cast", "CastLike", "QuantizeLinear", "ReduceMax", "ReduceMin"),
    *("Shape", "Size", "ConstantOfShape", "Range", "Expand", "Tile", "Trilu"),
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Concat", "Split", "Slice", "Gather"),
}


def fold_constants(editor: Editor) -> None:
    budget = _BASE_BUDGET + _budget_for(editor.own_constants.values())
    pending = list(editor.nodes())[::-1]
    while pending:
        node = pending.pop()
        if not all(name in editor.constants for name in node.inputs if name):
            continue
        inputs = {name: editor.constants[name] for name in node.inputs if name}
        if node.op == "If" and (condition := inputs[node.inputs[0]]).size == 1:
            branch: Graph = node.attributes["then_branch" if condition.item() else "else_branch"]
            budget += _budget_for(branch.constants.values())
            pending += filter(editor.is_editable, reversed(_inline(editor, node, branch)))
        elif _is_foldable(node, inputs) and not (_widens_matrix(editor, node) or _unties(editor, node)):
            largest = min(budget, max(_SMALL_RESULT, sum(value.size for value in inputs.values())))
            if results := _evaluate(node, inputs, editor.opsets, largest):
                for name, value in results.items():
                    editor.set_constant(name, value)
                    budget -= value.size
                editor.replace(node)


def _budget_for(constants: Iterable[Array]) -> int:
    """Enough for every weight to go through a few operators."""
    return 4 * sum(value.size for value in constants)


def _is_foldable(node: Node, inputs: Mapping[str, Array]) -> bool:
    if node.op == "DequantizeLinear":
        # Quantised weights stay small on the device.
        return inputs[node.inputs[0]].itemsize > 1
    if node.op in ("ReduceProd", "ReduceSum"):
        # The evaluator would round each step to a narrow float, in which 2048 + 1 is 2048.
        return inputs[node.inputs[0]].itemsize > 2
    return node.op in _FOLDABLE


def _widens_matrix(editor: Editor, node: Node) -> bool:
    """Whether it casts 16-bit weights to float32 for kernels that can do that as they read them."""
    if node.op != "Cast" or node.attributes.get("to") != onnx.TensorProto.FLOAT:
        return False
    weights = editor.constants[node.inputs[0]]
    is_narrow_matrix = weights.dtype.name in ("float16", "bfloat16") and weights.ndim > 1
    return is_narrow_matrix and weights.size > SHAPE_DATA_SIZE and _is_matrix(editor, node.outputs[0])


def _unties(editor: Editor, node: Node) -> bool:
    """Whether it would copy tied weights, such as an embedding, for a matmul that packs them anyway."""
    if node.op != "Transpose" or editor.has_one_reader(node.inputs[0]):
        return False
    return editor.constants[node.inputs[0]].size > _SMALL_RESULT and _is_matrix(editor, node.outputs[0])


def _is_matrix(editor: Editor, name: str) -> bool:
    """Whether only matmuls and gathers read it, as it is or transposed."""
    readers = list(editor.readers(name))
    for reader in readers:
        if reader.op == "Transpose":
            readers += (each for output in reader.outputs for each in editor.readers(output))
    return all(reader.op in ("Gather", "Gemm", "MatMul", "Transpose") for reader in readers)


def _inline(editor: Editor, node: Node, branch: Graph) -> list[Node]:
    editor.constants.update(branch.constants)
    editor.tensors.update(branch.tensors)
    results = zip(branch.outputs, node.outputs, strict=False)
    nodes = [
        *branch.nodes,
        *(editor.new_node(node, "Identity", [source], name) for source, name in results if name),
    ]
    editor.replace(node, *nodes)
    return nodes


def _evaluate(
    node: Node, inputs: Mapping[str, Array], opsets: Mapping[str, int], largest: int
) -> dict[str, Array] | None:
    """The node's results, or None if they would be too large or cannot be computed here."""
    schema = schema_of(node, opsets)
    if schema is None:
        return None
    # Importing the evaluator takes a good part of a second, which many models never need.
    from clinfer_server.graph.evaluator import Evaluator

    proto = to_node(node, opsets)
    types = {name: to_type(TensorInfo(name, value.dtype, value.shape)) for name, value in inputs.items()}
    data = {name: to_tensor(name, value, weights=False) for name, value in inputs.items()}
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
        expected = [tensor_info(name, inferred[name]) for name in node.outputs]
        if not all(_size(info) <= largest for info in expected):
            return None
        with np.errstate(all="ignore"):
            values = Evaluator(proto, opsets=dict(opsets)).run(None, dict(inputs))
    except Exception:
        # The node stays, and the backend that gets it says what is wrong with it.
        return None
    results = {}
    for info, value in zip(expected, values, strict=False):
        if info and info.shape == np.shape(value):
            results[info.name] = np.asarray(value, info.dtype, order="C")
    return results if len(results) == len(node.outputs) else None


def _size(info: TensorInfo | None) -> float:
    if info is None or info.shape is None:
        return math.inf
    return math.prod(size if isinstance(size, int) else math.inf for size in info.shape)
