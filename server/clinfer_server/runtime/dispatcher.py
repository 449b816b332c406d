"""The one path of a request: it is checked, leases its shared memory, and goes to its network's scheduler."""

import math
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor
from time import monotonic
from typing import NamedTuple

import numpy as np

from clinfer.errors import DeadlineExceededError, DeviceError, InvalidArgumentError
from clinfer.retention import Retention
from clinfer_server.backends.cancellation import Cancelled
from clinfer_server.runtime.device_watch import DeviceWatch
from clinfer_server.runtime.memory.fences import is_fenced, wait_for_fences
from clinfer_server.runtime.memory.imports import ImportTable
from clinfer_server.runtime.memory.leases import Footprint, Lease, Leases, footprint_of
from clinfer_server.runtime.memory.views import RegionSlice
from clinfer_server.runtime.network import LoadedNetwork
from clinfer_server.runtime.prepared import PreparedCache, PreparedRequest
from clinfer_server.runtime.queue_policy import QueuePolicy
from clinfer_server.runtime.request import Operand, Request, check_request
from clinfer_server.runtime.scheduling.job import Completion, Job, Outcome
from clinfer_server.runtime.scheduling.request_bytes import RequestBytes
from clinfer_server.runtime.scheduling.scheduler import RetiredError, RunSlot
from clinfer_server.runtime.signature import describe_shapes
from clinfer_server.runtime.state.cache_pool import PoolTensor
from clinfer_server.runtime.state.retainer import Retainer
from clinfer_server.tracebacks import detached

_SMALLEST_COUNTED_BYTES = 4096
"""The queues' depth bounds smaller requests well enough."""
_QUICK_COPY_BYTES = 1 << 20
"""More than this is read from named segments on another thread, since other callers wait for this one."""


class Call(NamedTuple):
    """A request as every transport makes it."""

    network: str
    inputs: Mapping[str, Operand]
    outputs: Mapping[str, RegionSlice | str | None] | None = None
    deadline: float = math.inf
    """By `time.monotonic`."""
    cancelled: Cancelled | None = None
    """Whether the caller has gone. Any thread may ask, until the completion is called."""
    key: Hashable = None
    """Stands for the network, inputs and outputs. With one, a call of imports alone is checked once."""
    caller: Hashable = None
    """Callers take turns."""
    preprocessor: str | None = None
    """The digest of the preprocessor that a front end has applied to the inputs; empty if it has none yet."""
    only_on: LoadedNetwork | None = None
    """The network that it was made for. If that is replaced first, the outcome is a `RetiredError`."""
    queue_policy: QueuePolicy | None = None
    retention: Retention | None = None
    """The outcome has a `KeptTensor` for each output that this keeps."""


