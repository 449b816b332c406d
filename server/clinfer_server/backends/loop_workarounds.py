"""Rewrites of Loop and Scan that both ONNX Runtime and ONNX's evaluator need to give the right result.

Both get zero iterations wrong, or fail on them: each scan output should then be empty, with the other sizes
that a first iteration would have given it. Both also need a Loop's optional parts to be explicit.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import cast

import numpy as np

from clinfer.descriptions import Shape
from clinfer.errors import InvalidModelError
from clinfer.tensor_info import Array, Dimension, TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.declarations import as_declared
from clinfer_server.graph.emitter import Emitter
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.graph.limits import MAX_RANK
from clinfer_server.graph.structure import (
    all_nodes,
    constants_by_name,
    names_in_use,
    tensors_by_name,
    with_subgraphs,
)

_KEPT_SHAPES = 256

_Shape = Sequence[Dimension]


class LoopWorkarounds:
    """`graph` is the rewritten graph, and `feeds` makes its inputs from the original's.

    A size such as 3n has no name in ONNX's inference. A scan output with one takes its shape from an extra
    input, which is inferred from each run's exact shapes.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = self._original = graph
        self._shape_inputs: dict[str, TensorInfo] = {}
        loops = [node for node in all_nodes(graph) if node.op in ("Loop", "Scan")]
        if not loops:
            return
        rewriter = _LoopRewriter(graph)
        rewritten = rewriter.rewrite(graph)
        self._shape_inputs = rewriter.shape_inputs
        extra = {info.name: info for info in self._shape_inputs.values()}
        self.graph = replace(rewritten, inputs=(*graph.inputs, *extra), tensors={**graph.tensors, **extra})
        self._captured = {name for node in loops for body in node.subgraphs for name in body.captures}
        self._item_shapes = lru_cache(_KEPT_SHAPES)(partial(_item_shapes, graph, self._shape_inputs))

    def feeds(self, inputs: Sequence[Array]) -> dict[str, Array]:
        feeds = dict(zip(self._original.inputs, inputs, strict=True))
        if not self._shape_inputs:
            return feeds
        sizes = tuple(
            (name, tuple(array.ravel().tolist()))
            for name, array in feeds.items()
            if name in self._captured
            and array.dtype == np.int64
            and array.ndim < 2
            and array.size <= MAX_RANK
        )
        return feeds | self._item_shapes(tuple(array.shape for array in inputs), sizes)


def _item_shapes(
    graph: Graph,
    shape_inputs: Mapping[str, TensorInfo],
    shapes: Sequence[Shape],
    sizes: Iterable[tuple[str, Sequence[int]]],
) -> dict[str, Array]:
    """The extra inputs, given the others' shapes and the values of some. An unknown size is 0."""
    shape_of = dict(zip(graph.inputs, shapes, strict=True))
    constants = {name: np.array(values, np.int64).reshape(shape_of[name]) for name, values in sizes}
    exact = replace(
        graph,
        inputs=tuple(name for name in graph.inputs if name not in constants),
        constants={**graph.constants, **constants},
        tensors={
            name: replace(info, shape=shape_of.get(name, info.shape)) for name, info in graph.tensors.items()
        },
    )
    found: list[Mapping[str, TensorInfo]] = []
    with suppress(InvalidModelError):
        rewriter = _LoopRewriter(exact := infer_tensors(exact))
        rewriter.rewrite(exact)
        # A body inferred alone sees the constants around it, and in the whole graph the computed sizes.
        found = [rewriter.items, tensors_by_name(exact)]
    feeds = {}
    for name, info in shape_inputs.items():
        feeds[info.name] = vector = np.zeros(cast(Shape, info.shape), np.int64)
        for shape in (tensors[name].shape or () for tensors in found if name in tensors):
            if len(shape) == len(vector):
                np.maximum(vector, np.array([s if isinstance(s, int) else 0 for s in shape]), out=vector)
    return feeds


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
        self.items: dict[str, TensorInfo] = {}
        """The bodies' scan outputs, as a first iteration would give them."""
        self.shape_inputs: dict[str, TensorInfo] = {}
        """For each of those with a size that has no name, the extra input that gives its shape."""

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
        """A stack of zero items."""
        self.items[item.name] = item
        sizes = [self._item_size(out, item, index) for index in range(len(item.shape or ()))]
        sizes.insert(axis % (len(sizes) + 1), iterations)
        element = np.full([1] * len(sizes), "" if item.dtype.hasobject else 0, item.dtype)
        return out.emit("Tile", element, out.emit("Concat", *sizes, axis=0))

    def _item_size(self, out: Emitter, item: TensorInfo, axis: int) -> str | Array:
        assert item.shape
        if isinstance(size := item.shape[axis], int):
            return np.array([size], np.int64)
        if size is not None and size in self._origins:
            return out.size(*self._origins[size])
        vector = TensorInfo(self._names.fresh("loop/shape"), np.dtype(np.int64), (len(item.shape),))
        return out.emit(
            "Gather", self.shape_inputs.setdefault(item.name, vector).name, np.array([axis], np.int64)
        )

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
