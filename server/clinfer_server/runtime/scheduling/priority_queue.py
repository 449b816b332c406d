"""A queue for requests with a `QueuePolicy`: strict priority between levels, and turns within each."""

import itertools
from collections.abc import Iterator
from time import monotonic

from clinfer_server.runtime.queue_policy import QueuePolicy
from clinfer_server.runtime.scheduling.fair_queue import FairQueue
from clinfer_server.runtime.scheduling.job import Job

_NO_POLICY = QueuePolicy()

_Rank = tuple[int, bool]
"""A level, and whether its jobs were delayed by their timeout."""


class PriorityQueue(FairQueue):
    """Not thread-safe."""

    def __init__(self) -> None:
        self._queues: dict[_Rank, FairQueue] = {}
        """None is empty."""
        self._ranks: dict[Job, _Rank] = {}
        self._delay_times: dict[Job, float] = {}
        self.size = 0

    def __iter__(self) -> Iterator[Job]:
        return itertools.chain.from_iterable(self._queues[rank] for rank in sorted(self._queues))

    def append(self, job: Job) -> None:
        policy = _policy_of(job)
        self._admit(job, (policy.level, False)).append(job)
        if policy.delays:
            self._delay_times[job] = monotonic() + policy.timeout

    def put_back(self, job: Job) -> None:
        """Make it the next of its level."""
        self._admit(job, (_policy_of(job).level, False)).put_back(job)

    def pop(self) -> Job:
        now = monotonic()
        for late in [job for job, time in self._delay_times.items() if time <= now]:
            self.drop(late)
            self._admit(late, (_policy_of(late).level, True)).append(late)
        self.take(job := next(iter(self)))
        return job

    def take(self, job: Job) -> None:
        self._release(job).take(job)

    def drop(self, job: Job) -> None:
        self._release(job).drop(job)

    def victim(self, newcomer: Job, depth: int) -> Job | None:
        """The newcomer if its level is full, or else a job of the last level if the whole queue is."""
        policy = _policy_of(newcomer)
        of_its_level = (self._queues.get((policy.level, is_delayed)) for is_delayed in (False, True))
        if sum(queue.size for queue in of_its_level if queue) > policy.max_size:
            return newcomer
        if self.size <= depth:
            return None
        last = self._queues[rank := max(self._queues)]
        return last.victim(newcomer if self._ranks[newcomer] == rank else list(last)[-1], 0)

    def _admit(self, job: Job, rank: _Rank) -> FairQueue:
        """The queue that it must be added to."""
        self._ranks[job] = rank
        self.size += 1
        return self._queues.setdefault(rank, FairQueue())

    def _release(self, job: Job) -> FairQueue:
        """The queue that it must be removed from."""
        rank = self._ranks.pop(job)
        self._delay_times.pop(job, None)
        self.size -= 1
        return self._queues.pop(rank) if self._queues[rank].size == 1 else self._queues[rank]


def _policy_of(job: Job) -> QueuePolicy:
    return job.request.queue_policy or _NO_POLICY
