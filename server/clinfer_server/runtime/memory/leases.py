"""Leases: they order the requests that use the same shared memory, whatever their network or transport.

A kernel cannot be stopped, so a run goes on writing its outputs after its caller has given up. Therefore:

- A request takes a lease on its shared memory, and waits for the earlier leases that write any of it.
- It has a whole dma-buf to itself, even to read: OpenCL allows no other use of one that it has acquired.
- It checks for cancellation only after taking the lease. So an abandoned one is waited for, or never starts.
- A run that outlives its caller may have read inputs that were meant for a later one, so it leaves zeros.
- Clearing an import waits for the leases on it.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from time import monotonic

import numpy as np

from clinfer.errors import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
)
from clinfer_server.backends.cancellation import POLL_SECONDS, Cancelled, check_wanted
from clinfer_server.runtime.memory.regions import Registration
from clinfer_server.runtime.memory.views import DmaBufView, Extent, TensorView
from clinfer_server.runtime.request import Request


class Footprint:
    """The ranges of shared memory that a request reads and writes."""

    def __init__(self, network: str, request: Request) -> None:
        inputs = {name: value for name, value in request.values.items() if isinstance(value, TensorView)}
        outputs = request.targets.values()
        self.network = network
        self.reads = {name: value.extent for name, value in inputs.items()}
        self.writes = [target.extent for target in outputs]
        tensors = (*inputs.values(), *outputs) if request.has_dma_bufs else ()
        self.dma_bufs = [(each.extent[0], 0, sys.maxsize) for each in tensors if isinstance(each, DmaBufView)]
        self.writes += self.dma_bufs
        self.writable = [target.registration for target in outputs if target.registration]
        self.registrations = self.writable + [
            each.registration for each in inputs.values() if each.registration
        ]
        self.extents = [*self.reads.values(), *self.writes]
        # Bounds on all the extents, which settle most comparisons.
        self.start = min(self.extents)[:2]
        self.end = max([(file, end) for file, _, end in self.extents])


def footprint_of(network: str, request: Request) -> Footprint | None:
    is_shared = request.targets or request.has_dma_bufs or TensorView in map(type, request.values.values())
    return Footprint(network, request) if is_shared else None


class Lease:
    __slots__ = ("ahead", "footprint", "is_overtaken", "request", "zeroed")

    def __init__(self, footprint: Footprint, request: Request) -> None:
        self.footprint, self.request = footprint, request
        self.ahead: Sequence[Lease] = ()
        """The earlier leases that have to end before this one's request runs."""
        self.is_overtaken = False
        """Whether a later request on the same memory went ahead beside this one."""
        self.zeroed: Iterable[Extent] = ()

    @property
    def is_awaited(self) -> bool:
        """Whether its caller still waits, and has set no time at which to stop."""
        return not (self.request.may_expire or _is_cancelled(self.request))

    def may_be_overtaken_by(self, later: "Lease") -> bool:
        writable = self.footprint.writable
        is_allowed = bool(writable) and all(each.allows_overtaking for each in writable)
        is_allowed &= not self.footprint.dma_bufs
        return is_allowed and self.footprint.network == later.footprint.network and self.is_awaited


