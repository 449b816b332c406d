"""Joins models into one graph, which is then compiled and fused like any other. Each is inlined."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from clinfer.descriptions import Direction
from clinfer.errors import Error, ExternalWeightsError, InvalidModelError
from clinfer.shapes import argument_shape, named_sizes, with_sizes
from clinfer.tensor_info import Dimension, TensorInfo, shape_text
from clinfer_server.formats.metadata import Metadata, Model, within_limit
from clinfer_server.formats.validation import validated
from clinfer_server.graph import Graph, Node, limits
from clinfer_server.graph.declarations import as_declared
from clinfer_server.graph.emitter import Emitter
from clinfer_server.graph.structure import (
    Names,
    all_nodes,
    names_in_use,
    topologically_sorted,
    walk,
    with_subgraphs,
)
from clinfer_server.graph.upgrade import common_opsets, upgraded


class Step(NamedTuple):
    """One use of a model. Its nodes are named `name/...` in the chain.

    `inputs` and `outputs` map the model's tensors, by name or alias, to the chain's. A step with no name is
    the model that the others are added to: its nodes keep their names, and its tensors their aliases.
    """

    name: str
    model: Model
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


def compose(steps: Sequence[Step], outputs: Sequence[str], inputs: Sequence[TensorInfo] = ()) -> Model:
    """The steps, in any order, as one model. Without `inputs`, it takes the tensors that no step makes."""
    steps = [_by_name(step) for step in steps]
    made = {name for step in steps for name in step.outputs.values()}
    tensors = {info.name: info for info in inputs}
    for step in () if inputs else steps:
        for own, name in step.inputs.items():
            if name not in made:
                tensors.setdefault(name, replace(step.model.graph.tensors[own], name=name))
    return inline(Model(Graph((), tuple(tensors), tuple(outputs), {}, tensors, {}), Metadata()), steps)


def inline(outer: Model, steps: Sequence[Step]) -> Model:
    """`outer` with the steps' nodes. It is not validated yet, and lacks the tensors that the steps make."""
    steps = [_by_name(step) for step in steps]
    graphs = [outer.graph, *(step.model.graph for step in steps)]
    limits.check_node_count(sum(map(node_count, graphs)))
    opsets = common_opsets(graphs)
    around = upgraded(_validated_without(steps, outer.graph), opsets)
    inliner = _Inliner(around, outer.graph)
    for step in steps:
        with naming_step(step.name):
            inliner.add(step)
    graph, metadata = _described(inliner.finish(), outer.metadata, steps)
    return Model(validated(graph), metadata)


def node_count(graph: Graph) -> int:
    return sum(len(each.nodes) for each in walk(graph))


@contextmanager
def naming_step(name: str) -> Iterator[None]:
    """Errors say which of a chain's models they are about."""
    where = f"in {name!r}: " if name else ""
    try:
        yield
    except ExternalWeightsError as error:  # which would tell a client to send the chain again
        raise InvalidModelError(f"{where}{error}") from None
    except Error as error:
        raise type(error)(f"{where}{error}") from None


def _by_name(step: Step) -> Step:
    """The step without aliases. It must give each of the model's inputs once."""
    graph, metadata = step.model

    def resolved(direction: Direction, given: Mapping[str, str], known: Sequence[str]) -> dict[str, str]:
        names = {alias: name for (side, name), alias in metadata.aliases.items() if side == direction}
        names |= {name: name for name in known}
        if unknown := [name for name in given if name not in names]:
            raise InvalidModelError(f"the model has no {direction} {unknown[0]!r}, only {list(names)}")
        if len(found := {names[own]: name for own, name in given.items()}) < len(given):
            raise InvalidModelError(f"{list(given)} has both the name and the alias of one {direction}")
        return found

    with naming_step(step.name):
        inputs = resolved("input", step.inputs, graph.inputs)
        if missing := [name for name in graph.inputs if name not in inputs]:
            raise InvalidModelError(f"nothing is given for the model's input {missing[0]!r}")
        return step._replace(inputs=inputs, outputs=resolved("output", step.outputs, graph.outputs))


def _validated_without(steps: Sequence[Step], outer: Graph) -> Graph:
    """The outer graph on its own: it takes the steps' results as inputs, and gives their arguments."""
    known, results = {*outer.inputs, *outer.constants, *outer.producers}, {}
    for step in steps:
        for own, name in step.outputs.items():
            if name in known:
                raise InvalidModelError(f"{step.name!r} makes tensor {name!r}, which has another source")
            known.add(name)
            results[name] = replace(with_sizes(step.model.graph.tensors[own], {}), name=name)
    readers = {name: repr(step.name) for step in steps for name in step.inputs.values()}
    readers |= dict.fromkeys(outer.outputs, "an output")
    if missing := [name for name in readers if name not in known]:
        raise InvalidModelError(
            f"{readers[missing[0]]} needs tensor {missing[0]!r}, which no input or step gives"
        )
    tensors = {**outer.tensors, **results}
    return validated(
        replace(outer, inputs=(*outer.inputs, *results), outputs=tuple(readers), tensors=tensors)
    )


