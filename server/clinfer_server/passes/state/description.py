"""All that the runtime needs to know to run a graph as the steps of sequences."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from clinfer.descriptions import NetworkOptions, SequenceControl
from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array
from clinfer_server.graph import Graph
from clinfer_server.passes.state.in_place import Count, InPlace, InputAxis, entries_per_step, with_pools
from clinfer_server.passes.state.pairs import check_pairs, first_value, growing_axis, named_pairs

MASK, POSITIONS, HAS_PAST = "attention_mask", "position_ids", "use_cache_branch"
_RANKS = {MASK: 2, POSITIONS: 2, HAS_PAST: 1}


@dataclass(frozen=True)
class State:
    pairs: Mapping[str, str]
    """Input -> output, as the model has them."""
    carried: Mapping[str, str]
    """The pairs that are not in place: each step makes a new tensor."""
    initial: Mapping[str, Array]
    """For each of those inputs."""
    set_once: frozenset[str]
    """Those that an empty output leaves as they are: in a merged decoder, the encoder's keys and values."""
    controls: Mapping[str, SequenceControl]
    hidden_outputs: frozenset[str]
    in_place: InPlace | None = None
    count: Count | None = None
    """The entries that a step adds to the caches, if it is a decoder."""
    optional: frozenset[str] = frozenset()
    """The inputs that follow from those counts, and so may be left out."""

    @property
    def hidden_inputs(self) -> set[str]:
        pooled = [self.in_place.starts, *(pool.name for pool in self.in_place.pools)] if self.in_place else []
        return {*self.carried, *self.controls, *pooled}


def describe_state(
    graph: Graph, options: NetworkOptions, own: Mapping[str, str], *, in_place: bool
) -> tuple[Graph, State]:
    """The graph that runs a step. `own` are the file's own pairs, such as TFLite's variables."""
    pairs = {**own, **named_pairs(graph, options.state)}
    if options.state == "auto" and not pairs:
        raise InvalidArgumentError(
            f"state='auto' found no pair such as past and present among the inputs {list(graph.inputs)} and "
            f"outputs {list(graph.outputs)}; name them, as state={{input: output}}"
        )
    check_pairs(graph, pairs)
    if unknown := sorted(options.initial_state.keys() - pairs.keys()):
        raise InvalidArgumentError(
            f"initial_state names {unknown[0]!r}; the state's inputs are {list(pairs)}"
        )
    if unknown := sorted(options.sequence_controls.keys() - (set(graph.inputs) - pairs.keys())):
        raise InvalidArgumentError(
            f"a sequence's control is {unknown[0]!r}; the inputs are {list(graph.inputs)}"
        )
    given = options.initial_state
    initial = {name: first_value(graph, name, output, given.get(name)) for name, output in pairs.items()}
    set_once = frozenset(name for name in pairs if ".encoder." in name and HAS_PAST in graph.inputs)
    hidden = frozenset(pairs.values()).difference(options.returned_state)
    state = State(pairs, pairs, initial, set_once, dict(options.sequence_controls), hidden)
    growing = {
        x: y
        for x, y in pairs.items()
        if x not in given and y in hidden and growing_axis(graph, x, y) is not None
    }
    count = entries_per_step(graph, *next(iter(growing.items()))) if growing else _tokens(graph, pairs)
    if count is None or (isinstance(count, InputAxis) and count.name in pairs):
        return graph, state
    state = replace(state, count=count, optional=_optional_inputs(graph, count) - state.hidden_inputs)
    graph, pooled = with_pools(graph, growing, count, _mask(graph, count)) if in_place else (graph, None)
    carried = {name: output for name, output in pairs.items() if not pooled or name not in pooled.caches}
    return graph, replace(state, carried=carried, initial={x: initial[x] for x in carried}, in_place=pooled)


def _tokens(graph: Graph, pairs: Mapping[str, str]) -> Count | None:
    """For a decoder whose caches all slide, and so never grow."""
    has_ids = "input_ids" in graph.inputs and len(graph.tensors["input_ids"].shape or ()) == 2
    return InputAxis("input_ids", 1) if has_ids and any("past" in name for name in pairs) else None


def _optional_inputs(graph: Graph, count: Count) -> frozenset[str]:
    infos = (graph.tensors[name] for name in graph.inputs if name in _RANKS)
    names = frozenset(info.name for info in infos if len(info.shape or ()) == _RANKS[info.name])
    return names - {count.name} if isinstance(count, InputAxis) else names


def _mask(graph: Graph, count: Count) -> str | None:
    """A wrong guess costs a compile and the batches, never a result."""
    tokens = (graph.tensors[count.name].shape or ())[count.axis] if isinstance(count, InputAxis) else 0
    shapes = ((name, graph.tensors[name].shape or ()) for name in graph.inputs)
    last = {name: shape[-1] for name, shape in shapes if len(shape) > 1 and not isinstance(shape[-1], int)}
    named = (name for name in last if "mask" in name and "encoder" not in name)
    return next((name for name in named if last[name] is None or last[name] != tokens), None)
