"""Rewrites a graph for newer opsets, so that models from different years can share one graph.

Most versions of an operator only admit more types or add an option. Each of the others has an adapter here,
which turns a node of the version before into nodes that compute the same.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, helper

from clinfer.errors import UnsupportedError
from clinfer.tensor_info import Array, DType
from clinfer_server.graph.emitter import Emitter
from clinfer_server.graph.graph import Graph, Node
from clinfer_server.graph.onnx_proto import schema_of
from clinfer_server.graph.structure import (
    all_nodes,
    constants_by_name,
    names_in_use,
    tensors_by_name,
    with_subgraphs,
)

_OLDEST_TARGET = 11
"""Opset 10 has neither Upsample nor a Resize that says how it rounds."""


class _Rewriter(Emitter):
    """Takes the nodes that must run before the one that an adapter returns."""

    def __init__(self, whole: Graph) -> None:
        super().__init__(names_in_use(whole))
        self.tensors, self.values = tensors_by_name(whole), constants_by_name(whole)

    def dtype(self, node: Node) -> DType:
        if node.inputs[0] not in self.tensors:
            raise _refusal(node, "the type of its input is unknown")
        return self.tensors[node.inputs[0]].dtype

    def rewritten(self, graph: Graph, version: int) -> Graph:
        nodes, constants = [], dict(graph.constants)
        for node in graph.nodes:
            node = with_subgraphs(node, lambda inner: self.rewritten(inner, version))
            self.prefix, self.nodes, self.constants = node.name, [], {}
            adapt = None if node.domain else ADAPTERS.get((node.op, version))
            last = adapt(self, node) if adapt else node
            nodes += [*self.nodes, last]
            constants |= self.constants
        return replace(graph, nodes=tuple(nodes), constants=constants)


_Adapter: TypeAlias = Callable[[_Rewriter, Node], Node]

ADAPTERS: dict[tuple[str, int], _Adapter] = {}
"""By the operator, and the opset that changed it."""


def common_opsets(graphs: Iterable[Graph]) -> dict[str, int]:
    """The oldest opsets that all of the graphs can be upgraded to."""
    versions: dict[str, set[int]] = {}
    for graph in graphs:
        for domain, version in graph.opsets.items():
            versions.setdefault(domain, set()).add(version)
    if len(versions.setdefault("", {_OLDEST_TARGET})) > 1:
        versions[""].add(_OLDEST_TARGET)
    return {domain: max(each) for domain, each in versions.items()}


def upgraded(graph: Graph, opsets: Mapping[str, int]) -> Graph:
    """`graph` has been validated, and `opsets` are from `common_opsets`. New tensors are not described."""
    own = graph.opsets.get("", opsets[""])
    for version in sorted({version for _, version in ADAPTERS if own < version <= opsets[""]}):
        if any((node.op, version) in ADAPTERS for node in all_nodes(graph)):
            graph = _Rewriter(graph).rewritten(graph, version)
    for node in all_nodes(graph):
        old, new = schema_of(node, graph.opsets), schema_of(node, opsets)
        if old and new and new.deprecated and not old.deprecated:
            raise _refusal(node, f"opset {new.since_version} of {node.domain or 'ONNX'} removed it")
    return _in_opsets(graph, opsets)


def _in_opsets(graph: Graph, opsets: Mapping[str, int]) -> Graph:
    nodes = tuple(with_subgraphs(node, lambda inner: _in_opsets(inner, opsets)) for node in graph.nodes)
    return replace(graph, nodes=nodes, opsets=opsets)


def _refusal(node: Node, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{node} cannot join a graph of a newer opset, since {reason}; export the model with a newer one"
    )


def _adapter(version: int, *ops: str) -> Callable[[_Adapter], _Adapter]:
    def register(adapt: _Adapter) -> _Adapter:
        ADAPTERS.update({(op, version): adapt for op in ops})
        return adapt

    return register


def _without(node: Node, *keys: str) -> Node:
    return replace(node, attributes={key: value for key, value in node.attributes.items() if key not in keys})


def _with_defaults(node: Node, **attributes: Any) -> Node:
    return replace(node, attributes={**attributes, **node.attributes})


def _with_inputs(out: _Rewriter, node: Node, **dtypes: Any) -> Node:
    """The node with these attributes as its next inputs."""
    given = {key: value for key in dtypes if (value := node.attributes.get(key, ())) != ()}
    with np.errstate(over="ignore"):  # a float32 bound may be infinite in float16
        added = [out.constant(np.array(given[key], dtypes[key])) if key in given else "" for key in dtypes]
    while added and not added[-1]:
        added.pop()
    return replace(_without(node, *dtypes), inputs=(*node.inputs, *added))


def _ending_with(node: Node, op: str, *inputs: str, **attributes: Any) -> Node:
    return Node(node.name, op, inputs, node.outputs, attributes)


@_adapter(13, "ReduceSum", "Squeeze", "Unsqueeze")
@_adapter(18, "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
@_adapter(18, "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd")
def _axes(out: _Rewriter, node: Node) -> Node:
    return _with_inputs(out, node, axes=np.int64)


@_adapter(9, "BatchNormalization")
def _spatial(_: _Rewriter, node: Node) -> Node:
    if not node.attributes.get("spatial", 1):
        raise _refusal(node, "it has statistics for each position")
    return _without(node, "spatial")


@_adapter(14, "BatchNormalization")
def _training(_: _Rewriter, node: Node) -> Node:
    if any(node.outputs[1:]):
        raise _refusal(node, "it was exported for training")
    return replace(node, outputs=node.outputs[:1])


@_adapter(11, "Clip")
def _clip(out: _Rewriter, node: Node) -> Node:
    return _with_inputs(out, node, min=out.dtype(node), max=out.dtype(node))


@_adapter(20, "DFT")
def _dft(out: _Rewriter, node: Node) -> Node:
    return _with_inputs(
        out, replace(_with_defaults(node, axis=1), inputs=(*node.inputs, "")[:2]), axis=np.int64
    )


@_adapter(10, "Dropout")
def _dropout_mask(out: _Rewriter, node: Node) -> Node:
    """The mask had the input's type."""
    if not any(node.outputs[1:]):
        return node
    mask = out.names.fresh(f"{node.name}/mask")
    out.nodes.append(replace(node, outputs=(node.outputs[0], mask)))
    return Node(
        mask, "Cast", (mask,), node.outputs[1:], {"to": helper.np_dtype_to_tensor_dtype(out.dtype(node))}
    )


