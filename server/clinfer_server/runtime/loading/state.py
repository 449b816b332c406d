"""Gives a network its state, in a compile worker."""

from dataclasses import replace
from functools import partial

from clinfer.descriptions import NetworkOptions
from clinfer.errors import InvalidArgumentError, InvalidModelError
from clinfer_server.formats.metadata import Metadata
from clinfer_server.graph.append_to_cache import is_append
from clinfer_server.graph.structure import all_nodes
from clinfer_server.passes.state import State, describe_state
from clinfer_server.runtime.placement import PipelineSpec


def with_state(
    spec: PipelineSpec, options: NetworkOptions, metadata: Metadata, *, in_place: bool
) -> tuple[PipelineSpec, State | None]:
    """The spec for a step. Caches grow in place if `opencl` is the first backend."""
    if node := next(filter(is_append, all_nodes(spec.graph)), None):  # it would write to a caller's input
        raise InvalidModelError(f"{node} is of the domain {node.domain!r}, which is the runtime's own")
    if options.state is None:
        return spec, None
    if options.sequence_idle_seconds is not None and not options.sequence_idle_seconds > 0:
        raise InvalidArgumentError(
            f"sequence_idle_seconds must be above 0, got {options.sequence_idle_seconds}"
        )
    in_place &= next(iter(spec.backends)) == "opencl"
    graph, state = spec.compile_pool.call(partial(describe_state, spec.graph, options, {}, in_place=in_place))
    if not state.in_place:
        return spec, state
    # A pool is the largest input, and is on the device already.
    return replace(
        spec, graph=graph, options=replace(spec.options, overlapped_upload=False), shapes=()
    ), state
