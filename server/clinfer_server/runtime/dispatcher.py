"""The one path of a request: it is checked, leases its shared memory, and goes to its network's scheduler."""

import math
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor
from time import monotonic
from typing import NamedTuple

import numpy as np

from clinfer.errors import DeadlineExceededError, DeviceError, InvalidArgumentError
from clinfer.runtime_api import Outputs
from clinfer_server.backends.cancellation import Cancelled
from clinfer_server.runtime.device_watch import DeviceWatch
from clinfer_server.runtime.memory.imports import ImportTable
from clinfer_server.runtime.memory.leases import Footprint, Lease, Leases, footprint_of
from clinfer_server.runtime.memory.views import RegionSlice
from clinfer_server.runtime.network import LoadedNetwork
from clinfer_server.runtime.prepared import PreparedCache, PreparedRequest
from clinfer_server.runtime.request import Operand, Request, check_request
from clinfer_server.runtime.scheduling.job import Completion, Job, Outcome, Waiter, detached
from clinfer_server.runtime.scheduling.request_bytes import RequestBytes
from clinfer_server.runtime.scheduling.scheduler import RetiredError, RunSlot
from clinfer_server.runtime.signature import describe_shapes

_SMALLEST_COUNTED_BYTES = 4096
"""The queues' depth bounds smaller requests well enough."""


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


class Dispatcher:
    def __init__(
        self,
        find: Callable[[str], LoadedNetwork],
        imports: ImportTable,
        prepared: PreparedCache,
        leases: Leases,
        request_bytes: RequestBytes,
        watch: DeviceWatch,
        threads: Executor,
    ) -> None:
        self._find = find
        self._imports = imports
        self._prepared = prepared
        self.leases = leases
        self.request_bytes = request_bytes
        self.watch = watch
        self._threads = threads

    def submit(self, call: Call, done: Completion) -> RunSlot | None:
        """`done` gets every output, or any error. An output that was bound is a view of its memory.

        If the network is free this returns a slot, so that a lone request runs on the thread that read it.
        """
        return self._submit(_Submission(self, call, done))

    def enqueue(self, call: Call) -> Outputs:
        """Submit, and wait."""
        waiter = Waiter[Outputs]()
        submission = _Submission(self, call, waiter)
        try:
            if slot := self._submit(submission):
                slot.run_once()
            return waiter.result()
        except KeyboardInterrupt:
            if submission.request:
                submission.request.cancelled = lambda: True
            raise

    def warm_up(self, call: Call) -> None:
        """Check a call that will be submitted. If it can be prepared, do its one-time work now."""
        _, request, _, prepared = self._check(call)
        request.overlaps()
        if prepared:
            with self.watch.checking():
                prepared.warm_up()

    def _submit(self, submission: "_Submission") -> RunSlot | None:
        call = submission.call
        try:
            network, request, footprint, prepared = self._check(call)
            request.deadline, request.cancelled = call.deadline, call.cancelled
            submission.request = request
            if not prepared:
                inline = sum([each.nbytes for each in request.values.values() if type(each) is np.ndarray])
                if inline >= _SMALLEST_COUNTED_BYTES:
                    self.request_bytes.acquire(call.caller, inline)
                    submission.bytes = inline
            job = Job(request, prepared.run if prepared else network.run, submission.finish, call.caller)
            if footprint:
                submission.lease = lease = self.leases.take(footprint, request)
                if lease.ahead:
                    self._threads.submit(self._schedule_after_writers, submission, lease, network, job)
                    return None
        except Exception as error:
            submission.fail(error)
            return None
        return self._schedule(submission, network, job)

    def _schedule(self, submission: "_Submission", network: LoadedNetwork, job: Job) -> RunSlot | None:
        if job.request.deadline < math.inf and monotonic() >= job.request.deadline:
            message = "the deadline had passed when the request arrived; nothing was run"
            submission.fail(DeadlineExceededError(message))
            return None
        try:
            return network.scheduler.submit(job)
        except RetiredError:
            submission.release()
        return self._submit(submission)

    def _schedule_after_writers(
        self, submission: "_Submission", lease: Lease, network: LoadedNetwork, job: Job
    ) -> None:
        try:
            self.leases.wait_for_writers(lease)
        except Exception as error:
            submission.fail(error)
            return
        if slot := self._schedule(submission, network, job):
            slot.run_once()

    def _check(self, call: Call) -> tuple[LoadedNetwork, Request, Footprint | None, PreparedRequest | None]:
        """Check a call against its network, unless it was prepared under its key."""
        if prepared := self._prepared.find(call.key):
            return prepared.network, prepared.request(), prepared.footprint, prepared
        generation, network = self._prepared.generation, self._find(call.network)
        request = check_request(network.ports, self._imports, call.inputs, call.outputs)
        prepared = self._prepared.add(call.key, generation, network, request) if call.key else None
        return network, request, footprint_of(call.network, request), prepared


class _Submission:
    """What a call holds until it is answered."""

    __slots__ = ("bytes", "call", "dispatcher", "done", "lease", "request")

    def __init__(self, dispatcher: Dispatcher, call: Call, done: Completion) -> None:
        self.dispatcher, self.call, self.done = dispatcher, call, done
        self.request: Request | None = None
        self.lease: Lease | None = None
        self.bytes = 0

    def release(self) -> None:
        if self.bytes:
            self.dispatcher.request_bytes.release(self.call.caller, self.bytes)
            self.bytes = 0
        if lease := self.lease:
            self.lease = None
            self.dispatcher.leases.release(lease)

    def fail(self, error: Exception) -> None:
        self.release()
        self.done(detached(error))

    def finish(self, outcome: Outcome) -> None:
        """The completion of its job."""
        self.release()
        self.done(self._explained(outcome) if isinstance(outcome, Exception) else outcome)

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, InvalidArgumentError) and self.request:  # a node's complaint says little
            given = describe_shapes({name: value.shape for name, value in self.request.values.items()})
            return InvalidArgumentError(f"{error} (given {given})")
        return self.dispatcher.watch.diagnosed(error) if isinstance(error, DeviceError) else error