class Leases:
    """With nothing to wait for, taking and releasing need no lock: the dictionary gives the order."""

    def __init__(self, depth: int) -> None:
        """`depth` requests of one network may wait for others' leases."""
        self._depth = max(depth, 1)
        self._held: dict[Lease, None] = {}
        self._released = threading.Condition()
        self._waiters = 0
        self._blocked: dict[Lease, str] = {}
        """The leases that have others ahead, with their networks."""

    def waiting(self, network: str) -> int:
        return list(self._blocked.values()).count(network)

    def take(self, footprint: Footprint, request: Request) -> Lease:
        """Never waits. If the lease has others `ahead`, `wait_for_writers` must follow."""
        lease = Lease(footprint, request)
        self._held[lease] = None
        try:
            for registration in footprint.registrations:
                if registration.is_revoked:
                    raise NotFoundError(
                        "the request's shared memory was cleared; import or register it again"
                    )
            if len(self._held) > 1 and (writers := self._earlier_writers(lease)):
                self._queue_behind(lease, writers)
            if footprint.writes and request.cancelled and request.cancelled():
                raise CancelledError("the request was cancelled")
        except BaseException:
            self.release(lease)
            raise
        return lease

    def wait_for_writers(self, lease: Lease) -> None:
        ahead, lease.ahead = lease.ahead, ()
        try:
            self._wait(ahead, lease.request.deadline, lambda: _is_cancelled(lease.request))
        finally:
            del self._blocked[lease]
        check_wanted(lease.request.cancelled)
        zeroed = [extent for writer in ahead for extent in writer.zeroed]
        for name, extent in lease.footprint.reads.items():
            if _overlap(zeroed, [extent]):
                raise InvalidArgumentError(
                    f"input {name!r} was overwritten by a run that had been given up; write it again"
                )

    def release(self, lease: Lease) -> None:
        request = lease.request
        try:
            if request.exposed and request.cancelled and request.cancelled():
                self._zero(lease)
        finally:
            del self._held[lease]
            if lease.ahead:
                self._blocked.pop(lease, None)
            if self._waiters:
                with self._released:
                    self._released.notify_all()

    def wait_for_memory(self, chosen: Callable[[Registration], bool], cancelled: Cancelled | None) -> None:
        """Until no run writes those registrations. A request that is awaited may go on reading them."""

        def must_end_first(lease: Lease) -> bool:
            writable, all_used = lease.footprint.writable, lease.footprint.registrations
            return any(map(chosen, writable)) or (any(map(chosen, all_used)) and not lease.is_awaited)

        self._wait(list(filter(must_end_first, list(self._held))), math.inf, cancelled)

    def wait_for_network(self, network: str) -> None:
        leases = [lease for lease in list(self._held) if lease.footprint.network == network]
        self._wait(leases, math.inf, None)

    def _earlier_writers(self, lease: Lease) -> list[Lease]:
        own, writers = lease.footprint, []
        start, end = own.start, own.end
        for earlier in list(self._held):
            if earlier is lease:
                break
            other = earlier.footprint
            if other.start < end and start < other.end and _overlap(other.writes, own.extents):
                writers.append(earlier)
        return writers

    def _queue_behind(self, lease: Lease, writers: Iterable[Lease]) -> None:
        network, ahead = lease.footprint.network, []
        with self._released:
            for writer in writers:
                if writer.may_be_overtaken_by(lease):
                    writer.is_overtaken = True
                else:
                    ahead.append(writer)
            if not ahead:
                return
            if self.waiting(network) >= self._depth:
                raise ResourceExhaustedError(
                    f"{self._depth} requests are waiting for others that write their shared memory, the limit"
                )
            lease.ahead, self._blocked[lease] = ahead, network

    def _zero(self, lease: Lease) -> None:
        with self._released:
            if lease.is_overtaken:
                return
        lease.zeroed = [output.extent for output in lease.request.exposed]
        for output in lease.request.exposed:
            with suppress(InvalidArgumentError, ResourceExhaustedError):  # its memory has shrunk, or is gone
                output.checked().write(np.zeros((), output.dtype))

    def _wait(self, leases: Sequence[Lease], deadline: float, cancelled: Cancelled | None) -> None:
        with self._released:
            self._waiters += 1
            try:
                for lease in reversed(leases):
                    while lease in self._held:
                        if (remaining := deadline - monotonic()) <= 0:
                            raise DeadlineExceededError(
                                "the deadline passed while an earlier request was writing this one's memory; "
                                "nothing was run"
                            )
                        check_wanted(cancelled)
                        self._released.wait(min(remaining, POLL_SECONDS))
            finally:
                self._waiters -= 1


def _is_cancelled(request: Request) -> bool:
    return request.cancelled is not None and request.cancelled()


def _overlap(some: Iterable[Extent], others: list[Extent]) -> bool:
    return any(
        file == other_file and max(start, other_start) < min(end, other_end)
        for file, start, end in some
        for other_file, other_start, other_end in others
    )
