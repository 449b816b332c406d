"""One network's queue and run slots. A queued job has no thread: whichever frees a slot runs the next."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic

from clinfer.errors import CancelledError, ResourceExhaustedError
from clinfer.runtime_api import Outputs
from clinfer_server.backends.cancellation import POLL_SECONDS, run_limit
from clinfer_server.backends.coroutines import check_may_block, in_coroutine
from clinfer_server.backends.run_slot import WouldWaitError, current_slot
from clinfer_server.runtime.batching.batcher import Batcher
from clinfer_server.runtime.profiling import finished_run
from clinfer_server.runtime.profiling.counters import Counters
from clinfer_server.runtime.request import Request
from clinfer_server.runtime.scheduling.fair_queue import FairQueue
from clinfer_server.runtime.scheduling.job import Job, Outcome, Waiter
from clinfer_server.runtime.scheduling.priority_queue import PriorityQueue
from clinfer_server.runtime.scheduling.shared_clock import clock
from clinfer_server.tracebacks import detached

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 0.01
"""How often the queue is searched for jobs that have expired or been cancelled."""
_PEAK_DECAY = 0.98
_LONGEST_POLLED_SECONDS = 0.02
"""A longer run gains nothing as a coroutine, and polling for its end would keep a core busy."""

event_loop: ContextVar["Callable[[RunSlot], None] | None"] = ContextVar("event_loop", default=None)
"""Set on the thread of a loop that runs coroutines. It takes the slots of the jobs that it queues."""


class RetiredError(Exception):
    """The network was replaced or unloaded; look its name up again."""


class RunSlot:
    """The permission to run a job, and any that can join it. Whoever is given it must use it at once."""

    __slots__ = ("is_held", "job", "scheduler")

    def __init__(self, scheduler: "Scheduler", job: Job) -> None:
        self.scheduler, self.job, self.is_held = scheduler, job, True

    @property
    def expected_seconds(self) -> float:
        return self.scheduler.last_run_seconds

    @property
    def can_suspend(self) -> bool:
        """Whether it may run as a coroutine."""
        scheduler = self.scheduler
        is_short = scheduler._last_share_seconds < _LONGEST_POLLED_SECONDS
        return scheduler._is_asynchronous and is_short and not self.job.alone

    def run(self) -> "RunSlot | None":
        """Run on this thread, and call the completions. Returns the network's next slot, if one is due."""
        following = self.scheduler._run(self)
        return None if following and not in_coroutine() and following._post() else following

    def run_once(self) -> None:
        """For a thread that has other things to do afterwards."""
        if following := self.scheduler._run(self):
            following.hand_off()

    def hand_off(self) -> None:
        """Have another thread run it, and those that follow."""
        if not self._post():
            self.scheduler._threads.submit(_run_all, [self])

    def _post(self) -> bool:
        """Give it to the job's event loop, or a busy network would stay on any thread that it got to."""
        if not (self.job.event_loop and self.can_suspend):
            return False
        self.job.event_loop(self)
        return True

    @contextmanager
    def released(self, lock: threading.Lock) -> Iterator[None]:
        check_may_block()
        self.scheduler._suspend(self)
        try:
            self.wait_for(lock)
            try:
                yield
            finally:
                lock.release()
        finally:
            self.scheduler._resume(self)

    def wait_for(self, lock: threading.Lock) -> None:
        """Acquire it, unless the job is abandoned first."""
        while not lock.acquire(timeout=min(POLL_SECONDS, max(self.job.request.deadline - monotonic(), 0))):
            self.check_wanted()

    def check_wanted(self) -> None:
        if reason := self.job.reason_to_drop("while the request waited for the compiler"):
            raise reason


def _run_all(slots: list[RunSlot]) -> None:
    """The list is emptied, so that the executor keeps no finished request alive."""
    slot: RunSlot | None = slots.pop()
    while slot:
        slot = slot.run()


def _complete(job: Job, outcome: Outcome) -> None:
    try:
        job.complete(outcome)
    except Exception:  # the others must still be answered, and the queue served
        log.exception("a request could not be answered")