@_adapter(12, "Dropout")
def _dropout_ratio(_: _Rewriter, node: Node) -> Node:
    return _without(node, "ratio")


@_adapter(20, "GridSample")
def _grid_sample(_: _Rewriter, node: Node) -> Node:
    mode = node.attributes.get("mode", "bilinear")
    return replace(node, attributes={**node.attributes, "mode": mode.removeprefix("bi")})


@_adapter(21, "GroupNormalization")
def _group_normalization(out: _Rewriter, node: Node) -> Node:
    """The scale and the bias were one to a group."""
    x, *affine = node.inputs
    repeats = out.emit("Div", out.size(x, 1), np.array([node.attributes["num_groups"]], np.int64))
    shape = out.emit("Concat", np.array([1], np.int64), repeats, axis=0)
    columns = (out.emit("Reshape", each, np.array([-1, 1], np.int64)) for each in affine)
    flat = (
        out.emit("Reshape", out.emit("Expand", each, shape), np.array([-1], np.int64)) for each in columns
    )
    return replace(node, inputs=(x, *flat))


@_adapter(11, "OneHot")
def _one_hot(out: _Rewriter, node: Node) -> Node:
    """A negative index was out of range, as `depth` is."""
    indices, depth = (out.emit("Cast", each, to=TensorProto.INT64) for each in node.inputs[:2])
    scalar = out.emit("Reshape", depth, np.empty(0, np.int64))
    outside = out.emit("Where", out.emit("Less", indices, np.int64(0)), scalar, indices)
    return replace(node, inputs=(outside, *node.inputs[1:]))


