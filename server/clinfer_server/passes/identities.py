"""Removes no-ops: Identity, Dropout in inference, and a Cast to the same type."""

from dataclasses import replace

from onnx import helper

from clinfer_server.graph import Node
from clinfer_server.passes.editor import Editor


def remove_identities(editor: Editor) -> None:
    for node in editor.nodes("Identity", "Dropout", "Cast"):
        if not _changes_nothing(editor, node):
            continue
        source, result = node.inputs[0], node.outputs[0]
        if result not in editor.outputs:
            editor.redirect(result, source)
            editor.replace(node)
        elif source not in editor.outputs and (producer := editor.any_producer(source)):
            # An output keeps its name, so the producer takes that name instead.
            outputs = tuple(result if name == source else name for name in producer.outputs)
            editor.replace(node)
            editor.replace(producer, replace(producer, outputs=outputs))
            editor.redirect(source, result)
        else:
            editor.replace(node, Node(node.name, "Identity", (source,), (result,)))


def _changes_nothing(editor: Editor, node: Node) -> bool:
    if node.op == "Cast":
        info = editor.tensors.get(node.inputs[0])
        return info is not None and helper.np_dtype_to_tensor_dtype(info.dtype) == node.attributes["to"]
    if node.op == "Dropout":
        switches = (editor.constants.get(name) for name in node.inputs[2:] if name)
        may_train = any(switch is None or switch.any() for switch in switches)
        return not may_train and not any(map(editor.is_used, node.outputs[1:]))
    return True
