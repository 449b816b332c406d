"""One network's queue. There is no worker thread: each request runs on its caller's, when its turn comes."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Protocol

from clinfer.connection import Outputs
from clinfer.errors import CancelledError, DeadlineExceededError, Error, ResourceExhaustedError
from clinfer_server.backends.cancellation import POLL_SECONDS
from clinfer_server.backends.run_slot import current_slot
from clinfer_server.runtime.profiling.counters import Counters
from clinfer_server.runtime.request import Request


class RetiredError(Exception):
    """The network was replaced or unloaded; look its name up again."""


class Batcher(Protocol):
    def choose(self, first: Request, waiting: Sequence[Request]) -> list[int]:
        """The places of the waiting requests that can run together with `first`."""

    def run(self, requests: Sequence[Request]) -> Sequence[Outputs | Error] | None:
        """None if each has to run alone."""


class _Ticket:
    """A waiting request. `bell` is released once: when it has its turn, or when a batch has served it."""

    def __init__(self, request: Request, *, alone: bool = False) -> None:
        self.request = request
        self.alone = alone
        """It has had a turn before, and joins no batch."""
        self.arrival = monotonic()
        self.bell = threading.Lock()
        self.bell.acquire()
        self.outcome: Outputs | BaseException | None = None

    def abandonment(self) -> Error | None:
        """Why nobody wants the result any more."""
        if self.request.deadline is not None and monotonic() >= self.request.deadline:
            waited = f"the deadline passed after {monotonic() - self.arrival:.3g} s"
            where = "of waiting for the compiler or a turn" if self.alone else "in the queue; nothing was run"
            return DeadlineExceededError(f"{waited} {where}")
        cancelled = self.request.cancelled
        return CancelledError("the request was cancelled") if cancelled and cancelled() else None

    def acquire(self, lock: threading.Lock) -> bool:
        """False if the request is abandoned first."""
        deadline = math.inf if self.request.deadline is None else self.request.deadline
        while not lock.acquire(timeout=min(POLL_SECONDS, max(deadline - monotonic(), 0))):
            if self.abandonment():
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


class _Turn:
    __slots__ = ("is_held", "request", "scheduler")

    def __init__(self, scheduler: "Scheduler", request: Request) -> None:
        self.scheduler, self.request, self.is_held = scheduler, request, True

    @contextmanager
    def given_up(self, lock: threading.Lock) -> Iterator[None]:
        scheduler, ticket = self.scheduler, _Ticket(self.request, alone=True)
        scheduler._leave(self)
        try:
            if ticket.acquire(lock):
                try:
                    yield
                finally:
                    lock.release()
        finally:
            scheduler._come_back(self, ticket)


class Scheduler:
    def __init__(self, slots: int, depth: int, counters: Counters, batcher: Batcher | None) -> None:
        self.running = 0
        self._slots = slots
        self._depth = depth
        self._counters = counters
        self.batcher = batcher
        self._waiting: deque[_Ticket] = deque()
        self._away = 0
        """Requests that have given up their turn until the compiler is done."""
        self._quorum: float = 1
        """How many must wait before a run starts beside another: as many as the last batch had.

        Otherwise batches would split into ever smaller ones, and each costs as many launches as a large one.
        """
        self._lock = threading.Lock()
        self._retired = False
        self._drained = threading.Event()

    @property
    def queued(self) -> int:
        return len(self._waiting) + self._away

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
        token = current_slot.set(turn := _Turn(self, request))
        try:
            return self._lead(ticket, run) if ticket else run(request)
        finally:
            current_slot.reset(token)
            self._pass_turn(turn.is_held)

    def run_if_idle(self, action: Callable[[], object]) -> None:
        """Take a turn that no counter sees, unless it would have to be waited for."""
        with self._lock:
            if self._retired or self.running:
                return
            self.running += 1
        token = current_slot.set(turn := _Turn(self, Request({}, {})))
        try:
            action()
        finally:
            current_slot.reset(token)
            self._pass_turn(turn.is_held)

    def retire(self) -> None:
        """Admit nothing more, and wait for what was admitted."""
        with self._lock:
            self._retired = True
            if not self.running and not self._away:
                self._drained.set()
        self._drained.wait()
        self.batcher = None  # It refers back to the network.

    def _leave(self, turn: _Turn) -> None:
        with self._lock:
            if self._away >= max(self._depth, 1):
                raise ResourceExhaustedError(
                    f"{self._away} requests are waiting for the compiler, the limit; try again later"
                )
            turn.is_held = False
            self._away += 1
            self.running -= 1
            self._admit()

    def _come_back(self, turn: _Turn, ticket: _Ticket) -> None:
        """It goes first. If it raises, it counts as away until it ends, so that nothing closes under it."""
        ticket.outcome = ticket.abandonment()
        if ticket.outcome:
            ticket.result()
        with self._lock:
            self._waiting.appendleft(ticket)
            self._admit()
        if not self._await_turn(ticket):
            ticket.result()
        with self._lock:
            turn.is_held = True
            self._away -= 1

    def _await_turn(self, ticket: _Ticket) -> bool:
        """True if the ticket has a slot now; False if it has an outcome."""
        try:
            if ticket.acquire(ticket.bell):
                return ticket.outcome is None
        except BaseException:  # KeyboardInterrupt: a slot that is handed to no one would be lost.
            if self._withdraw(ticket):
                self._pass_turn(True)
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
        if self.batcher and not ticket.alone and (followers := self._take_followers(self.batcher, ticket)):
            self._run_batch(self.batcher, ticket, followers)
        return run(ticket.request) if ticket.outcome is None else ticket.result()

    def _run_batch(self, batcher: Batcher, leader: _Ticket, followers: list[_Ticket]) -> None:
        """If the batch fails, each request takes a turn of its own, and so has its own deadline and error."""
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
                        follower.bell.release()
                self._admit()

    def _starts(self, ticket: _Ticket) -> bool:
        if not ticket.alone:
            self._counters.add_wait(monotonic() - ticket.arrival)
        if ticket.request.on_turn:
            ticket.request.on_turn()
        ticket.outcome = ticket.abandonment()
        return ticket.outcome is None

    def _take_followers(self, batcher: Batcher, leader: _Ticket) -> list[_Ticket]:
        with self._lock:
            waiting = [ticket for ticket in self._waiting if not ticket.alone]
            followers = [waiting[i] for i in batcher.choose(leader.request, [t.request for t in waiting])]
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
            ticket = self._waiting.popleft()
            if self.batcher and not ticket.alone:
                self._quorum = math.inf  # until it has chosen its batch
            ticket.bell.release()

    def _pass_turn(self, is_held: bool) -> None:
        with self._lock:
            if is_held:
                self.running -= 1
            else:
                self._away -= 1
            self._admit()
            if self._retired and not self.running and not self._away:
                self._drained.set()
