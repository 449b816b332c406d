"""One network's queue. There is no worker thread: each request runs on its caller's, when its turn comes."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Protocol

from clinfer.connection import Outputs
from clinfer.errors import CancelledError, DeadlineExceededError, Error, ResourceExhaustedError
from clinfer_server.backends.cancellation import POLL_SECONDS
from clinfer_server.runtime.counters import Counters
from clinfer_server.runtime.request import Request


class RetiredError(Exception):
    """The network was replaced or unloaded; look its name up again."""


class Batcher(Protocol):
    def choose(self, first: Request, waiting: Sequence[Request]) -> list[int]:
        """The places of the waiting requests that can run together with `first`."""

    def run(self, requests: Sequence[Request]) -> Sequence[Outputs | Error]: ...


class _Ticket:
    """A waiting request. `bell` is released once: when it has its turn, or when a batch has served it."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.arrival = monotonic()
        self.bell = threading.Lock()
        self.bell.acquire()
        self.outcome: Outputs | BaseException | None = None

    def abandonment(self) -> Error | None:
        """Why nobody wants the result any more."""
        if self.request.deadline is not None and monotonic() >= self.request.deadline:
            return DeadlineExceededError(
                f"the deadline passed after {monotonic() - self.arrival:.3g} s in the queue; nothing was run"
            )
        cancelled = self.request.cancelled
        return CancelledError("the request was cancelled") if cancelled and cancelled() else None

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


class Scheduler:
    def __init__(self, slots: int, depth: int, counters: Counters, batcher: Batcher | None) -> None:
        self.running = 0
        self._slots = slots
        self._depth = depth
        self._counters = counters
        self.batcher = batcher
        self._waiting: deque[_Ticket] = deque()
        self._quorum: float = 1
        """How many must wait before a run starts beside another: as many as the last batch had.

        Otherwise batches would split into ever smaller ones, and each costs as many launches as a large one.
        """
        self._lock = threading.Lock()
        self._retired = False
        self._drained = threading.Event()

    @property
    def queued(self) -> int:
        return len(self._waiting)

    def submit(self, request: Request, run: Callable[[Request], Outputs]) -> Outputs:
        if request.deadline is not None and monotonic() >= request.deadline:
            raise DeadlineExceededError("the deadline had passed when the request arrived; nothing was run")
        with self._lock:
            if self._retired:
                raise RetiredError
            if not self._waiting and self._has_room_for(1):
                self.running += 1
                self._quorum = 1
                self._counters.waits[0] += 1
                ticket = None
            elif len(self._waiting) < self._depth:
                self._waiting.append(ticket := _Ticket(request))
                self._admit()
            else:
                raise ResourceExhaustedError(
                    f"{self._depth} requests are waiting for this network, the limit; try again later"
                )
        if ticket and not self._await_turn(ticket):
            return ticket.result()
        try:
            return self._lead(ticket, run) if ticket else run(request)
        finally:
            self._pass_turn()

    def run_if_idle(self, action: Callable[[], object]) -> None:
        """Take a turn that no counter sees, unless it would have to be waited for."""
        with self._lock:
            if self._retired or self.running:
                return
            self.running += 1
        try:
            action()
        finally:
            self._pass_turn()

    def retire(self) -> None:
        """Admit nothing more, and wait for what was admitted."""
        with self._lock:
            self._retired = True
            if not self.running:
                self._drained.set()
        self._drained.wait()
        self.batcher = None  # It refers back to the network.

    def _await_turn(self, ticket: _Ticket) -> bool:
        """True if the ticket has a slot now; False if it has an outcome."""
        deadline = ticket.request.deadline
        try:
            while True:
                patience = POLL_SECONDS
                if deadline is not None:
                    patience = min(patience, max(deadline - monotonic(), 0))
                if ticket.bell.acquire(timeout=patience):
                    return ticket.outcome is None
                if ticket.abandonment():
                    break
        except BaseException:  # KeyboardInterrupt: a slot that is handed to no one would be lost.
            if self._withdraw(ticket):
                self._pass_turn()
            raise
        return self._withdraw(ticket)

    def _withdraw(self, ticket: _Ticket) -> bool:
        """Leave the queue. If it is too late for that, wait as `_await_turn` would."""
        with self._lock:
            if ticket in self._waiting:
                self._waiting.remove(ticket)
                ticket.outcome = ticket.abandonment() or CancelledError("the request was interrupted")
                ticket.bell.release()
        ticket.bell.acquire()
        return ticket.outcome is None

    def _lead(self, ticket: _Ticket, run: Callable[[Request], Outputs]) -> Outputs:
        """Use a slot that was waited for, taking along the waiting requests that can share the run."""
        if not self._starts(ticket):
            return ticket.result()
        followers = self._take_followers(ticket)
        try:
            batch = [ticket, *filter(self._starts, followers)]
            if not self.batcher or len(batch) == 1:
                return run(ticket.request)
            outcomes = list(self.batcher.run([member.request for member in batch]))
            for member in reversed(batch):
                member.outcome = outcomes.pop()
            return ticket.result()
        finally:
            for follower in followers:
                if follower.outcome is None:
                    follower.outcome = CancelledError("the request's batch was interrupted")
                follower.bell.release()

    def _starts(self, ticket: _Ticket) -> bool:
        self._counters.add_wait(monotonic() - ticket.arrival)
        ticket.outcome = ticket.abandonment()
        return ticket.outcome is None

    def _take_followers(self, ticket: _Ticket) -> list[_Ticket]:
        if not self.batcher:
            return []
        with self._lock:
            waiting = list(self._waiting)
            followers = [
                waiting[i] for i in self.batcher.choose(ticket.request, [t.request for t in waiting])
            ]
            for follower in followers:
                self._waiting.remove(follower)
            self._quorum = 1 + len(followers)
            self._admit()
        return followers

    def _has_room_for(self, requests: int) -> bool:
        return not self.running or (self.running < self._slots and requests >= self._quorum)

    def _admit(self) -> None:
        """With the lock held, give the oldest waiting request a slot if one is due."""
        if self._waiting and self._has_room_for(len(self._waiting)):
            self.running += 1
            if self.batcher:
                self._quorum = math.inf  # until it has chosen its batch
            self._waiting.popleft().bell.release()

    def _pass_turn(self) -> None:
        with self._lock:
            self.running -= 1
            self._admit()
            if self._retired and not self.running:
                self._drained.set()
