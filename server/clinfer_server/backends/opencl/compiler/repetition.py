"""Compiles a few of a graph's repeated layers, and repeats their kernels for the others.

The shortened graph is compiled as any other. Its steps must have a period: a run that computes each of a
layer's tensors once, and that the next run repeats exactly, a layer further on. Copies of the period go in
after it, with each dropped layer's tensors. If anything sets one layer apart, the whole graph is compiled.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from clinfer.errors import Error
from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
from clinfer_server.backends.opencl.compiler.descriptions import Description, describe
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.derived import RequestInput, depends_on_request
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant, Input, Tensor, axes_of, index_of
from clinfer_server.backends.opencl.compiler.layer_weights import LayerWeights
from clinfer_server.backends.opencl.compiler.schedule import Schedule, schedule_rewritten
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.graph import Graph
from clinfer_server.graph.layers import Layers, find_layers

_KEPT = 4
"""The first layer also makes what all of them share. A period may span two more, and its repeat a fourth."""
LEAST_LAYERS = 7

Generate: TypeAlias = Callable[[Schedule], Sequence[Kernel]]


class Compiled(NamedTuple):
    """What a `Template` is made from. Each step has a spec, which may be that of another layer."""

    schedule: Schedule
    kernels: Sequence[Kernel]
    descriptions: Sequence[Description]


class _Place(NamedTuple):
    """Corresponding tensors of different layers have the same `role`."""

    layer: int
    role: object


def compile_graph(
    graph: Graph, examples: Sequence[Array], target: Target, generate: Generate, *, exact: bool, pinned: bool
) -> Compiled:
    """What `schedule` and then `generate` make of the graph."""

    def compiled(part: Graph, weights: Mapping[str, Constant]) -> Compiled:
        scheduled = schedule_rewritten(part, examples, target, weights, exact=exact, pinned=pinned)
        kernels = generate(scheduled)
        return Compiled(scheduled, kernels, list(describe(scheduled, kernels)))

    graph = target.rewrite_graph(graph)
    if target.options.repeated_layers and (layers := find_layers(graph, LEAST_LAYERS)):
        weights = LayerWeights(graph, layers, _kept(layers))
        with suppress(Error):  # The whole graph may be valid, or else it gives the right message.
            short = compiled(layers.shortened(graph, _KEPT), weights.constants)
            if whole := _Repetition(graph, layers, weights, short).expanded():
                return whole
    return compiled(graph, {})


def _kept(layers: Layers) -> list[int]:
    """The shortened graph's layers, less the first, whose tensors are never copied."""
    return [*range(1, _KEPT - 1), len(layers.nodes) - 1]


