"""Takes out of a Loop's carried values those that need not be: constants, and sequences that only grow."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clinfer_server.graph import Graph, Node
from clinfer_server.graph.loops import LoopCarried, fits_its_body, loop_carried, passed_on
from clinfer_server.passes.editor import Editor

_OPSET_OF_ALLOWZERO = 14


def capture_carried_constants(editor: Editor) -> None:
    """TFLite passes a body its weights as values that never change. As constants, they can be packed."""
    for loop in filter(fits_its_body, editor.nodes("Loop")):
        body = loop.attributes["body"]
        constant = [
            each
            for each in loop_carried(loop)
            if each.initial in editor.constants and passed_on(each.body_output, body) == each.body_input
        ]
        if 0 < len(constant) < len(loop.outputs):
            inside = [editor.new_node(loop, "Identity", [each.initial], each.body_input) for each in constant]
            after = [editor.new_node(loop, "Identity", [each.initial], each.final) for each in constant]
            editor.replace(loop, _without(loop, constant, [*inside, *body.nodes]), *after)


def stack_sequences(editor: Editor) -> None:
    """PyTorch exports a list that a loop appends to as a sequence. One that is only joined is stacked."""
    for loop in filter(fits_its_body, editor.nodes("Loop")):
        for value in loop_carried(loop):
            body = loop.attributes["body"]
            if not (insert := _only_insert(editor, value, body)):
                continue
            joins, item = list(editor.readers(value.final)), insert.inputs[1]
            shape = body.tensors[item].shape if item in body.tensors else None
            if shape is None or not all(_can_join(editor, join, shape) for join in joins):
                continue
            stack, row = editor.fresh(f"{loop.name}/stack"), editor.new_node(insert, "Identity", [item])
            rest = _without(loop, [value], [row if node is insert else node for node in body.nodes])
            body = replace(rest.attributes["body"], outputs=(*rest.attributes["body"].outputs, *row.outputs))
            old, loop = loop, replace(rest, outputs=(*rest.outputs, stack), attributes={"body": body})
            editor.replace(old, loop)
            for join in joins:
                editor.replace(join, *_joined(editor, join, stack, len(shape)))


def _without(loop: Node, values: Sequence[LoopCarried], nodes: Sequence[Node]) -> Node:
    """The Loop without those carried values, and with these nodes in its body."""
    dropped = [index for index, each in enumerate(loop_carried(loop)) if each in values]

    def kept(names: Sequence[str], first: int) -> tuple[str, ...]:
        return tuple(name for index, name in enumerate(names, -first) if index not in dropped)

    body = loop.attributes["body"]
    body = replace(body, nodes=tuple(nodes), inputs=kept(body.inputs, 2), outputs=kept(body.outputs, 1))
    return replace(
        loop, inputs=kept(loop.inputs, 2), outputs=kept(loop.outputs, 0), attributes={"body": body}
    )


def _only_insert(editor: Editor, value: LoopCarried, body: Graph) -> Node | None:
    """The node that appends to a sequence, if that starts empty and nothing else in the body touches it."""
    insert = body.producers.get(value.body_output)
    if not (insert and editor.is_editable(insert, ["SequenceInsert"]) and not any(insert.inputs[2:])):
        return None
    is_alone = (
        body.consumers.get(value.body_input) == [insert]
        and value.body_output not in body.consumers
        and [name for name in body.outputs if name in value[1:3]] == [value.body_output]
    )
    starts_empty = editor.producer(value.initial, "SequenceEmpty")
    return insert if is_alone and starts_empty and value.final not in editor.outputs else None


def _can_join(editor: Editor, join: Node, item: Sequence[object]) -> bool:
    """Along an axis that they have, items may differ in size. A scan output's may not."""
    if not editor.is_editable(join, ["ConcatFromSequence"]):
        return False
    rank = len(item) + bool(join.attributes.get("new_axis"))
    is_steady = None not in item and editor.opsets[""] >= _OPSET_OF_ALLOWZERO
    return -rank <= join.attributes["axis"] < rank and (rank > len(item) or is_steady)


def _joined(editor: Editor, join: Node, stack: str, item_rank: int) -> list[Node]:
    is_new_axis = bool(join.attributes.get("new_axis"))
    axis = join.attributes["axis"] % (item_rank + is_new_axis)
    order = (*range(1, axis + 1), 0, *range(axis + 1, item_rank + 1))
    nodes = [editor.new_node(join, "Transpose", [stack], join.outputs[0] * is_new_axis, perm=order)]
    if is_new_axis:
        return nodes

    def add(op: str, *inputs: str, **attributes: object) -> str:
        nodes.append(editor.new_node(join, op, inputs, "", **attributes))
        return nodes[-1].outputs[0]

    def vector(values: Sequence[int]) -> str:
        return editor.add_constant(f"{join.name}/axes", np.array(values, np.int64))

    moved = nodes[0].outputs[0]
    sizes = add("Concat", vector([1]), add("Shape", stack), axis=0)
    item = add("Gather", sizes, vector(range(2, 2 + item_rank)))
    repeats = add("Gather", sizes, vector([each == axis for each in range(item_rank)]))
    target = add("Mul", item, repeats)
    return [*nodes, editor.new_node(join, "Reshape", [moved, target], join.outputs[0], allowzero=1)]
