"""Rewrites of Loop and Scan that both ONNX Runtime and ONNX's evaluator need to give the right result.

Both get zero iterations wrong, or fail on them: each scan output should then be empty, with the other sizes
that a first iteration would have given it. Both also need a Loop's optional parts to be explicit.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from clinfer.errors import InvalidModelError
from clinfer.tensor_info import Array, Dimension, TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.declarations import as_declared
from clinfer_server.graph.emitter import Emitter
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.graph.structure import (
    all_nodes,
    constants_by_name,
    names_in_use,
    tensors_by_name,
    with_subgraphs,
)

_Shape = Sequence[Dimension]


def with_loop_workarounds(graph: Graph) -> Graph:
    if not any(node.op in ("Loop", "Scan") for node in all_nodes(graph)):
        return graph
    return _LoopRewriter(graph).rewrite(graph)


class _LoopRewriter:
    """Adds an If to each Loop and Scan, whose first branch makes the results of zero iterations."""

    def __init__(self, whole: Graph) -> None:
        self._whole = whole
        self._names = names_in_use(whole)
        self._constants = constants_by_name(whole)
        self._tensors = tensors_by_name(whole)
        self._origins = {
            size: (name, axis)
            for name in whole.inputs
            if name in whole.tensors
            for axis, size in enumerate(whole.tensors[name].shape or ())
            if isinstance(size, str)
        }
        """For the name of an open size, a tensor and an axis that have it."""

    def rewrite(self, graph: Graph) -> Graph:
        out = self._emitter()
        for node in graph.nodes:
            inner = with_subgraphs(node, self.rewrite)
            if (node.domain, node.op) == ("", "Loop"):
                self._loop(out, _explicit(out, inner), node.attributes["body"])
            elif (node.domain, node.op) == ("", "Scan") and graph.opsets[""] >= 9:
                self._scan(out, inner, node.attributes["body"])
            else:
                out.nodes.append(inner)
        return replace(graph, nodes=tuple(out.nodes), constants={**graph.constants, **out.constants})

    def _loop(self, out: Emitter, node: Node, body: Graph) -> None:
        carried = node.inputs[2:]
        counters = [self._tensors[name].shape if name in self._tensors else () for name in body.inputs[:2]]
        pairs = zip(body.inputs[2:], body.outputs[1:], strict=False)
        results = self._first_iteration(body, [*counters, *map(self._open_shape, carried)], pairs)
        scanned = zip(node.outputs[len(carried) :], results[1 + len(carried) :], strict=False)
        items = {name: item for name, item in scanned if name and item}
        stacked = {name: self._names.fresh(name) for name in items}
        out.nodes.append(replace(node, outputs=tuple(stacked.get(name, name) for name in node.outputs)))
        for name, item in items.items():
            iterations, empty, passed = out.size(stacked[name], 0), self._emitter(), self._emitter()
            if_zero = self._branch(empty, [self._empty(empty, item, iterations, 0)], [name])
            otherwise = self._branch(passed, [passed.emit("Identity", stacked[name])], [name])
            _choose(out, iterations, if_zero, otherwise, [name])

    def _scan(self, out: Emitter, node: Node, body: Graph) -> None:
        count = node.attributes["num_scan_inputs"]
        axes = node.attributes.get("scan_input_axes") or [0] * count
        if (items := self._scan_items(node, body, axes)) is None:
            out.nodes.append(node)
            return
        iterations, empty, scan = out.size(node.inputs[-count], axes[0]), self._emitter(), self._emitter()
        results = [empty.emit("Identity", name) for name in node.inputs[:-count]]
        for item, axis in zip(
            items, node.attributes.get("scan_output_axes") or [0] * len(items), strict=False
        ):
            results.append(self._empty(empty, item, iterations, axis))
        outputs = [name or self._names.fresh("unused") for name in node.outputs]
        scan.nodes.append(replace(node, outputs=tuple(map(self._names.fresh, outputs))))
        otherwise = self._branch(scan, scan.nodes[0].outputs, outputs)
        _choose(out, iterations, self._branch(empty, results, outputs), otherwise, outputs)

    def _scan_items(self, node: Node, body: Graph, axes: Sequence[int]) -> list[TensorInfo] | None:
        """One iteration's scan outputs. None if they are unknown, or the Scan is malformed or never empty."""
        count = node.attributes["num_scan_inputs"]
        states, shapes = node.inputs[:-count], [self._open_shape(name) for name in node.inputs[-count:]]
        if (
            len(axes) != count
            or len(shapes) != count
            or any(
                shape is not None and not -len(shape) <= axis < len(shape)
                for shape, axis in zip(shapes, axes, strict=True)
            )
        ):
            return None
        lengths = [shape and shape.pop(axis) for shape, axis in zip(shapes, axes, strict=True)]
        if any(isinstance(length, int) and length for length in lengths):
            return None
        pairs = zip(body.inputs[: len(states)], body.outputs, strict=False)
        results = self._first_iteration(body, [*map(self._open_shape, states), *shapes], pairs)
        items = [item for item in results[len(states) :] if item]
        return items if len(states) + len(items) == len(results) == len(node.outputs) else None

    def _open_shape(self, name: str) -> list[Dimension] | None:
        """The tensor's shape, with a name in `_origins` for each open size."""
        info = self._tensors.get(name)
        if info is None or info.shape is None:
            return None
        shape = list(info.shape)
        for axis, size in enumerate(info.shape):
            if not isinstance(size, int) and size not in self._origins:
                shape[axis] = symbol = f"{name}[{axis}]"
                self._origins[symbol] = name, axis
        return shape

    def _first_iteration(
        self, body: Graph, shapes: Sequence[_Shape | None], carried: Iterable[tuple[str, str]]
    ) -> list[TensorInfo | None]:
        """The body's results, as declared where inference cannot tell. None if neither gives a rank.

        `carried` pairs each loop-carried value's input with its output.
        """
        constants = {name: self._constants[name] for name in body.captures if name in self._constants}
        given = dict(zip(body.inputs, shapes, strict=False))
        given |= {name: self._open_shape(name) for name in body.captures if name not in constants}
        tensors = {
            name: replace(self._tensors[name], shape=None if shape is None else tuple(shape))
            for name, shape in given.items()
            if name in self._tensors
        }
        alone = replace(
            body,
            inputs=tuple(given),
            constants={**body.constants, **constants},
            tensors={**body.tensors, **tensors},
        )
        # A scan output has one shape in every iteration, so a loop-carried value that feeds it has too.
        steady = {
            after: _open_sizes(tensors[before], after) for before, after in carried if before in tensors
        }
        try:
            found = infer_tensors(alone, assuming=steady).tensors
        except InvalidModelError:
            found = body.tensors
        infos = (found.get(name) for name in body.outputs)
        described = (info and as_declared(info, self._whole) for info in infos)
        return [info if info and info.shape is not None else None for info in described]

    def _empty(self, out: Emitter, item: TensorInfo, iterations: str, axis: int) -> str:
        """A stack of zero items. A size that is unknown is 0."""
        sizes: list[str | Array] = [
            out.size(*self._origins[size])
            if isinstance(size, str) and size in self._origins
            else np.array([size if isinstance(size, int) else 0], np.int64)
            for size in item.shape or ()
        ]
        sizes.insert(axis % (len(sizes) + 1), iterations)
        element = np.full([1] * len(sizes), "" if item.dtype.hasobject else 0, item.dtype)
        return out.emit("Tile", element, out.emit("Concat", *sizes, axis=0))

    def _branch(self, branch: Emitter, results: Sequence[str], like: Sequence[str]) -> Graph:
        types = {
            result: TensorInfo(result, self._tensors[name].dtype, None)
            for result, name in zip(results, like, strict=False)
            if name in self._tensors
        }
        return Graph(tuple(branch.nodes), (), tuple(results), branch.constants, types, self._whole.opsets)

    def _emitter(self) -> Emitter:
        return Emitter(self._names, "loop")


