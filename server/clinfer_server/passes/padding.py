"""Folds a Pad with zeros into the padding of the convolutions that read it."""

from dataclasses import replace

import numpy as np

from clinfer_server.graph import Node
from clinfer_server.passes.editor import Editor


def fold_padding(editor: Editor) -> None:
    for conv in editor.nodes("Conv"):
        pad = editor.producer(conv.inputs[0], "Pad")
        if pad is None or conv.attributes.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
            continue
        extra = _spatial_zeros(editor, pad)
        own = conv.attributes.get("pads", (0,) * len(extra))
        if extra and len(own) == len(extra):
            pads = tuple(a + b for a, b in zip(own, extra, strict=True))
            attributes = {**conv.attributes, "auto_pad": "NOTSET", "pads": pads}
            editor.replace(
                conv, replace(conv, inputs=(pad.inputs[0], *conv.inputs[1:]), attributes=attributes)
            )
            editor.drop_if_unused(pad)


def _spatial_zeros(editor: Editor, pad: Node) -> list[int]:
    """The padding in a convolution's form, or nothing unless the node only puts zeros around an image."""
    _, pads_name, value_name, axes_name = (*pad.inputs, "", "", "")[:4]
    pads = editor.constants.get(pads_name) if pads_name else np.array(pad.attributes.get("pads", ()))
    value = editor.constants.get(value_name) if value_name else np.array(pad.attributes.get("value", 0))
    if pads is None or value is None or value.any() or axes_name or pads.size % 2:
        return []
    sides = pads.reshape(2, pads.size // 2)
    if pad.attributes.get("mode", "constant") != "constant" or sides[:, :2].any() or (sides < 0).any():
        return []
    return [int(size) for size in sides[:, 2:].flat]
