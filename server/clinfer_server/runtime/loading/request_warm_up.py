"""A request's one-time work, done ahead by a run of the same shapes in the runtime's own memory.

That run lays out the plan, grows the arena and binds the kernels' arguments.
"""

import math

from clinfer.descriptions import Shape
from clinfer_server.graph import Graph
from clinfer_server.runtime.loading.dummy_inputs import sample_value
from clinfer_server.runtime.loading.warm_up import Survey
from clinfer_server.runtime.memory.attachments import Attachment, stand_in
from clinfer_server.runtime.request import Request

_LONGEST_SECONDS = 0.25
"""Beside a longer run the one-time work is small, and the caller would only wait twice."""


class Rehearser:
    def __init__(self, graph: Graph, survey: Survey) -> None:
        self._graph, self._seconds = graph, survey.seconds
        self._warmed = {name: survey.values[name].shape for name in graph.inputs} if survey.seconds else {}

    def stand_in(self, request: Request) -> Request | None:
        """None if it might take too long, to judge by the warm-up."""
        growths = (_growth(shape, request.values[name].shape) for name, shape in self._warmed.items())
        if not 0 < self._seconds * max((1, *growths)) <= _LONGEST_SECONDS:
            return None
        made = Request({}, {}, counted=False)
        for name, value in request.values.items():
            made.values[name] = attachment = stand_in(value.dtype, value.shape)
            attachment.array[...] = sample_value(self._graph, name)
        for name, target in request.targets.items():
            assert isinstance(target, Attachment)
            made.targets[name] = stand_in(target.dtype, target.shape)
        return made


def _growth(before: Shape, after: Shape) -> float:
    """Time follows the batch, and at worst the square of any other size, as in attention."""
    if len(before) != len(after):
        return math.inf
    ratios = [max(1, new / max(1, old)) for old, new in zip(before, after, strict=True)]
    return math.prod(ratios) * math.prod(ratios[1:])
