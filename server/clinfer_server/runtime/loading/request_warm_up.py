"""Warm-up for one request: a dummy request of the same shapes, in the runtime's own memory.

Running it lays out the plan, grows the arena and binds the kernels' arguments.
"""

import math

from clinfer.descriptions import Shape
from clinfer_server.graph import Graph
from clinfer_server.runtime.loading.dummy_inputs import sample_values
from clinfer_server.runtime.loading.warm_up import WarmUpReport
from clinfer_server.runtime.memory.views import TensorView, allocate_view
from clinfer_server.runtime.request import Request

_LONGEST_SECONDS = 0.25
"""Beside a longer run the one-time work is small, and the caller would only wait twice."""


class DummyRequests:
    def __init__(self, graph: Graph, report: WarmUpReport) -> None:
        self._graph, self._seconds = graph, report.seconds
        self._warmed = {name: report.values[name].shape for name in graph.inputs} if report.seconds else {}

    def like(self, request: Request) -> Request | None:
        """A dummy request of the same shapes. None if it might take too long, to judge by the load."""
        growths = (_growth(shape, request.values[name].shape) for name, shape in self._warmed.items())
        if not 0 < self._seconds * max((1, *growths)) <= _LONGEST_SECONDS:
            return None
        made = Request({}, {}, counted=False)
        samples = sample_values(self._graph, {name: value.shape for name, value in request.values.items()})
        for name, value in request.values.items():
            made.values[name] = view = allocate_view(value.dtype, value.shape)
            view.array[...] = samples[name]
        for name, target in request.targets.items():
            assert isinstance(target, TensorView)
            made.targets[name] = allocate_view(target.dtype, target.shape)
        return made


def _growth(before: Shape, after: Shape) -> float:
    """Time follows the batch, and at worst the square of any other size, as in attention."""
    if len(before) != len(after):
        return math.inf
    ratios = [max(1, new / max(1, old)) for old, new in zip(before, after, strict=True)]
    return math.prod(ratios) * math.prod(ratios[1:])
