"""Gives a Loop or Scan that makes no turn its results, which the fallback backends get wrong or fail on.

Each scan output is then empty, with the other sizes that a first turn would have given it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from clinfer.errors import InvalidModelError
from clinfer.tensor_info import Array, Dimension, TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.declarations import as_declared
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.graph.structure import all_nodes, names_in_use, walk, with_subgraphs

_Shape = Sequence[Dimension]


def spell_empty_loops(graph: Graph) -> Graph:
    """The graph with an If for each Loop and Scan, whose first branch is for no turn."""
    if not any(node.op in ("Loop", "Scan") for node in all_nodes(graph)):
        return graph
    return _Speller(graph).rewrite(graph)


class _Speller:
    def __init__(self, whole: Graph) -> None:
        self._whole = whole
        self._names = names_in_use(whole)
        self._constants = {name: value for each in walk(whole) for name, value in each.constants.items()}
        self._tensors = {name: info for each in walk(whole) for name, info in each.tensors.items()}
        self._origins = {
            size: (name, axis)
            for name in whole.inputs
            if name in whole.tensors
            for axis, size in enumerate(whole.tensors[name].shape or ())
            if isinstance(size, str)
        }
        """For the name of an open size, a tensor and an axis that have it."""

    def rewrite(self, graph: Graph) -> Graph:
        nodes = []
        for node in graph.nodes:
            inner = with_subgraphs(node, self.rewrite)
            if (node.domain, node.op) == ("", "Loop"):
                nodes += self._loop(inner, node.attributes["body"])
            elif (node.domain, node.op) == ("", "Scan") and graph.opsets[""] >= 9:
                nodes += self._scan(inner, node.attributes["body"])
            else:
                nodes.append(inner)
        return replace(graph, nodes=tuple(nodes))

    def _loop(self, node: Node, body: Graph) -> list[Node]:
        carried = node.inputs[2:]
        counters = [self._tensors[name].shape if name in self._tensors else () for name in body.inputs[:2]]
        pairs = zip(body.inputs[2:], body.outputs[1:], strict=False)
        turn = self._first_turn(body, [*counters, *map(self._open_shape, carried)], pairs)[1 + len(carried) :]
        outputs, nodes = list(node.outputs), list[Node]()
        for place, (name, result) in enumerate(zip(node.outputs[len(carried) :], turn, strict=False)):
            if name and result:
                stacked = outputs[len(carried) + place] = self._names.fresh(name)
                turns, empty, passed = self._size(nodes, stacked, 0), list[Node](), list[Node]()
                if_none = self._branch(empty, [self._empty(empty, result, turns, 0)], [name])
                if_some = self._branch(passed, [self._emit(passed, "Identity", stacked)], [name])
                self._choose(nodes, turns, if_none, if_some, [name])
        return [replace(node, outputs=tuple(outputs)), *nodes]

    def _scan(self, node: Node, body: Graph) -> list[Node]:
        count = node.attributes["num_scan_inputs"]
        states, sequences = node.inputs[:-count], node.inputs[-count:]
        axes = node.attributes.get("scan_input_axes") or [0] * count
        shapes = [self._open_shape(name) for name in sequences]
        if len(axes) != len(shapes) or any(
            shape is not None and not -len(shape) <= axis < len(shape)
            for shape, axis in zip(shapes, axes, strict=True)
        ):
            return [node]  # The backend says what is wrong with it.
        lengths = [shape and shape.pop(axis) for shape, axis in zip(shapes, axes, strict=True)]
        if any(isinstance(length, int) and length for length in lengths):
            return [node]
        pairs = zip(body.inputs[: len(states)], body.outputs, strict=False)
        turn = self._first_turn(body, [*map(self._open_shape, states), *shapes], pairs)[len(states) :]
        if None in turn or len(states) + len(turn) != len(node.outputs):
            return [node]
        nodes, empty = list[Node](), list[Node]()
        turns = self._size(nodes, sequences[0], axes[0])
        results = [self._emit(empty, "Identity", name) for name in states]
        for result, axis in zip(
            turn, node.attributes.get("scan_output_axes") or [0] * len(turn), strict=False
        ):
            results += [self._empty(empty, result, turns, axis)] if result else []
        outputs = [name or self._names.fresh("unused") for name in node.outputs]
        scan = replace(node, outputs=tuple(map(self._names.fresh, outputs)))
        if_none, if_some = self._branch(empty, results, outputs), self._branch([scan], scan.outputs, outputs)
        self._choose(nodes, turns, if_none, if_some, outputs)
        return nodes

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

    def _first_turn(
        self, body: Graph, shapes: Sequence[_Shape | None], carried: Iterable[tuple[str, str]]
    ) -> list[TensorInfo | None]:
        """The body's results, as declared where inference cannot tell. None if neither gives a rank.

        `carried` pairs each carried value's input with its output.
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
        # A scan output has one shape in all turns, so a carried value that it is made from has too.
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

    def _empty(self, nodes: list[Node], turn: TensorInfo, turns: str, axis: int) -> str:
        """A stack of no results. A size that nothing tells is 0."""
        sizes = [
            self._size(nodes, *self._origins[size])
            if isinstance(size, str) and size in self._origins
            else self._constant(nodes, np.array([size if isinstance(size, int) else 0], np.int64))
            for size in turn.shape or ()
        ]
        sizes.insert(axis % (len(sizes) + 1), turns)
        element = np.full([1] * len(sizes), "" if turn.dtype.hasobject else 0, turn.dtype)
        return self._emit(
            nodes, "Tile", self._constant(nodes, element), self._emit(nodes, "Concat", *sizes, axis=0)
        )

    def _branch(self, nodes: Sequence[Node], results: Sequence[str], like: Sequence[str]) -> Graph:
        types = {
            result: TensorInfo(result, self._tensors[name].dtype, None)
            for result, name in zip(results, like, strict=False)
            if name in self._tensors
        }
        return Graph(tuple(nodes), (), tuple(results), {}, types, self._whole.opsets)

    def _choose(
        self, nodes: list[Node], turns: str, if_none: Graph, if_some: Graph, outputs: Sequence[str]
    ) -> None:
        is_none = self._emit(nodes, "Equal", turns, self._constant(nodes, np.array([0], np.int64)))
        branches = {"then_branch": if_none, "else_branch": if_some}
        nodes.append(Node(self._names.fresh("no_turn"), "If", (is_none,), tuple(outputs), branches))

    def _size(self, nodes: list[Node], name: str, axis: int) -> str:
        index = self._constant(nodes, np.array([axis], np.int64))
        return self._emit(nodes, "Gather", self._emit(nodes, "Shape", name), index)

    def _constant(self, nodes: list[Node], value: Array) -> str:
        return self._emit(nodes, "Constant", value=value)

    def _emit(self, nodes: list[Node], op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(Node(name := self._names.fresh("no_turn"), op, inputs, (name,), attributes))
        return name


def _open_sizes(info: TensorInfo, name: str) -> TensorInfo:
    """The tensor under another name, with only its rank and the names of its open sizes."""
    shape = info.shape and tuple(size if isinstance(size, str) else None for size in info.shape)
    return TensorInfo(name, info.dtype, shape)