def _choose(out: Emitter, iterations: str, if_zero: Graph, otherwise: Graph, outputs: Sequence[str]) -> None:
    is_zero = out.emit("Equal", iterations, np.array([0], np.int64))
    branches = {"then_branch": if_zero, "else_branch": otherwise}
    out.nodes.append(Node(out.names.fresh("loop/If"), "If", (is_zero,), tuple(outputs), branches))


def _explicit(out: Emitter, loop: Node) -> Node:
    """The Loop with a condition, and with a rank for its body's iteration number and condition."""
    trip_count, condition, *carried = (*loop.inputs, *[""] * (2 - len(loop.inputs)))
    inputs = trip_count, condition or out.constant(np.array(True)), *carried
    return with_subgraphs(replace(loop, inputs=inputs), _with_scalar_counters)


def _with_scalar_counters(body: Graph) -> Graph:
    counters = zip(body.inputs, (np.int64, np.bool_), strict=False)
    scalars = {name: TensorInfo(name, np.dtype(dtype), ()) for name, dtype in counters}
    ranked = {name: info for name, info in body.tensors.items() if info.shape is not None}
    return replace(body, tensors={**body.tensors, **scalars, **ranked})


def _open_sizes(info: TensorInfo, name: str) -> TensorInfo:
    """The tensor under another name, with only its rank and the names of its open sizes."""
    shape = info.shape and tuple(size if isinstance(size, str) else None for size in info.shape)
    return TensorInfo(name, info.dtype, shape)
