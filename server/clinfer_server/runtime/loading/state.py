"""Gives a network its state, in a compile worker."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from clinfer.descriptions import NetworkOptions
from clinfer.errors import InvalidArgumentError, InvalidModelError
from clinfer_server.formats.metadata import Metadata, Model
from clinfer_server.formats.validation import validated
from clinfer_server.graph import Graph
from clinfer_server.graph.append_to_cache import is_append
from clinfer_server.graph.structure import all_nodes
from clinfer_server.passes.state import State, describe_state
from clinfer_server.passes.state.pairs import named_pairs
from clinfer_server.runtime.placement import PipelineSpec


class StateWishes(NamedTuple):
    """What reading a file has to know of its state."""

    options: NetworkOptions
    in_place: bool

    def zeroed(self, graph: Graph) -> dict[str, str]:
        """The pairs that have no initial value of their own."""
        pairs = named_pairs(graph, self.options.state)
        return {name: output for name, output in pairs.items() if name not in self.options.initial_state}


def with_own_state(model: Model, *, is_wanted: bool) -> Model:
    """A file that also works with no state kept has its own only if state is wanted."""
    graph, metadata = model
    if not (own := metadata.state) or not own.graph:
        return model
    if is_wanted:
        return Model(validated(own.graph), replace(metadata, state=own._replace(graph=None)))
    return Model(graph, replace(metadata, state=None))


def with_state(
    spec: PipelineSpec, options: NetworkOptions, metadata: Metadata, *, in_place: bool
) -> tuple[PipelineSpec, State | None]:
    """The spec for a step. Caches grow in place if `opencl` is the first backend."""
    if node := next(filter(is_append, all_nodes(spec.graph)), None):  # it would write to a caller's input
        raise InvalidModelError(f"{node} is of the domain {node.domain!r}, which is the runtime's own")
    own = metadata.state
    if options.state is None and not own:
        return spec, None
    if own:
        options = replace(options, initial_state={**own.initial, **options.initial_state})
    if options.sequence_idle_seconds is not None and not options.sequence_idle_seconds > 0:
        raise InvalidArgumentError(
            f"sequence_idle_seconds must be above 0, got {options.sequence_idle_seconds}"
        )
    in_place &= next(iter(spec.backends)) == "opencl"
    graph, state = spec.compile_pool.call(
        partial(describe_state, spec.graph, options, own.pairs if own else {}, in_place=in_place)
    )
    if not state.in_place:
        return spec, state
    # A pool is the largest input, and is on the device already.
    return replace(
        spec, graph=graph, options=replace(spec.options, overlapped_upload=False), shapes=()
    ), state
