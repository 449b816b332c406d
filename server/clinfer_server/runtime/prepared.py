"""Prepared requests: one that names only imports is checked and bound once, like a prepared statement."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import cast

from clinfer.errors import InvalidArgumentError, ResourceExhaustedError, UnsupportedError
from clinfer.runtime_api import Outputs
from clinfer_server.backends.cancellation import RunLimit, run_limit
from clinfer_server.runtime.memory.leases import Footprint
from clinfer_server.runtime.memory.views import TensorView
from clinfer_server.runtime.network import LoadedNetwork
from clinfer_server.runtime.request import Request

_KEPT_REQUESTS = 1024


class PreparedRequest:
    """A request's checked tensors, bound to the plan that last ran them. Threads may share it."""

    def __init__(self, network: LoadedNetwork, request: Request) -> None:
        self.network = network
        self.values, self.targets = request.values, request.targets
        self.footprint = Footprint(network.info.name, request)
        self._tensors = [cast(TensorView, each) for each in (*self.values.values(), *self.targets.values())]
        self._outputs = tuple(self._tensors[len(self.values) :])
        self._overlaps = request.overlaps()
        self._results = {name: cast(TensorView, target).array for name, target in self.targets.items()}
        self._bound_run: Callable[[], bool] | None = None
        self._can_be_stopped = False
        """Whether it runs in a worker, which can be stopped part way. A kernel cannot."""

    def request(self) -> Request:
        return Request(self.values, self.targets, True, self._overlaps)

    def run(self, request: Request) -> Outputs:
        bound_run = None if self._overlaps and request.may_expire else self._bound_run
        if self._can_be_stopped:
            run_limit.set(RunLimit(cancelled=request.cancelled, deadline=request.deadline))
        request.exposed = self._outputs
        if not (bound_run and self.network.profiler.count_untimed() and bound_run()):
            request.exposed = ()
            self.network.run(request)
            self._rebind(request)
        return self._results.copy()

    def warm_up(self) -> None:
        """Run on dummy inputs: once for each import, only if the network is idle, and ignoring rejections."""
        if all(tensor.is_warm for tensor in self._tensors):
            return
        for tensor in self._tensors:
            tensor.is_warm = True
        with suppress(InvalidArgumentError, ResourceExhaustedError, UnsupportedError):
            self.network.scheduler.run_if_idle(self._run_dummy)

    def _run_dummy(self, _: Request) -> Outputs:
        if dummy := self.network.dummy_requests.like(Request(self.values, self.targets)):
            self.network.run(dummy)
            self._rebind(dummy)
            for tensor in self._tensors:
                tensor.map_pages()
        return {}

    def _rebind(self, request: Request) -> None:
        if request.ran_as:
            stage, plan = request.ran_as
            self._can_be_stopped |= stage.backend.name != "opencl"
            self._bound_run = stage.bind_run(Request(self.values, self.targets), plan)


class PreparedCache:
    """Prepared requests by key. They hold imports and networks, so removing any of those invalidates all."""

    def __init__(self) -> None:
        self.generation = 0
        self._requests: dict[Hashable, PreparedRequest] = {}
        self.find = self._requests.get
        self._lock = threading.Lock()

    def add(
        self, key: Hashable, generation: int, network: LoadedNetwork, request: Request
    ) -> PreparedRequest | None:
        """Does nothing if it was invalidated since `generation`, read before the request was checked."""
        with self._lock:
            if generation != self.generation or not _is_repeatable(network, request):
                return None
            if len(self._requests) >= _KEPT_REQUESTS:
                self._requests.clear()
            return self._requests.setdefault(key, PreparedRequest(network, request))

    def invalidate(self) -> None:
        with self._lock:
            self.generation += 1
            self._requests.clear()


def _is_repeatable(network: LoadedNetwork, request: Request) -> bool:
    """A named segment has to be checked before each run, a dma-buf acquired or copied, and a Loop timed."""
    tensors = (*request.values.values(), *request.targets.values())
    return (
        len(request.targets) == len(network.info.outputs)
        and not network.has_loop
        and not network.stepper
        and not request.has_dma_bufs
        and not request.aliases
        and all(isinstance(tensor, TensorView) and not tensor.segment for tensor in tensors)
    )
