"""A request's one-time work, done ahead by a run of the same shapes in the runtime's own memory.

That run lays out the plan, grows the arena and binds the kernels' arguments.
"""

from collections.abc import Iterable

from clinfer_server.graph import Graph
from clinfer_server.runtime.request import Request, Value, array_of
from clinfer_server.runtime.samples import sample_value
from clinfer_server.runtime.warm_up import Survey
from clinfer_server.runtime.windows import Attachment, stand_in

_LONGEST_SECONDS = 0.25
"""Beside a longer run the one-time work is small, and the caller would only wait twice."""


class Rehearser:
    def __init__(self, graph: Graph, survey: Survey) -> None:
        """A run's time is taken to follow the size of its inputs, from that of the warm-up's."""
        self._graph = graph
        warmed = _bytes(survey.values[name] for name in graph.inputs) if survey.seconds else 0
        is_brief = 0 < survey.seconds <= _LONGEST_SECONDS
        self._most_bytes = warmed * _LONGEST_SECONDS / survey.seconds if is_brief else -1

    def stand_in(self, request: Request) -> Request | None:
        """None if it would take too long."""
        if _bytes(request.values.values()) > self._most_bytes:
            return None
        made = Request({}, {}, counted=False)
        for name, value in request.values.items():
            made.values[name] = attachment = stand_in(value.dtype, value.shape)
            attachment.array.fill(sample_value(self._graph, name))
        for name, target in request.targets.items():
            assert isinstance(target, Attachment)
            made.targets[name] = stand_in(target.dtype, target.shape)
        return made


def _bytes(values: Iterable[Value]) -> int:
    return sum(array_of(value).nbytes for value in values)