class Scheduler:
    def __init__(
        self,
        slots: int,
        depth: int,
        counters: Counters,
        threads: Executor,
        waiting_threads: Executor,
        batcher: Batcher | None,
        *,
        is_asynchronous: bool = False,
    ) -> None:
        """`threads` run the slots that are handed off, and `waiting_threads` the sweep.

        `is_asynchronous` if the runs wait only for one device, and that has memory of its own.
        """
        self._is_asynchronous = is_asynchronous
        self.running = 0
        self.last_run_seconds = self._last_share_seconds = math.inf
        """The second is by the shared clock."""
        self._slots = slots
        self._depth = depth
        self._counters = counters
        self._threads = threads
        self._waiting_threads = waiting_threads
        self._batcher = batcher
        self._queue = FairQueue()
        self._is_swept = False
        self._suspended = 0
        """Jobs that have released their slot until the compiler is done."""
        self._resuming: deque[tuple[RunSlot, threading.Lock]] = deque()
        self._followers = 0
        """Jobs that are running in another's slot."""
        self._peak = 0.0
        """The most jobs that were lately here at once."""
        self._min_batch = 1
        """How many must wait before a run starts beside another: as many as recent runs had.

        Otherwise batches would split into ever smaller ones, and each costs as many launches as a large one.
        """
        self._lock = threading.Lock()
        self._retired = False
        self._drained = threading.Event()

    @property
    def queued(self) -> int:
        return self._queue.size + self._suspended

    def use_priorities(self) -> None:
        """Follow each request's queue policy. This must come before the first request."""
        self._queue = PriorityQueue()

    def submit(self, job: Job) -> RunSlot | None:
        """Returns the job's slot if it need not wait. Raises only RetiredError, and then drops the job."""
        with self._lock:
            if self._retired:
                raise RetiredError
            if not self.running:
                self.running = 1
                return RunSlot(self, job)
            self._queue.append(job)
            job.queued_at, job.event_loop = monotonic(), event_loop.get()
            slot, victim = self._grant(), None
            if not slot and (victim := self._queue.victim(job, self._depth)):
                self._queue.drop(victim)
            waiting = self._queue.size
            self._start_sweeping()
        if victim:
            message = f"{waiting} requests are waiting for this network, the limit; try again later"
            _complete(victim, ResourceExhaustedError(message))
        if slot and slot.job is not job:
            slot.hand_off()
            return None
        return slot

    def run(self, request: Request, run: Callable[[Request], Outputs]) -> Outputs:
        """Submit a job, and wait for it."""
        waiter = Waiter[Outputs]()
        if slot := self.submit(Job(request, run, waiter)):
            slot.run_once()
        return waiter.result()

    def run_if_idle(self, action: Callable[[Request], Outputs]) -> None:
        """Run in a slot that no counter sees, unless the network is busy."""
        with self._lock:
            if self._retired or self.running:
                return
            self.running = 1
        waiter = Waiter[Outputs]()
        RunSlot(self, Job(Request({}, {}, counted=False), action, waiter)).run_once()
        waiter.result()

    def retire(self) -> None:
        """Admit nothing more, and wait for what was admitted."""
        with self._lock:
            self._retired = True
            if not self.running and not self._suspended:
                self._drained.set()
        self._drained.wait()

    def abandon(self) -> list[Job]:
        """Admit nothing more, wait for nothing, and give up the queue. For when a run may never end."""
        with self._lock:
            self._retired = True
            self._drained.set()
            return [self._queue.pop() for _ in range(self._queue.size)]

    def _run(self, slot: RunSlot) -> RunSlot | None:
        job, batcher, waiting, began = slot.job, self._batcher, self._queue.size, monotonic()
        outcomes: dict[Job, Outcome] = {}
        followers: Sequence[Job] = ()
        token = current_slot.set(slot)
        shared_began = clock.begin(slot, began)
        if finished_run.is_wanted:
            finished_run.begin()
        try:
            if not self._starts(job, began, outcomes):
                pass
            elif batcher and waiting and not (job.alone or batcher.is_backing_off(began, waiting)):
                followers = self._take_followers(batcher, job)
                batch = [job, *(each for each in followers if self._starts(each, began, outcomes))]
                self._run_batch(batcher, batch, outcomes)
            else:
                self._min_batch = 1 if waiting else max(self._min_batch - 1, 1)
                outcomes[job] = job.run(job.request)
                self._counters.run_sizes[0] += job.request.counted
        except WouldWaitError:  # in a coroutine. A thread will run it
            job.queued_at = job.queued_at or began
            self._put_back([job])
        except Exception as error:
            outcomes[job] = detached(error)
        except BaseException:  # KeyboardInterrupt, which must not take the slot or others' jobs with it
            outcomes[job] = CancelledError("the request was interrupted")
            if following := self._finish(slot, followers, outcomes):
                following.hand_off()
            raise
        finally:
            self._last_share_seconds = clock.end(slot, ended := monotonic()) - shared_began
            current_slot.reset(token)
            if run_limit.get():  # it would keep a batch's tensors for as long as this thread is idle
                run_limit.set(None)
        self.last_run_seconds = ended - began
        if finished_run.is_wanted:
            with finished_run.recorded(began, outcomes.values()):
                return self._finish(slot, followers, outcomes)
        return self._finish(slot, followers, outcomes)

    def _starts(self, job: Job, now: float, outcomes: dict[Job, Outcome]) -> bool:
        """Count its wait. False if it was abandoned meanwhile."""
        if not job.queued_at:
            self._counters.waits[0] += job.request.counted
            return True
        if not job.alone:
            self._counters.add_wait(now - job.queued_at)
        if reason := job.reason_to_drop():
            outcomes[job] = reason
        return not reason

    def _take_followers(self, batcher: Batcher, first: Job) -> Sequence[Job]:
        """Each slot gets an even share of the jobs, so that one batch is ready while another runs."""
        with self._lock:
            present = self._queue.size + self.running + self._followers
            self._peak = max(present, self._peak * _PEAK_DECAY)
            followers = batcher.choose(first, self._queue, math.ceil(self._peak / self._useful_slots))
            for follower in followers:
                self._queue.take(follower)
            self._followers += len(followers)
            self._min_batch = 1 + len(followers)
            beside = self._grant()
        if beside:
            beside.hand_off()
        return followers

    def _run_batch(self, batcher: Batcher, batch: Sequence[Job], outcomes: dict[Job, Outcome]) -> None:
        """If the batch fails, each job runs alone, and so has its own deadline and error."""
        if len(batch) > 1 and (results := batcher.run(batch)):
            outcomes.update(zip(batch, results, strict=True))
            self._counters.add_batch(len(batch))
            return
        if others := batch[1:]:
            self._put_back(others)
        outcomes[batch[0]] = batcher.run_alone(batch[0])
        self._counters.run_sizes[0] += 1

    def _put_back(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            for job in reversed(jobs):
                job.alone = True
                self._queue.put_back(job)
            self._min_batch = 1
            self._start_sweeping()
            beside = self._grant()
        if beside:
            beside.hand_off()

    def _finish(
        self, slot: RunSlot, followers: Sequence[Job], outcomes: dict[Job, Outcome]
    ) -> RunSlot | None:
        """The slot is freed before the completions, so a caller's next request finds the network idle."""
        if followers and (unserved := [job for job in followers if not (job.alone or job in outcomes)]):
            self._put_back(unserved)
        with self._lock:
            if slot.is_held:
                self.running -= 1
            else:
                self._suspended -= 1
            self._followers -= len(followers)
            following = self._grant() if self._queue.size or self._resuming else None
            if self._retired and not self.running and not self._suspended:
                self._drained.set()
        for job, outcome in outcomes.items():
            _complete(job, outcome)
        outcomes.clear()
        return following

    @property
    def _useful_slots(self) -> int:
        """If other networks keep the device busy, a second slot would only halve this one's batches."""
        is_shared = self._is_asynchronous and len(clock.runs) > self.running + self._suspended
        return 1 if is_shared and self._batcher else self._slots

    def _grant(self) -> RunSlot | None:
        """With the lock held: a slot for the next job, if one is due. Suspended jobs go first."""
        while self._resuming and self.running < self._slots:
            slot, wake_up = self._resuming.popleft()
            slot.is_held = True
            self._suspended -= 1
            self.running += 1
            wake_up.release()
        if self._queue.size < (self._min_batch if self.running else 1) or self.running >= self._useful_slots:
            return None
        self.running += 1
        return RunSlot(self, self._queue.pop())

    def _suspend(self, slot: RunSlot) -> None:
        with self._lock:
            if self._suspended >= max(self._depth, 1):
                raise ResourceExhaustedError(
                    f"{self._suspended} requests are waiting for the compiler, the limit; try again later"
                )
            slot.is_held = False
            self._suspended += 1
            self.running -= 1
            following = self._grant()
        if following:
            following.hand_off()

    def _resume(self, slot: RunSlot) -> None:
        """If this raises, the job stays suspended, so nothing closes under it."""
        slot.check_wanted()
        wake_up = threading.Lock()
        wake_up.acquire()
        with self._lock:
            self._resuming.append((slot, wake_up))
            beside = self._grant()
        if beside:
            beside.hand_off()
        try:
            slot.wait_for(wake_up)
        finally:
            with self._lock:
                if not slot.is_held:
                    self._resuming.remove((slot, wake_up))

    def _start_sweeping(self) -> None:
        if not self._is_swept:
            self._is_swept = True
            self._waiting_threads.submit(self._sweep)

    def _sweep(self) -> None:
        """Drop the jobs that were abandoned, for as long as any wait."""
        time.sleep(_SWEEP_SECONDS)
        while self._drop_abandoned(queued_before=monotonic() - _SWEEP_SECONDS):
            time.sleep(_SWEEP_SECONDS)

    def _drop_abandoned(self, queued_before: float) -> bool:
        """Returns whether any job still waits."""
        with self._lock:
            old = (job for job in self._queue if job.queued_at < queued_before)
            dropped = [(job, reason) for job in old if (reason := job.reason_to_drop())]
            for job, _ in dropped:
                self._queue.drop(job)
            self._is_swept = goes_on = self._queue.size > 0
        for job, reason in dropped:
            _complete(job, reason)
        return goes_on
