"""A round-robin queue with longest-queue drop: callers take turns, and a flood loses only its own jobs."""

import itertools
from collections import deque
from collections.abc import Hashable, Iterator

from clinfer_server.runtime.scheduling.job import Job


class FairQueue:
    """Not thread-safe."""

    def __init__(self) -> None:
        self._by_caller: dict[Hashable, deque[Job]] = {}
        """The caller whose turn is next comes first."""
        self.size = 0

    def __iter__(self) -> Iterator[Job]:
        """In the order that `pop` would give them."""
        return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*self._by_caller.values())))

    def append(self, job: Job) -> None:
        if jobs := self._by_caller.get(job.caller):
            jobs.append(job)
        else:
            self._by_caller[job.caller] = deque((job,))
        self.size += 1

    def put_back(self, job: Job) -> None:
        """Make it the next."""
        jobs = self._by_caller.pop(job.caller, deque())
        jobs.appendleft(job)
        self._by_caller = {job.caller: jobs, **self._by_caller}
        self.size += 1

    def pop(self) -> Job:
        job = next(iter(self._by_caller.values()))[0]
        self.take(job)
        return job

    def take(self, job: Job) -> None:
        """Remove a job, which uses up its caller's turn."""
        jobs = self._by_caller.pop(job.caller)
        jobs.remove(job)
        if jobs:
            self._by_caller[job.caller] = jobs
        self.size -= 1

    def drop(self, job: Job) -> None:
        """Remove a job, and leave the turns as they are."""
        jobs = self._by_caller[job.caller]
        jobs.remove(job)
        if not jobs:
            del self._by_caller[job.caller]
        self.size -= 1

    def victim(self, newcomer: Job, depth: int) -> Job | None:
        """The job to drop beyond that depth: the last of the caller that has most, or else the newcomer."""
        if self.size <= depth:
            return None
        longest = max(self._by_caller.values(), key=len)
        return longest[-1] if len(longest) > len(self._by_caller.get(newcomer.caller, ())) else newcomer
