"""The shapes that a network's outputs have for given input shapes, whatever the inputs' values."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from clinfer.descriptions import Shape
from clinfer.errors import DeadlineExceededError, InvalidArgumentError, InvalidModelError
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.graph import Graph
from clinfer_server.graph.data_dependence import data_dependent_outputs
from clinfer_server.graph.inference import infer_tensors


def infos_for(
    graph: Graph,
    shapes: Mapping[str, Shape],
    dummy_run: Callable[[], Mapping[str, Array]],
    *,
    open_sizes: bool,
) -> list[TensorInfo]:
    """With `open_sizes`, an output whose shape depends on the data does not take it from `dummy_run`."""
    # With every size given, inference may prove that an If's branches agree, or that a Loop keeps a shape.
    if is_data_dependent := open_sizes and bool(data_dependent_outputs(graph)):
        graph = _with_shapes(graph, shapes)
    infos = {name: graph.tensors[name] for name in graph.outputs}
    dependent = data_dependent_outputs(graph) if is_data_dependent else ()
    if sought := [name for name, info in infos.items() if not (info.is_fixed or name in dependent)]:
        try:
            values = dummy_run()
        except (InvalidArgumentError, DeadlineExceededError):
            if not is_data_dependent:  # else the dummy values may be the cause
                raise
        else:
            infos |= {name: replace(infos[name], shape=values[name].shape) for name in sought}
    return [infos[name] for name in graph.outputs]


def _with_shapes(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """The graph as it is, if those shapes make no sense. A run gives the better message."""
    given = {name: replace(graph.tensors[name], shape=shape) for name, shape in shapes.items()}
    with suppress(InvalidModelError):
        exact = infer_tensors(replace(graph, tensors={**graph.tensors, **given}))
        sizes = (size for name in graph.outputs for size in exact.tensors[name].shape or ())
        if not any(isinstance(size, int) and size < 0 for size in sizes):
            return exact
    return graph
