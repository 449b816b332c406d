"""Horizontal fusion of matmuls that share an input, such as attention's query, key and value projections.

One wide matmul and a Split take one launch, and read the tensor once.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.graph import Node
from clinfer_server.passes.editor import Editor

# These read part of the merged result in place. An activation is better fused into its own matmul.
_IN_PLACE_READERS = {"Reshape", "Transpose", "Unsqueeze", "Shape", "Split", "Slice", "MatMul", "Attention"}


class _Linear(NamedTuple):
    """`weights` is [in, out], and the last of `nodes` has the result."""

    nodes: Sequence[Node]
    weights: Array
    bias: Array


def merge_sibling_matmuls(editor: Editor) -> None:
    groups: defaultdict[Hashable, list[_Linear]] = defaultdict(list)
    for node in editor.nodes("MatMul", "Gemm"):
        if linear := _as_linear(editor, node):
            groups[node.op, node.inputs[0], len(linear.weights), linear.weights.dtype].append(linear)
    for siblings in groups.values():
        if len(siblings) > 1:
            _merge(editor, siblings)


def _as_linear(editor: Editor, node: Node) -> _Linear | None:
    weights = editor.constants.get(node.inputs[1])
    if weights is None or weights.ndim != 2 or not weights.size or not editor.has_one_reader(node.inputs[1]):
        return None
    if node.attributes.get("transA") or any(node.attributes.get(key, 1) != 1 for key in ("alpha", "beta")):
        return None
    if node.attributes.get("transB"):
        weights = weights.T
    bias: Array | None = np.zeros(weights.shape[1], weights.dtype)
    nodes = [node]
    if any(node.inputs[2:]):
        bias = editor.constants.get(node.inputs[2])
    elif node.op == "MatMul" and (add := editor.sole_reader(node.outputs[0], "Add")):
        bias = editor.constants.get(add.inputs[1 if add.inputs[0] == node.outputs[0] else 0])
        nodes.append(add)
    result = nodes[-1].outputs[0]
    if bias is None or bias.shape != weights.shape[1:] or result in editor.outputs:
        return None
    if any(reader.op not in _IN_PLACE_READERS for reader in editor.readers(result)):
        return None
    return _Linear(nodes, weights, bias)


def _merge(editor: Editor, siblings: Sequence[_Linear]) -> None:
    first, opset = siblings[0].nodes[0], editor.opsets[""]
    rank = editor.rank(first.outputs[0])
    # Split counts axes from the end only since opset 11.
    if rank is None and opset < 11:
        return
    weights = editor.add_constant(first.inputs[1], np.hstack([each.weights for each in siblings]))
    merged = editor.fresh(f"{first.name}/merged")
    nodes = [replace(first, inputs=(first.inputs[0], weights), outputs=(merged,), attributes={})]
    values = np.hstack([each.bias for each in siblings])
    if first.op == "Gemm":
        nodes[0] = replace(nodes[0], inputs=(*nodes[0].inputs, editor.add_constant(f"{merged}/bias", values)))
    elif values.any():
        nodes.append(editor.new_node(first, "Add", [merged, editor.add_constant(f"{merged}/bias", values)]))

    sizes, axis = tuple(len(each.bias) for each in siblings), -1 if rank is None else rank - 1
    if opset < 13:
        split = editor.new_node(first, "Split", nodes[-1].outputs, axis=axis, split=sizes)
    else:
        sizes_name = editor.add_constant(f"{merged}/sizes", np.array(sizes, np.int64))
        split = editor.new_node(first, "Split", [*nodes[-1].outputs, sizes_name], axis=axis)
    editor.replace(
        first, *nodes, replace(split, outputs=tuple(each.nodes[-1].outputs[0] for each in siblings))
    )
    for node in (node for each in siblings for node in each.nodes if node is not first):
        editor.replace(node)
