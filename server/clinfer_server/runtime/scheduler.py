"""One network's FIFO queue and run slots, with dynamic batching. A request runs on its caller's thread."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Protocol

from clinfer.errors import CancelledError, DeadlineExceededError, Error, ResourceExhaustedError
from clinfer.runtime_api import Outputs
from clinfer_server.backends.cancellation import POLL_SECONDS
from clinfer_server.backends.run_slot import current_slot
from clinfer_server.runtime.profiling.counters import Counters
from clinfer_server.runtime.request import Request


class RetiredError(Exception):
    """The network was replaced or unloaded; look its name up again."""


class Batcher(Protocol):
    def choose(self, first: Request, waiting: Sequence[Request]) -> list[int]:
        """The indices of the waiting requests that can run together with `first`."""

    def run(self, requests: Sequence[Request]) -> Sequence[Outputs | Error] | None:
        """None if each has to run alone."""


class _Waiter:
    """A queued request. `wake_up` is released once: when it has a slot, or when a batch has served it."""

    def __init__(self, request: Request, *, alone: bool = False) -> None:
        self.request = request
        self.alone = alone
        """It has had a slot before, and joins no batch."""
        self.arrival = monotonic()
        self.wake_up = threading.Lock()
        self.wake_up.acquire()
        self.outcome: Outputs | BaseException | None = None

    def reason_to_drop(self) -> Error | None:
        """Why nobody wants the result any more."""
        if self.request.deadline is not None and monotonic() >= self.request.deadline:
            waited = f"the deadline passed after {monotonic() - self.arrival:.3g} s"
            where = (
                "of waiting for the compiler or a run slot" if self.alone else "in the queue; nothing was run"
            )
            return DeadlineExceededError(f"{waited} {where}")
        cancelled = self.request.cancelled
        return CancelledError("the request was cancelled") if cancelled and cancelled() else None

    def acquire(self, lock: threading.Lock) -> bool:
        """False if the request is abandoned first."""
        deadline = math.inf if self.request.deadline is None else self.request.deadline
        while not lock.acquire(timeout=min(POLL_SECONDS, max(deadline - monotonic(), 0))):
            if self.reason_to_drop():
                return False
        return True

    def result(self) -> Outputs:
        # An exception that its own traceback leads back to would keep the request's memory mapped.
        outcome, self.outcome = self.outcome, None
        try:
            if isinstance(outcome, dict):
                return outcome
            assert outcome
            raise outcome
        finally:
            del outcome


class _Slot:
    __slots__ = ("is_held", "request", "scheduler")

    def __init__(self, scheduler: "Scheduler", request: Request) -> None:
        self.scheduler, self.request, self.is_held = scheduler, request, True

    @contextmanager
    def released(self, lock: threading.Lock) -> Iterator[None]:
        scheduler, waiter = self.scheduler, _Waiter(self.request, alone=True)
        scheduler._suspend(self)
        try:
            if waiter.acquire(lock):
                try:
                    yield
                finally:
                    lock.release()
        finally:
            scheduler._resume(self, waiter)


class Scheduler:
    def __init__(self, slots: int, depth: int, counters: Counters, batcher: Batcher | None) -> None:
        self.running = 0
        self._slots = slots
        self._depth = depth
        self._counters = counters
        self.batcher = batcher
        self._waiting: deque[_Waiter] = deque()
        self._suspended = 0
        """Requests that have released their slot until the compiler is done."""
        self._min_batch: float = 1
        """How many must wait before a run starts beside another: as many as the last batch had.

        Otherwise batches would split into ever smaller ones, and each costs as many launches as a large one.
        """
        self._lock = threading.Lock()
        self._retired = False
        self._drained = threading.Event()

    @property
    def queued(self) -> int:
        return len(self._waiting) + self._suspended

    def submit(self, request: Request, run: Callable[[Request], Outputs]) -> Outputs:
        if request.deadline is not None and monotonic() >= request.deadline:
            raise DeadlineExceededError("the deadline had passed when the request arrived; nothing was run")
        with self._lock:
            if self._retired:
                raise RetiredError
            if not self._waiting and (not self.running or self._has_room_for(1)):
                self.running += 1
                self._min_batch = 1
                self._counters.waits[0] += 1
                waiter = None
            elif len(self._waiting) < self._depth:
                self._waiting.append(waiter := _Waiter(request))
                self._admit()
            else:
                raise ResourceExhaustedError(
                    f"{self._depth} requests are waiting for this network, the limit; try again later"
                )
        if waiter and not self._await_slot(waiter):
            return waiter.result()
        token = current_slot.set(slot := _Slot(self, request))
        try:
            return self._lead(waiter, run) if waiter else run(request)
        finally:
            current_slot.reset(token)
            self._release_slot(slot.is_held)

    def run_if_idle(self, action: Callable[[], object]) -> None:
        """Run in a slot that no counter sees, unless the network is busy."""
        with self._lock:
            if self._retired or self.running:
                return
            self.running += 1
        token = current_slot.set(slot := _Slot(self, Request({}, {})))
        try:
            action()
        finally:
            current_slot.reset(token)
            self._release_slot(slot.is_held)

    def retire(self) -> None:
        """Admit nothing more, and wait for what was admitted."""
        with self._lock:
            self._retired = True
            if not self.running and not self._suspended:
                self._drained.set()
        self._drained.wait()
        self.batcher = None  # It refers back to the network.

    def _suspend(self, slot: _Slot) -> None:
        with self._lock:
            if self._suspended >= max(self._depth, 1):
                raise ResourceExhaustedError(
                    f"{self._suspended} requests are waiting for the compiler, the limit; try again later"
                )
            slot.is_held = False
            self._suspended += 1
            self.running -= 1
            self._admit()

    def _resume(self, slot: _Slot, waiter: _Waiter) -> None:
        """Queue at the front. If this raises, the request stays suspended, so nothing closes under it."""
        waiter.outcome = waiter.reason_to_drop()
        if waiter.outcome:
            waiter.result()
        with self._lock:
            self._waiting.appendleft(waiter)
            self._admit()
        if not self._await_slot(waiter):
            waiter.result()
        with self._lock:
            slot.is_held = True
            self._suspended -= 1

    def _await_slot(self, waiter: _Waiter) -> bool:
        """True if the waiter has a slot now; False if it has an outcome."""
        try:
            if waiter.acquire(waiter.wake_up):
                return waiter.outcome is None
        except BaseException:  # KeyboardInterrupt: a slot that is handed to no one would be lost.
            if self._withdraw(waiter):
                self._release_slot(True)
            raise
        return self._withdraw(waiter)

    def _withdraw(self, waiter: _Waiter) -> bool:
        """Leave the queue. If it is too late for that, wait as `_await_slot` would."""
        with self._lock:
            if waiter in self._waiting:
                self._waiting.remove(waiter)
                waiter.outcome = waiter.reason_to_drop() or CancelledError("the request was interrupted")
                waiter.wake_up.release()
        waiter.wake_up.acquire()
        return waiter.outcome is None

    def _lead(self, waiter: _Waiter, run: Callable[[Request], Outputs]) -> Outputs:
        """Use a slot that was waited for, taking along the waiting requests that can share the run."""
        if not self._starts(waiter):
            return waiter.result()
        if self.batcher and not waiter.alone and (followers := self._take_followers(self.batcher, waiter)):
            self._run_batch(self.batcher, waiter, followers)
        return run(waiter.request) if waiter.outcome is None else waiter.result()

    def _run_batch(self, batcher: Batcher, leader: _Waiter, followers: list[_Waiter]) -> None:
        """If the batch fails, each request runs alone, and so has its own deadline and error."""
        try:
            batch = [leader, *filter(self._starts, followers)]
            if len(batch) > 1 and (outcomes := batcher.run([member.request for member in batch])):
                for member, outcome in zip(batch, outcomes, strict=True):
                    member.outcome = outcome
        finally:
            with self._lock:
                for follower in reversed(followers):
                    if follower.outcome is None:
                        follower.alone = True
                        self._waiting.appendleft(follower)
                    else:
                        follower.wake_up.release()
                self._admit()

    def _starts(self, waiter: _Waiter) -> bool:
        if not waiter.alone:
            self._counters.add_wait(monotonic() - waiter.arrival)
        if waiter.request.on_dequeue:
            waiter.request.on_dequeue()
        waiter.outcome = waiter.reason_to_drop()
        return waiter.outcome is None

    def _take_followers(self, batcher: Batcher, leader: _Waiter) -> list[_Waiter]:
        with self._lock:
            waiting = [waiter for waiter in self._waiting if not waiter.alone]
            followers = [waiting[i] for i in batcher.choose(leader.request, [t.request for t in waiting])]
            for follower in followers:
                self._waiting.remove(follower)
            self._min_batch = 1 + len(followers)
            self._admit()
        return followers

    def _has_room_for(self, requests: int) -> bool:
        return not self.running or (self.running < self._slots and requests >= self._min_batch)

    def _admit(self) -> None:
        """With the lock held, give the oldest waiting request a slot if one is due."""
        if self._waiting and self._has_room_for(len(self._waiting)):
            self.running += 1
            waiter = self._waiting.popleft()
            if self.batcher and not waiter.alone:
                self._min_batch = math.inf  # until it has chosen its batch
            waiter.wake_up.release()

    def _release_slot(self, is_held: bool) -> None:
        with self._lock:
            if is_held:
                self.running -= 1
            else:
                self._suspended -= 1
            if self._waiting:
                self._admit()
            if self._retired and not self.running and not self._suspended:
                self._drained.set()
