"""A network on several devices. Its replicas share one queue, and each run takes the least busy."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from clinfer.descriptions import Direction, Shape
from clinfer.errors import UnavailableError
from clinfer.runtime_api import Outputs
from clinfer.tensor_info import TensorInfo
from clinfer_server.backends.cancellation import Cancelled
from clinfer_server.backends.protocol import Progress
from clinfer_server.runtime.batching.batcher import Batcher
from clinfer_server.runtime.batching.joining import Joiner
from clinfer_server.runtime.batching.policy import Block
from clinfer_server.runtime.devices import OpenDevice
from clinfer_server.runtime.loading.validated_model import ValidatedModel
from clinfer_server.runtime.memory.views import TensorView
from clinfer_server.runtime.network import LoadedNetwork
from clinfer_server.runtime.profiling.profiler import Profiler
from clinfer_server.runtime.request import Request
from clinfer_server.runtime.scheduling.job import Outcome
from clinfer_server.runtime.scheduling.scheduler import Scheduler
from clinfer_server.runtime.settings import Settings
from clinfer_server.runtime.stage import Stage


@dataclass
class _Replica:
    device: OpenDevice
    network: LoadedNetwork
    running: int = 0


class ReplicatedNetwork(LoadedNetwork):
    """It is the first device's replica itself. The others are plain networks, whose queues stay empty.

    A network with state has no replicas, since its sequences lie on one device.
    """

    def __init__(
        self,
        model: ValidatedModel,
        settings: Settings,
        profiler: Profiler,
        threads: Executor,
        waiting_threads: Executor,
        progress: Progress | None,
        devices: Sequence[OpenDevice],
    ) -> None:
        shared = settings, profiler, threads, waiting_threads, progress
        self._replicas = [_Replica(devices[0], self)]
        self._changed = threading.Condition()
        super().__init__(model, *shared, devices[0].keeper)
        try:
            for device in devices[1:] if self.uses_device else ():
                network = LoadedNetwork(_moved_to(device, model), *shared, device.keeper)
                self._replicas.append(_Replica(device, network))
        except BaseException:
            self.close()
            raise
        batcher = (
            Batcher(_ReplicatedJoiner(self.joiner, self._replica), model.max_batch) if self.joiner else None
        )
        self._new_scheduler = partial(
            Scheduler,
            depth=settings.queue_depth,
            counters=self.counters,
            threads=threads,
            waiting_threads=waiting_threads,
            batcher=batcher,
        )
        self.scheduler = self._new_scheduler(sum(each.network.slots for each in self._replicas))

    def run(self, request: Request) -> Outputs:
        with self._replica() as network:
            request.keeper = request.keeper and network.keeper
            results = LoadedNetwork.run(network, request)
        request.ran_as = None  # or a prepared request would be bound to that one device
        return results

    def go_on_without_lost(self) -> bool:
        """It gets a new scheduler, since a run that hangs never frees its slot."""
        if not self._working or (self.resizer and self._replicas[0].device.is_lost):
            return super().go_on_without_lost()
        self.devices = [each.device for each in self._working]
        fresh = self._new_scheduler(sum(each.network.slots for each in self._working))
        fresh.use_priorities()
        old, self.scheduler = self.scheduler, fresh
        for job in old.abandon():
            if slot := fresh.submit(job):
                slot.hand_off()
        return True

    def output_infos(
        self, shapes: Mapping[str, Shape], cancelled: Cancelled | None, *, open_sizes: bool
    ) -> list[TensorInfo]:
        network = (self._working or self._replicas)[0].network
        return LoadedNetwork.output_infos(network, shapes, cancelled, open_sizes=open_sizes)

    def copy_reason(self, direction: Direction, name: str, view: TensorView) -> str:
        """Asking imports the memory, so every device is asked."""
        reasons = [LoadedNetwork.copy_reason(each.network, direction, name, view) for each in self._working]
        return next(filter(None, reasons), "")

    def close(self) -> None:
        """What lies on a lost device is left, since its driver may hang."""
        self.scheduler.retire()
        with self._changed:  # for the runs of a scheduler that was abandoned
            self._changed.wait_for(lambda: not any(each.running for each in self._working))
        for each in self._working:
            LoadedNetwork.close(each.network)

    @property
    def _stages(self) -> list[Stage]:
        others = (
            stage for each in self._working if each.network is not self for stage in each.network._stages
        )
        return [*super()._stages, *others]

    @property
    def _working(self) -> list[_Replica]:
        return [each for each in self._replicas if not each.device.is_lost]

    @contextmanager
    def _replica(self) -> Iterator[LoadedNetwork]:
        with self._changed:
            if not (working := self._working):
                raise UnavailableError("the network's devices were lost")
            replica = min(working, key=lambda each: each.running / each.network.slots)
            replica.running += 1
        try:
            yield replica.network
        finally:
            with self._changed:
                replica.running -= 1
                self._changed.notify_all()


class _ReplicatedJoiner(Joiner):
    """Replicas have one proof, so any of their joiners can say what may be joined."""

    def __init__(self, first: Joiner, replica: Callable[[], AbstractContextManager[LoadedNetwork]]) -> None:
        self._first, self._replica = first, replica

    def block_of(self, request: Request) -> Block | None:
        return self._first.block_of(request)

    def run(self, requests: Sequence[Request], blocks: Sequence[Block]) -> list[Outcome] | None:
        with self._replica() as network:
            assert network.joiner
            return network.joiner.run(requests, blocks)


def _moved_to(device: OpenDevice, model: ValidatedModel) -> ValidatedModel:
    """The same graph and proofs. Frames are resized on the first device only."""
    moved, spec = copy.copy(model), model.spec
    moved.spec = replace(
        spec,
        backends={**spec.backends, "opencl": device.backend},
        options=replace(spec.options, network=object()),
        border_model=device.border_model,
    )
    moved.resizer = None
    return moved
