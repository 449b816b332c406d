"""Merges a Transpose of a Transpose, such as the pair between two channels-last convolutions."""

from dataclasses import replace

from clinfer_server.passes.editor import Editor


def merge_transposes(editor: Editor) -> None:
    for node in editor.nodes("Transpose"):
        first = editor.producer(node.inputs[0], "Transpose")
        if first is None:
            continue
        inner, outer = first.attributes.get("perm"), node.attributes.get("perm")
        if not inner or not outer or not sorted(inner) == sorted(outer) == list(range(len(outer))):
            continue
        perm = tuple(inner[axis] for axis in outer)
        if list(perm) == sorted(perm):
            editor.replace(node, replace(node, op="Identity", inputs=first.inputs, attributes={}))
        else:
            editor.replace(node, replace(node, inputs=first.inputs, attributes={"perm": perm}))
        editor.drop_if_unused(first)