class Dispatcher:
    def __init__(
        self,
        find: Callable[[str], LoadedNetwork],
        imports: ImportTable,
        retainer: Callable[["Dispatcher"], Retainer],
        prepared: PreparedCache,
        leases: Leases,
        request_bytes: RequestBytes,
        watch: DeviceWatch,
        waiting_threads: Executor,
    ) -> None:
        self._find = find
        self._imports = imports
        self.retainer = retainer(self)
        self._prepared = prepared
        self.leases = leases
        self.request_bytes = request_bytes
        self.watch = watch
        self._waiting_threads = waiting_threads

    def submit(
        self, call: Call, done: Completion, complete: Callable[[Request], None] | None = None
    ) -> RunSlot | None:
        """`done` gets every output, or any error. An output that was bound is a view of its memory.

        If the network is free this returns a slot, so that a lone request runs on the thread that read it.
        `complete` is the retainer's, which adds to the request once it is checked.
        """
        if call.retention:
            return self.retainer.submit(call, call.retention, done)
        job = None
        try:
            network, request, footprint, prepared = self._check(call)
            if complete:
                complete(request)
            elif network.stepper:
                raise network.needs_sequence()
            request.deadline, request.cancelled = call.deadline, call.cancelled
            request.queue_policy = call.queue_policy
            if call.deadline < math.inf and monotonic() >= call.deadline:
                raise DeadlineExceededError(
                    "the deadline had passed when the request arrived; nothing was run"
                )
            job = _CallJob(request, prepared.run if prepared else network.run, done, call.caller)
            job.dispatcher, job.bytes, job.lease = self, 0, None
            if not prepared and (size := _inline_bytes(request)) >= _SMALLEST_COUNTED_BYTES:
                self.request_bytes.acquire(call.caller, size)
                job.bytes = size
            if footprint:
                job.lease = self.leases.take(footprint, request)
            if request.unread and sum([view.nbytes for view, _ in request.unread]) <= _QUICK_COPY_BYTES:
                request.read_segments()
            if (
                request.unread
                or (job.lease and job.lease.ahead)
                or (request.has_dma_bufs and is_fenced(request))
            ):
                self._waiting_threads.submit(self._submit_when_ready, call, job, network)
                return None
            return network.scheduler.submit(job)
        except Exception as error:
            failure = detached(error)
        return self._abort(call, done, job, failure)

    def warm_up(self, call: Call) -> None:
        """Check a call that will be submitted. If it can be prepared, do its one-time work now."""
        _, request, _, prepared = self._check(call)
        request.overlaps()
        if prepared:
            with self.watch.checking():
                prepared.warm_up()

    def _submit_when_ready(self, call: Call, job: "_CallJob", network: LoadedNetwork) -> None:
        try:
            job.request.read_segments()
            if job.lease and job.lease.ahead:
                self.leases.wait_for_writers(job.lease)
            wait_for_fences(job.request)
            slot = network.scheduler.submit(job)
        except Exception as error:
            slot = self._abort(call, job.done, job, detached(error))
        if slot:
            slot.run_once()

    def _abort(
        self, call: Call, done: Completion, job: "_CallJob | None", error: Exception
    ) -> RunSlot | None:
        """For a call that reached no queue. It starts again if its network was replaced meanwhile."""
        if job:
            job.release()
        if isinstance(error, RetiredError) and not call.only_on:
            return self.submit(call, done)
        done(error)
        return None

    def _check(self, call: Call) -> tuple[LoadedNetwork, Request, Footprint | None, PreparedRequest | None]:
        """Check a call against its network, unless it was prepared under its key."""
        if prepared := self._prepared.find(call.key):
            return prepared.network, prepared.request(), prepared.footprint, prepared
        generation, network = self._prepared.generation, call.only_on or self._find(call.network)
        request = check_request(
            network.ports, self._imports, call.inputs, call.outputs, self.retainer.sessions
        )
        prepared = self._prepared.add(call.key, generation, network, request) if call.key else None
        return network, request, footprint_of(network.info.name, request), prepared


class _CallJob(Job):
    """A job that holds a lease and some of the bytes in flight until it is answered."""

    __slots__ = ("bytes", "dispatcher", "lease")
    bytes: int
    dispatcher: Dispatcher
    lease: Lease | None

    def release(self) -> None:
        if self.bytes:
            self.dispatcher.request_bytes.release(self.caller, self.bytes)
        if self.lease:
            self.dispatcher.leases.release(self.lease)

    def complete(self, outcome: Outcome) -> None:
        self.release()
        if isinstance(outcome, Exception):
            outcome = self._explained(outcome)
        elif aliases := self.request.aliases:
            outcome = {aliases.get(name, name): array for name, array in outcome.items()}
        self.done(outcome)

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, InvalidArgumentError):  # a node's complaint says little of what was sent
            values = self.request.values.items()
            given = describe_shapes({name: x.shape for name, x in values if not isinstance(x, PoolTensor)})
            return InvalidArgumentError(f"{error} (given {given})")
        return self.dispatcher.watch.diagnosed(error) if isinstance(error, DeviceError) else error


def _inline_bytes(request: Request) -> int:
    size = request.string_bytes
    for value in request.values.values():
        if isinstance(value, np.ndarray):
            size += value.nbytes
    return size
