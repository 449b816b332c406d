"""A network's batcher: it asks the policy which jobs to join, runs them, and tells the policy the time."""

import itertools
from collections.abc import Sequence
from time import monotonic
from typing import cast

from clinfer.runtime_api import Outputs
from clinfer_server.backends.run_slot import WouldWaitError
from clinfer_server.runtime.batching.joining import Joiner
from clinfer_server.runtime.batching.policy import BatchPolicy, Block, padded_size
from clinfer_server.runtime.scheduling.fair_queue import FairQueue
from clinfer_server.runtime.scheduling.job import Job, Outcome
from clinfer_server.runtime.scheduling.shared_clock import clock

_MOST_CONSIDERED = 4
"""Waiting jobs for each row of a full batch, which bounds the work of a choice."""
_MOST_OVERHEAD = 0.03
"""The share of its time that a network spends on choices that join nothing. It matters if runs are short."""
_LONGEST_BACK_OFF_SECONDS = 0.002
_SCHEDULING_SECONDS = 10e-6
"""What a run costs the host outside the part that is timed here."""


class Batcher:
    def __init__(self, joiner: Joiner, max_rows: int | None) -> None:
        self._joiner = joiner
        self._policy = BatchPolicy(max_rows)
        self._may_back_off = max_rows is None
        self._back_off_until, self._too_few = 0.0, 0
        """After a choice that joined nothing: the time of the next, unless twice as many jobs wait."""

    def is_backing_off(self, now: float, waiting: int) -> bool:
        return now < self._back_off_until and waiting < 2 * self._too_few

    def choose(self, first: Job, waiting: FairQueue, most: int) -> list[Job]:
        """The waiting jobs to run with `first`, in a batch of `most` jobs or fewer."""
        began = monotonic()
        if not (block := self._block_of(first)):
            return []
        jobs, blocks = [first], [block]
        for job in itertools.islice(waiting, _MOST_CONSIDERED * self._policy.max_rows):
            if (other := self._block_of(job)) and other.kind == block.kind:
                jobs.append(job)
                blocks.append(other)
        followers = [jobs[index] for index in self._policy.choose(blocks, most)[1:]] if jobs[1:] else []
        if self._may_back_off and not followers and self._policy.alone.points:
            self._too_few = waiting.size
            self._back_off_until = began + min(
                (monotonic() - began) / _MOST_OVERHEAD, _LONGEST_BACK_OFF_SECONDS
            )
        return followers

    def run(self, jobs: Sequence[Job]) -> Sequence[Outcome] | None:
        """None if each has to run alone, which also finds the one at fault."""
        blocks, began = [cast(Block, job.block) for job in jobs], clock.now()
        try:
            outcomes = self._joiner.run([job.request for job in jobs], blocks)
        except WouldWaitError:
            return None
        seconds = _seconds_since(began) + (0 if outcomes else self._policy.seconds_alone(blocks))
        self._policy.joined.add(padded_size(blocks), seconds)
        return outcomes

    def run_alone(self, job: Job) -> Outputs:
        began = clock.now()
        outputs = job.run(job.request)
        if block := job.block:
            self._policy.alone.add(block.rows * block.width, _seconds_since(began))
        return outputs

    def _block_of(self, job: Job) -> Block | None:
        if job.alone:
            return None
        job.block = job.block or self._joiner.block_of(job.request)
        return job.block


def _seconds_since(began: float) -> float:
    return max(clock.now() - began, 0) + _SCHEDULING_SECONDS
