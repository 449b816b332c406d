"""The choice of a batch, on devices whose run times are known."""

from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clinfer_server.runtime.batching.policy import MAX_ELEMENTS, BatchPolicy, Block, padded_size
from clinfer_server.runtime.request import Request
from clinfer_server.runtime.scheduling import shared_clock
from clinfer_server.runtime.scheduling.fair_queue import FairQueue
from clinfer_server.runtime.scheduling.job import Job


def blocks_of(widths):
    return [Block("kind", 1, width) for width in widths]


def serve(policy, widths, alone, joined=None, rounds=200):
    """Empties the same queue again and again. Counts the batches' widths in the second half of the rounds."""
    seen = Counter()
    for turn in range(rounds):
        waiting = blocks_of(widths)
        while waiting:
            chosen = policy.choose(waiting, len(waiting))
            batch = [waiting[index] for index in chosen]
            waiting = [block for index, block in enumerate(waiting) if index not in chosen]
            size = padded_size(batch)
            times, seconds = (policy.joined, joined or alone) if batch[1:] else (policy.alone, alone)
            times.add(size, seconds(size))
            seen[tuple(block.width for block in batch)] += turn >= rounds // 2
    return seen


def test_where_launches_dominate_everything_is_joined():
    widths = (8, 250, 30, 120, 64, 200)
    assert serve(BatchPolicy(None), widths, lambda size: 1e-3 + size * 1e-7)[widths] > 95


def test_where_padding_costs_more_than_a_run_like_lengths_are_joined():
    seen = serve(BatchPolicy(None), (8, 250, 9, 248, 10, 8), lambda size: 1e-3 + size * 2e-5)
    assert seen[8, 9, 10, 8] > 90 < seen[250, 248]


@pytest.mark.parametrize(("max_rows", "joined"), [(None, False), (8, True)])
def test_a_batch_that_gains_nothing_is_run_only_if_it_was_asked_for(max_rows, joined):
    seen = serve(BatchPolicy(max_rows), [100] * 4, lambda size: size * 1e-5, lambda size: size * 1.1e-5)
    assert (seen[100,] < 50) == joined


def test_a_verdict_follows_the_times_when_they_change():
    policy, widths = BatchPolicy(None), (100, 100)
    assert serve(policy, widths, lambda _: 1e-3, lambda _: 3e-3)[widths] < 5
    assert serve(policy, widths, lambda _: 1e-3, lambda _: 1e-3, rounds=1100)[widths] > 530


def test_a_batch_does_not_hold_the_others_up_for_long():
    seen = +serve(BatchPolicy(None), [100] * 40, lambda size: 5e-3 + size * 1e-4, rounds=20)
    assert 1 < max(map(len, seen)) <= 5


@given(
    st.lists(st.builds(Block, st.just(0), st.integers(1, 9), st.integers(1, MAX_ELEMENTS)), min_size=1),
    st.lists(st.tuples(st.integers(1, MAX_ELEMENTS), st.floats(1e-6, 10), st.booleans())),
    st.sampled_from([None, 2, 16]),
    st.integers(1, 20),
)
def test_a_batch_keeps_its_limits_whatever_was_measured(blocks, samples, max_rows, most):
    policy = BatchPolicy(max_rows)
    for size, seconds, is_joined in [*samples, (padded_size(blocks[:1]), 1e-3, False)] * 4:
        (policy.joined if is_joined else policy.alone).add(size, seconds)
    chosen = policy.choose(blocks, most)
    assert chosen[0] == 0
    assert chosen == sorted(set(chosen))
    assert len(chosen) <= most
    if chosen[1:]:
        assert sum(blocks[index].rows for index in chosen) <= policy.max_rows
        assert padded_size([blocks[index] for index in chosen]) <= MAX_ELEMENTS


@given(st.lists(st.integers(0, 4)))
def test_no_caller_is_served_twice_while_another_waits(callers):
    queue = FairQueue()
    jobs = [Job(Request({}, {}), None, None, caller) for caller in callers]
    for job in jobs:
        queue.append(job)
    foreseen = list(queue)
    order = [queue.pop() for _ in jobs]
    assert (order, queue.size) == (foreseen, 0)
    turns = [callers[: jobs.index(job)].count(job.caller) for job in order]
    assert turns == sorted(turns)


def test_runs_that_overlap_share_the_time(monkeypatch):
    clock, time = shared_clock.SharedClock(), SimpleNamespace(now=0)
    monkeypatch.setattr(shared_clock, "monotonic", lambda: time.now)
    readings = []
    for time.now, step, run in [(1, "begin", "a"), (3, "begin", "b"), (7, "end", "a"), (8, "end", "b")]:
        getattr(clock, step)(run, time.now)
        readings.append(clock.now())
    a_began, b_began, a_ended, b_ended = readings
    assert (a_ended - a_began, b_ended - b_began) == (2 + 4 / 2, 4 / 2 + 1)