class _Inliner:
    def __init__(self, around: Graph, outer: Graph) -> None:
        self._around, self._outer = around, outer
        self._out = Emitter(names_in_use(around))
        self._node_names = Names(node.name for node in all_nodes(around))
        self._tensors = {**outer.tensors, **{name: around.tensors[name] for name in outer.inputs}}
        self._models: dict[Graph, tuple[Graph, dict[str, str]]] = {}
        """Each model's upgraded graph, and the names of its constants, which all its steps share."""

    def add(self, step: Step) -> None:
        out, read = self._out, step.model.graph
        out.prefix = step.name and f"{step.name}/"
        if read not in self._models:
            graph = upgraded(read, self._around.opsets)
            self._models[read] = graph, {own: self._fresh(own) for own in graph.constants}
        graph, constants = self._models[read]
        names = {own: self._argument(graph.tensors[own], name) for own, name in step.inputs.items()}
        names |= {"": "", **constants}
        sizes = named_sizes((graph.tensors[own], self._info(name).shape) for own, name in step.inputs.items())
        for each in walk(graph):
            own_names = (*each.inputs, *each.constants, *each.producers)
            names |= {own: self._fresh(own) for own in own_names if own not in names}
        body = self._renamed(replace(graph, inputs=()), names, sizes, graph)
        out.nodes += body.nodes
        out.constants |= body.constants
        self._tensors |= {name: body.tensors[name] for name in body.producers if name in body.tensors}
        for own, name in step.outputs.items():
            self._emit(own, "Identity", names[own], output=name)
            self._tensors[name] = replace(body.tensors[names[own]], name=name)

    def finish(self) -> Graph:
        nodes = topologically_sorted([*self._around.nodes, *self._out.nodes])
        constants = {**self._around.constants, **self._out.constants}
        inputs, outputs = self._outer.inputs, self._outer.outputs
        return Graph(nodes, inputs, outputs, constants, self._tensors, self._around.opsets)

    def _info(self, name: str) -> TensorInfo:
        if name not in self._around.tensors:
            raise InvalidModelError(f"the type of its argument {name!r} cannot be inferred")
        return (self._tensors if name in self._outer.inputs else self._around.tensors)[name]

    def _fresh(self, own: str) -> str:
        return self._out.names.fresh(f"{self._out.prefix}{own}")

    def _fresh_node(self, own: str) -> str:
        """Apart from tensors' names, so that a hint can name a node as the model's file does."""
        return self._node_names.fresh(f"{self._out.prefix}{own}")

    def _emit(self, label: str, op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or self._fresh(op)
        self._out.nodes.append(Node(self._fresh_node(label), op, inputs, (output,), attributes))
        return output

    def _argument(self, expected: TensorInfo, name: str) -> str:
        """What the model reads. A request that gives it sizes which it would refuse on its own must fail."""
        given, is_input = self._info(name), name in self._outer.inputs
        shape = argument_shape(expected, given)
        if is_input:
            self._tensors[name] = replace(given, shape=shape)
        if is_input or not shape:
            return name
        label = f"{expected.name} must be {shape_text(expected.shape)}"
        if given.shape is None:  # zeros copy the sizes, which gives the compiler the model's rank
            name = self._emit(label, "Reshape", name, self._out.constant(np.zeros(len(shape), np.int64)))
        # A Split into one part changes nothing, and fails for any other size. Reshapes would be merged away.
        for axis, size in enumerate(shape):
            if isinstance(size, int) and (given.shape is None or given.shape[axis] != size):
                if self._around.opsets[""] < 13:
                    name = self._emit(label, "Split", name, axis=axis, split=(size,))
                else:
                    sizes = self._out.constant(np.array([size], np.int64))
                    name = self._emit(label, "Split", name, sizes, axis=axis)
        return name

    def _renamed(
        self, graph: Graph, names: Mapping[str, str], sizes: Mapping[str, Dimension], whole: Graph
    ) -> Graph:
        """The graph with the chain's names for its tensors and open sizes, and its shapes as declared."""

        def renamed_node(node: Node) -> Node:
            return replace(
                with_subgraphs(node, lambda inner: self._renamed(inner, names, sizes, whole)),
                name=self._fresh_node(node.name),
                inputs=tuple(names[own] for own in node.inputs),
                outputs=tuple(names[own] for own in node.outputs),
            )

        return Graph(
            tuple(map(renamed_node, graph.nodes)),
            tuple(names[own] for own in graph.inputs),
            tuple(names[own] for own in graph.outputs),
            {names[own]: value for own, value in graph.constants.items()},
            {
                names[own]: replace(with_sizes(as_declared(info, whole), sizes), name=names[own])
                for own, info in graph.tensors.items()
            },
            graph.opsets,
            file_names={
                names[own]: graph.file_names.get(own, own) for own in (*graph.inputs, *graph.outputs)
            },
        )


def _described(graph: Graph, own: Metadata, steps: Sequence[Step]) -> Model:
    """An input or output that is a step's, unchanged, keeps its labels and its quantisation."""
    taken = {
        name: (step, port) for step in steps for port, name in step.inputs.items() if name in graph.inputs
    }
    ports = taken | {name: (step, port) for step in steps for port, name in step.outputs.items()}
    tensors, labels = dict(graph.tensors), {}
    for name in (*graph.inputs, *graph.outputs):
        source = name
        while source not in ports and (node := graph.producers.get(source)) and node.op == "Identity":
            source = node.inputs[0]
        if source in ports:
            step, port = ports[source]
            info = step.model.graph.tensors[port]
            tensors[name] = replace(tensors.get(name, info), name=name, quantization=info.quantization)
            labels[name] = step.model.metadata.labels.get(port, ())
    sources = (*(step.model.metadata for step in steps), own)
    main = next((step.model.metadata for step in steps if not step.name), own)
    names = {*graph.inputs, *graph.outputs}
    metadata = replace(
        main,
        properties=within_limit(entry for each in sources for entry in each.properties.items()),
        labels=within_limit(entry for entry in (*labels.items(), *own.labels.items()) if entry[1]),
        aliases={key: alias for key, alias in main.aliases.items() if alias == key[1] or alias not in names},
    )
    return Model(replace(graph, tensors=tensors), metadata)
