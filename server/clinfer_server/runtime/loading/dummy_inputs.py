"""Dummy inputs, for warming a network up and for finding its shapes."""

from collections.abc import Mapping

import numpy as np

from clinfer.descriptions import Shape
from clinfer.tensor_info import Array
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.caches import find_caches
from clinfer_server.graph.onnx_proto import SHAPE_DATA_SIZE

LIKELY_SIZES = (128, 224, 512, 48, 32, 1)


def sample_inputs(
    graph: Graph, shapes: Mapping[str, Shape], given: Mapping[str, object] | None = None
) -> dict[str, Array]:
    """`given` has values for some of the inputs."""
    values = {**sample_values(graph, shapes), **(given or {})}
    return {name: np.full(shape, values[name], graph.tensors[name].dtype) for name, shape in shapes.items()}


def sample_values(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, object]:
    """A decoder takes the branch that reads its caches, unless they are empty."""
    values = {name: sample_value(graph, name) for name in shapes}
    switches = find_caches(graph).switches.items()
    return values | {name: value == has_past(graph, shapes) for name, value in switches}


def has_past(graph: Graph, shapes: Mapping[str, Shape]) -> bool:
    """Whether the graph is a decoder, and these shapes leave something in the caches that grow."""
    growing = (name for name, cache in find_caches(graph).by_input.items() if not cache.is_sliding)
    return any(name in shapes and all(shapes[name]) for name in growing)


def may_decide_a_shape(array: Array) -> bool:
    """Whether its values could decide a shape: sizes, pads, scales and conditions are short vectors."""
    return array.ndim <= 1 and array.size <= SHAPE_DATA_SIZE


def sample_value(graph: Graph, name: str) -> object:
    """Ones, which unlike zeros are valid as a size, a step, a scale and a divisor.

    An input that is compared with a constant gets that constant, which selects the branch meant for it.
    An index gets zero, which a table of one row has too. A slice takes all, pads are zero, and an image
    keeps its batch and channels: the kernels that are compiled for these serve other values too.
    """
    for node in graph.consumers.get(name, ()):
        if node.op.startswith(("Gather", "Scatter")) and node.inputs[1:2] == (name,):
            return 0
        if node.op in ("Slice", "Pad") and node.inputs[1:2] == (name,):
            return 0
        if node.op == "Slice" and node.inputs[2:3] == (name,):
            return np.iinfo(np.int32).max
        if node.op == "Resize" and name in node.inputs[2:] and (resized := _resized(graph, node, name)):
            return resized
        if node.op == "Equal":
            for other in node.inputs:
                if other in graph.constants and graph.constants[other].size == 1:
                    return graph.constants[other].item()
    return "" if graph.tensors[name].dtype.hasobject else 1


def _resized(graph: Graph, node: Node, name: str) -> list[int] | None:
    """Scales or sizes for an image with its channels first, if the input has one for each axis."""
    image = graph.tensors.get(node.inputs[0])
    if not (
        image and image.shape and len(image.shape) > 2 and graph.tensors[name].shape == (len(image.shape),)
    ):
        return None
    if name == node.inputs[2]:
        return [1, 1, *[2] * len(image.shape[2:])]
    batch, channels, *sides = (size if isinstance(size, int) else 0 for size in image.shape)
    return [batch or 1, channels or 1, *(2 * side or 2 * LIKELY_SIZES[0] for side in sides)]
