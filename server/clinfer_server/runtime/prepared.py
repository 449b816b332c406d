"""Requests that name only imports, and so are checked and bound once however often they come."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import cast

from clinfer.connection import Outputs
from clinfer.errors import InvalidArgumentError, ResourceExhaustedError, UnsupportedError
from clinfer_server.backends.cancellation import RunLimit, run_limit
from clinfer_server.runtime.memory.attachments import Attachment
from clinfer_server.runtime.memory.leases import Footprint
from clinfer_server.runtime.network import Network
from clinfer_server.runtime.request import Request

_KEPT_ROUTINES = 1024


class Routine:
    """A request's checked tensors, and the way that they were last run. Threads may share it."""

    def __init__(self, network: Network, request: Request) -> None:
        self.network = network
        self.values, self.targets = request.values, request.targets
        self.footprint = Footprint(network.info.name, request)
        self._tensors = [cast(Attachment, each) for each in (*self.values.values(), *self.targets.values())]
        self._outputs = tuple(self._tensors[len(self.values) :])
        self._is_in_place = bool(request.overlaps())
        self._results = {name: cast(Attachment, target).array for name, target in self.targets.items()}
        self._repeat: Callable[[], bool] | None = None
        self._can_be_stopped = False
        """A worker's run can, and a kernel cannot."""

    def run(self, request: Request) -> Outputs:
        repeat = None if self._is_in_place and request.may_expire else self._repeat
        if self._can_be_stopped:
            run_limit.set(RunLimit(cancelled=request.cancelled, deadline=request.deadline))
        request.exposed = self._outputs
        if not (repeat and self.network.profiler.passes_over() and repeat()):
            request.exposed = ()
            self.network.run(request)
            self._follow(request)
        return self._results.copy()

    def rehearse(self) -> None:
        """Once for each import, and never while others wait. Made-up values may fail where real ones pass."""
        if all(tensor.is_rehearsed for tensor in self._tensors):
            return
        for tensor in self._tensors:
            tensor.is_rehearsed = True
        with suppress(InvalidArgumentError, ResourceExhaustedError, UnsupportedError):
            self.network.scheduler.run_if_idle(self._run_stand_in)

    def _run_stand_in(self) -> None:
        if stand_in := self.network.rehearser.stand_in(Request(self.values, self.targets)):
            self.network.run(stand_in)
            self._follow(stand_in)
            for tensor in self._tensors:
                tensor.map_pages()

    def _follow(self, request: Request) -> None:
        if request.ran_as:
            stage, plan = request.ran_as
            self._can_be_stopped |= stage.backend.name != "opencl"
            self._repeat = stage.repeater(Request(self.values, self.targets), plan)


class Routines:
    """They hold imported memory and networks, so all are forgotten when any of those goes."""

    def __init__(self) -> None:
        self.era = 0
        self._known: dict[Hashable, Routine] = {}
        self.find = self._known.get
        self._lock = threading.Lock()

    def learn(self, key: Hashable, era: int, network: Network, request: Request) -> Routine | None:
        """`era` was read before the network and the imports were looked up."""
        with self._lock:
            if era != self.era or not _is_repeatable(network, request):
                return None
            if len(self._known) >= _KEPT_ROUTINES:
                self._known.clear()
            return self._known.setdefault(key, Routine(network, request))

    def forget(self) -> None:
        with self._lock:
            self.era += 1
            self._known.clear()


def _is_repeatable(network: Network, request: Request) -> bool:
    """A named segment has to be checked before each run, and a Loop has to be timed."""
    tensors = (*request.values.values(), *request.targets.values())
    return (
        len(request.targets) == len(network.info.outputs)
        and not network.has_loop
        and all(isinstance(tensor, Attachment) and not tensor.segment for tensor in tensors)
    )
