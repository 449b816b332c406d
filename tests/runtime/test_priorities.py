"""Queue policies, on a scheduler whose one slot is held."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import clinfer
from clinfer_server.runtime.profiling.counters import Counters
from clinfer_server.runtime.queue_policy import QueuePolicy
from clinfer_server.runtime.request import Request
from clinfer_server.runtime.scheduling.job import Job
from clinfer_server.runtime.scheduling.priority_queue import PriorityQueue
from clinfer_server.runtime.scheduling.scheduler import Scheduler
from tests.servers import wait_until


def job(policy, done=None, caller=None):
    return Job(Request({}, {}, queue_policy=policy), lambda _: {}, done, caller)


class Busy:
    """Jobs wait until `release`."""

    def __init__(self, threads):
        self.outcomes = {}
        self.scheduler = Scheduler(1, 4, Counters(), threads, threads, None)
        self.scheduler.use_priorities()
        self.slot = self.scheduler.submit(job(None, lambda _: None))

    def submit(self, **policies):
        for name, policy in policies.items():
            self.scheduler.submit(job(policy, lambda outcome, n=name: self.outcomes.update({n: outcome})))

    def release(self):
        """The names of those that ran, in order."""
        while self.slot:
            self.slot = self.slot.run()
        return "".join(name for name, outcome in self.outcomes.items() if outcome == {})


@pytest.fixture
def busy():
    with ThreadPoolExecutor(1) as threads:
        yield (made := Busy(threads))
        made.release()


def test_lower_levels_run_first_and_push_out_the_last(busy):
    busy.submit(a=QueuePolicy(1), b=QueuePolicy(1), c=None, d=QueuePolicy(0), e=QueuePolicy(-1))
    assert busy.release() == "ecda"
    assert isinstance(busy.outcomes["b"], clinfer.ResourceExhaustedError)


def test_a_full_level_refuses_only_its_own(busy):
    one = QueuePolicy(-1, max_size=1)
    busy.submit(a=None, b=one, c=one, d=None)
    assert busy.release() == "bad"
    assert isinstance(busy.outcomes["c"], clinfer.ResourceExhaustedError)


def test_a_timeout_refuses_or_delays(busy):
    late = QueuePolicy(timeout=1e-6)
    busy.submit(
        a=late._replace(delays=True), b=late, c=QueuePolicy(timeout=60, delays=True), d=QueuePolicy(1)
    )
    assert isinstance(wait_until(lambda: busy.outcomes.get("b")), clinfer.DeadlineExceededError)
    assert busy.release() == "cad"


@given(st.lists(st.tuples(st.integers(-1, 1), st.integers(0, 2)) | st.none(), max_size=30))
def test_a_pop_gives_the_oldest_of_a_caller_at_the_lowest_level(steps):
    queue, waiting = PriorityQueue(), {}
    for step in steps:
        if step:
            queue.append(added := job(QueuePolicy(step[0]), caller=step[1]))
            waiting[added] = step
        elif waiting:
            first, popped = next(iter(queue)), queue.pop()
            assert waiting[popped][0] == min(waiting.values())[0]
            assert first is popped is next(each for each in waiting if waiting[each] == waiting[popped])
            del waiting[popped]
        assert queue.size == len(waiting) == len(list(queue))