class _Repetition:
    """Layers are numbered as in the shortened graph. The nodes before its second count as layer 0."""

    def __init__(self, graph: Graph, layers: Layers, weights: LayerWeights, short: Compiled) -> None:
        self._graph, self._layers, self._weights, self._short = graph, layers, weights, short
        self._schedule, self._kernels = short.schedule, short.kernels
        self._extra = len(layers.nodes) - _KEPT
        self._named = self._schedule.named
        second = graph.nodes.index(layers.nodes[1][0])
        self._positions = {node: i - second for i, node in enumerate(self._schedule.graph.nodes)}
        self._node_places = {
            node.name: (layer, offset)
            for layer, whole in enumerate(_kept(layers), 1)
            for offset, node in enumerate(layers.nodes[whole])
        }
        self._places = dict(self._placed())
        self._tensors = {place: tensor for tensor, place in self._places.items()}
        self._copies: dict[object, Tensor] = {}
        self._originals: dict[Tensor, Tensor] = {}

    def expanded(self) -> Compiled | None:
        """The whole graph's kernels, if the layers were compiled alike."""
        if not (self._is_independent_of_values() and self._carries_alike() and (period := self._period())):
            return None
        count, specs = len(self._kernels), self._schedule.specs
        steps = [
            *((step, 0) for step in range(period.start)),
            *((step, shift) for shift in range(self._extra + 1) for step in period),
            *((step, self._extra) for step in range(period.stop, count)),
        ]
        kernels = [self._kernel(step, shift) for step, shift in steps]
        outputs = self._outputs()
        if not self._is_written_first(steps, kernels, outputs):
            return None
        for names in self._layers.tensors[_KEPT - 1 : -1]:
            for name, model in zip(names, self._layers.tensors[1], strict=True):
                given, first = self._named.get(name), self._named.get(model)
                if isinstance(given, RequestInput) and isinstance(first, RequestInput):
                    given.is_unused = first.is_unused
        whole = replace(
            self._schedule,
            graph=self._graph,
            outputs=outputs,
            specs=[specs[step] for step, _ in steps],
            stored_as=lambda tensor: self._schedule.stored_as(self._originals.get(tensor, tensor)),
        )
        return Compiled(whole, kernels, [self._description(step, shift) for step, shift in steps])

    def _placed(self) -> Iterator[tuple[Tensor, _Place]]:
        """A computed tensor is known by its node, and by how many that node made before it."""
        for layer, whole in enumerate(_kept(self._layers), 1):
            for role, name in enumerate(self._layers.tensors[whole]):
                if name in self._graph.inputs:
                    yield self._named[name], _Place(layer, role)
        steps = zip(self._schedule.specs, self._kernels, strict=True)
        stored = {
            t for spec, kernel in steps for t in (*spec.sketch.values, *spec.sketch.inputs, *kernel.tensors)
        }
        made: Counter[str] = Counter()
        for tensor in sorted(stored, key=lambda tensor: tensor.serial):
            if not isinstance(tensor, Input | Constant) and 0 < self._layer(tensor) < _KEPT:
                assert tensor.node
                layer, offset = self._node_places[tensor.node.name]
                made[tensor.node.name] += 1
                form = (
                    type(tensor),
                    tensor.shape,
                    tensor.dtype,
                    tensor.order,
                    self._schedule.stored_as(tensor),
                )
                yield tensor, _Place(layer, (offset, made[tensor.node.name], *form))

    def _layer(self, computed: Tensor) -> int:
        """`_KEPT` for the nodes after the last layer."""
        position = self._positions.get(computed.node, -1) if computed.node else -1
        return 0 if position < 0 else min(1 + position // len(self._layers.nodes[0]), _KEPT)

    def _is_independent_of_values(self) -> bool:
        """Whether nothing was made of what only the kept layers have: their weights, inputs, or number."""
        request, inputs = (
            self._schedule.request,
            dict(zip(self._graph.inputs, self._schedule.inputs, strict=True)),
        )
        roles = zip(*self._layers.tensors[1:], strict=True)
        forms = ({(x.shape, x.dtype) for name in names if (x := inputs.get(name))} for names in roles)
        return (
            not (self._schedule.slicing or (request and (request.derived or request.may_be_zero)))
            and all(len(each) <= 1 for each in forms)
            and self._weights.are_interchangeable()
        )

    def _carries_alike(self) -> bool:
        """Whether each layer hands on what the one before did. A view leaves no trace in kernels."""
        own, nodes = self._layers.tensors, self._layers.nodes
        after = self._graph.nodes[self._graph.nodes.index(nodes[-1][-1]) + 1 :]
        handed_on = {name for node in (*nodes[2], *after) for name in node.inputs}
        results = dict(zip(self._schedule.graph.outputs, self._schedule.outputs, strict=True))
        for names in zip(*(own[layer] for layer in _kept(self._layers)), strict=True):
            if names[0] in results and not self._corresponds(results[names[0]], results[names[1]], 1):
                return False
            if names[0] in self._graph.producers and not handed_on.isdisjoint((names[0], names[-1])):
                first, *others = (self._named[name] for name in names)
                if not all(self._follows(first, other, shift) for shift, other in enumerate(others, 1)):
                    return False
        return True

    def _follows(self, first: Tensor, later: Tensor, shift: int) -> bool:
        """Whether `later` is `first`, so many layers on."""
        if (first.shape, first.dtype) != (later.shape, later.dtype):
            return False
        index = index_of(axes_of(first.shape))
        pairs = list(zip(ex.loads_in(first[index]), ex.loads_in(later[index]), strict=False))
        if not all(self._corresponds(a.tensor, b.tensor, shift) for a, b in pairs):
            return False
        moved = {a.tensor: b.tensor for a, b in pairs}
        shifted = ex.rewrite(
            first[index], loads=lambda x: moved.get(x.tensor, x.tensor).load(x.index, x.mask)
        )
        # The host could have folded a chain of tensors that does not start at a request.
        chained = (a for a, _ in pairs if a.tensor in self._places)
        return shifted is later[index] and all(map(depends_on_request, chained))

    def _corresponds(self, first: Tensor, later: Tensor, shift: int) -> bool:
        if isinstance(first, Constant):
            return isinstance(later, Constant) and self._weights.corresponds(first, later, shift)
        if place := self._places.get(first):
            return self._places.get(later) == (place.layer + shift, place.role)
        return first is later or (_is_scratch(first) and _is_scratch(later) and first.shape == later.shape)

    def _period(self) -> range | None:
        members = [[self._places.get(t) for t in spec.sketch.values] for spec in self._schedule.specs]
        steps = {place: step for step, places in enumerate(members) for place in places if place}
        for start, places in enumerate(members):
            if places and (first := places[0]) and (stop := steps.get(_Place(first.layer + 1, first.role))):
                period = range(start, stop)
                if period and self._repeats(period) and self._covers_a_layer(period, steps):
                    return period
        return None

    def _repeats(self, period: range) -> bool:
        pairs = list(
            zip(self._kernels[period.start : period.stop], self._kernels[period.stop :], strict=False)
        )
        return len(pairs) == len(period) and all(
            (a.name, a.sizes, a.grid, len(a.tensors)) == (b.name, b.sizes, b.grid, len(b.tensors))
            and all(self._corresponds(*pair, 1) for pair in zip(a.tensors, b.tensors, strict=True))
            for a, b in pairs
        )

    def _covers_a_layer(self, period: range, steps: Mapping[_Place, int]) -> bool:
        """Whether it computes each role once, with only earlier layers before it and later ones after."""
        specs = self._schedule.specs
        before = {self._layer(t) for spec in specs[: period.start] for t in spec.sketch.values}
        inside = [self._places.get(t) for step in period for t in specs[step].sketch.values]
        layers = {place.role: place.layer for place in inside if place}
        if len(layers) < len(inside) or _KEPT in before:
            return False
        for (layer, role), step in steps.items():
            own = layers.get(role)
            if step < period.start and not (own and layer < own):
                return False
            if step >= period.stop and not (layer > own if own else layer == _KEPT - 1):
                return False
        return True

    def _kernel(self, step: int, shift: int) -> Kernel:
        kernel = self._kernels[step]
        tensors = {tensor: self._copy(tensor, shift) for tensor in kernel.tensors}
        return replace(kernel, tensors=list(tensors.values()), fault=kernel.fault and tensors[kernel.fault])

    def _copy(self, tensor: Tensor, shift: int) -> Tensor:
        """What stands in its place, so many of the whole graph's layers on."""
        if isinstance(tensor, Constant):
            return self._weights.copy(tensor, shift)
        if place := self._places.get(tensor):
            if isinstance(place.role, int):
                return self._named[self._layers.tensors[place.layer + shift][place.role]]
            key: object = place.layer + shift, place.role
        elif _is_scratch(tensor):
            key = tensor, shift
        else:
            return tensor
        if key not in self._copies:
            self._copies[key] = made = copy.copy(tensor)
            self._originals[made] = tensor
        return self._copies[key]

    def _outputs(self) -> list[Tensor]:
        known = dict(zip(self._schedule.graph.outputs, self._schedule.outputs, strict=True))
        tensors, by_name = self._layers.tensors, dict[str, Tensor]()
        for layer, names in enumerate(tensors[1:], 1):
            model, shift = (names, self._extra) if names is tensors[-1] else (tensors[1], layer - 1)
            by_name |= {
                x: self._copy(known[y], shift) for x, y in zip(names, model, strict=True) if y in known
            }
        return [by_name.get(name) or self._copy(known[name], self._extra) for name in self._graph.outputs]

    def _is_written_first(
        self, steps: Iterable[tuple[int, int]], kernels: Sequence[Kernel], outputs: Sequence[Tensor]
    ) -> bool:
        """Whether all that a step reads was stored before, and every output is."""
        written: set[Tensor] = set()
        for (step, _), kernel in zip(steps, kernels, strict=True):
            sketch = self._schedule.specs[step].sketch
            for model, tensor in zip(self._kernels[step].tensors, kernel.tensors, strict=True):
                if model in sketch.values or model not in sketch.inputs:
                    written.add(tensor)
                elif not (tensor in written or isinstance(tensor, Input | Constant)):
                    return False
        return len(set(outputs)) == len(outputs) and all(x in written or x.size == 0 for x in outputs)

    def _description(self, step: int, shift: int) -> Description:
        def renamed(name: str) -> str:
            place = self._node_places.get(name)
            return self._layers.nodes[place[0] + shift][place[1]].name if place else name

        known = self._short.descriptions[step]
        return known._replace(
            workload=replace(known.workload, nodes=tuple(map(renamed, known.workload.nodes))),
            node=renamed(known.node),
            checking_nodes=list(map(renamed, known.checking_nodes)),
        )


def _is_scratch(tensor: Tensor) -> bool:
    """Whether a generator made it, for one kernel alone."""
    return tensor.node is None and type(tensor) is Tensor
