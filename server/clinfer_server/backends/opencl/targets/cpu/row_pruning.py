"""Gather pushdown: computing only the row that is used, where a network keeps a sequence's first or last.

A transformer that classifies reads one token of its last layer. The Gather that picks it moves up through
every operator that treats each row by itself.
"""

from dataclasses import replace

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.graph import Graph, Node
from clinfer_server.passes.editor import Editor

_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Cast"),
    *("Erf", "Tanh", "Sigmoid", "Relu", "Gelu"),
}
_ROWS = -2


def pick_rows_early(graph: Graph) -> Graph:
    editor = Editor(graph, ())
    for node in reversed(list(editor.nodes())):
        if len(node.outputs) != 1 or node.outputs[0] in editor.outputs or not _is_rowwise(editor, node):
            continue
        rows = {_picked_row(editor, reader, node.outputs[0]) for reader in editor.readers(node.outputs[0])}
        if rows in ({0}, {-1}):
            _gather_inputs(editor, node, np.array(list(rows), np.int64))
    return editor.finish()


def _picked_row(editor: Editor, reader: Node, name: str) -> int | None:
    if not editor.is_editable(reader, ["Gather"]) or reader.inputs[0] != name:
        return None
    index, rank = editor.constants.get(reader.inputs[1]), editor.rank(name)
    is_of_rows = rank and reader.attributes.get("axis", 0) in (_ROWS, rank + _ROWS)
    return index.item() if is_of_rows and index is not None and index.size == 1 else None


def _is_rowwise(editor: Editor, node: Node) -> bool:
    ranks = [editor.rank(name) for name in node.inputs if name]
    if None in ranks:
        return False
    if node.op == "MatMul":
        return 1 not in ranks
    if node.op == "LayerNormalization":
        return bool(node.attributes.get("axis", -1) == -1)
    if node.op == "ReduceMean":
        axes = (
            editor.constants.get(node.inputs[1], ()) if node.inputs[1:] else node.attributes.get("axes", ())
        )
        return np.array_equal(axes, [-1]) and bool(node.attributes.get("keepdims", 1))
    return node.op in _ELEMENTWISE


def _gather_inputs(editor: Editor, node: Node, row: Array) -> None:
    """Run the node on one row. That is both the first and the last, so broadcasts and readers still work."""
    index = editor.add_constant(f"{node.name}/row", row)
    picks = {
        name: editor.new_node(node, "Gather", [name, index], axis=_ROWS)
        for name in node.inputs[: 1 if node.op == "MatMul" else None]
        if (editor.rank(name) or 0) >= -_ROWS
    }
    inputs = [picks[name].outputs[0] if name in picks else name for name in node.inputs]
    if node.op == "MatMul":
        inputs[1] = node.inputs[1]
    output = editor.fresh(f"{node.outputs[0]}/row")
    editor.replace(node, *picks.values(), replace(node, inputs=tuple(inputs), outputs=(output,)))
    editor.redirect(node.outputs[0], output)