@_adapter(11, "Pad")
def _pad(out: _Rewriter, node: Node) -> Node:
    return _with_inputs(out, node, pads=np.int64, value=out.dtype(node))


@_adapter(11, "Resize", "Upsample")
def _resize(out: _Rewriter, node: Node) -> Node:
    """As in ONNX Runtime, the nearest pixel is rounded down on an axis that grows, and up on the others."""
    (x, scales), roi = node.inputs, out.constant(np.empty(0, np.float32))
    attributes = {
        "mode": node.attributes.get("mode", "nearest"),
        "coordinate_transformation_mode": "asymmetric",
    }
    known: Array | None = out.values.get(scales)
    only_grows = node.op == "Upsample" or (known is not None and (known >= 1).all())
    if attributes["mode"] == "nearest" and not only_grows:
        x = out.emit(
            "Resize", x, roi, out.emit("Min", scales, np.float32(1)), nearest_mode="ceil", **attributes
        )
        scales = out.emit("Max", scales, np.float32(1))
    return _ending_with(node, "Resize", x, roi, scales, nearest_mode="floor", **attributes)


@_adapter(13, "Resize")
def _resize_placeholders(out: _Rewriter, node: Node) -> Node:
    """An empty tensor stood for an input that is left out."""
    x, *rest = node.inputs
    return replace(
        node, inputs=(x, *("" if each in out.values and not out.values[each].size else each for each in rest))
    )


@_adapter(16, "RoiAlign")
def _roi_align(_: _Rewriter, node: Node) -> Node:
    return _with_defaults(node, coordinate_transformation_mode="output_half_pixel")


@_adapter(9, "Scan")
def _scan(_: _Rewriter, node: Node) -> Node:
    raise _refusal(node, "it has a batch axis of its own")


@_adapter(11, "Scatter")
def _scatter(_: _Rewriter, node: Node) -> Node:
    return replace(node, op="ScatterElements")


@_adapter(10, "Slice")
def _slice(out: _Rewriter, node: Node) -> Node:
    return _with_inputs(out, node, starts=np.int64, ends=np.int64, axes=np.int64)


@_adapter(13, "Hardmax", "LogSoftmax", "Softmax")
def _softmax(out: _Rewriter, node: Node) -> Node:
    """A row was everything from `axis` on."""
    [x], axis = node.inputs, node.attributes.get("axis", 1)
    shape = out.tensors[x].shape if x in out.tensors else None
    if axis == -1 or (shape is not None and axis == len(shape) - 1):
        return replace(node, attributes={"axis": -1})
    rows = out.emit(node.op, out.emit("Flatten", x, axis=axis), axis=-1)
    return _ending_with(node, "Reshape", rows, out.emit("Shape", x))


@_adapter(13, "Split")
def _split_sizes(out: _Rewriter, node: Node) -> Node:
    return _with_inputs(out, node, split=np.int64)


@_adapter(18, "Split")
def _split_count(_: _Rewriter, node: Node) -> Node:
    return node if any(node.inputs[1:]) else _with_defaults(node, num_outputs=len(node.outputs))


@_adapter(10, "TopK")
def _top_k(out: _Rewriter, node: Node) -> Node:
    k = out.constant(np.array([node.attributes["k"]], np.int64))
    return replace(_without(node, "k"), inputs=(*node.inputs, k))


@_adapter(9, "Upsample")
def _upsample(out: _Rewriter, node: Node) -> Node:
    return _with_inputs(out, node, scales=np.float32)
