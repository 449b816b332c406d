"""A request that has to wait for slow work, such as compiling, releases its run slot meanwhile."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import clinfer
from clinfer.descriptions import NetworkOptions
from clinfer_server.runtime import Engine, Settings
from tests.runtime.models import parse
from tests.runtime.test_scheduling import busy, counts
from tests.servers import wait_until

BRANCHES = parse(
    """g (float[N, 2] x, bool keep) => (float[N, 2] y) {
        n = Cast<to = 7>(keep); square = Mul(n, n); taken = Cast<to = 9>(square)
        y = If(taken) <
            then_branch = a () => (float[N, 2] p) { p = Abs(x) },
            else_branch = b () => (float[N, 2] q) { q = Neg(x) }>
    }"""
)
"""Warm-up takes only one branch, since the condition is computed."""
KNOWN = {"x": np.float32([[1, -2]]), "keep": np.array(True)}
NEW = {"x": np.float32([[1, -2]]), "keep": np.array(False)}


@pytest.fixture
def engine():
    with closing(Engine(Settings(backends=("opencl",), queue_depth=2))) as engine:
        engine.load("n", BRANCHES, NetworkOptions(max_batch=4))
        yield engine


def compiler_of(engine):
    """The lock that a request needs to compile. Whoever holds it stands for a long compile."""
    return engine._networks["n"]._pipeline.stages[0].executable._compiling[False]


def test_others_are_served_and_those_that_wait_are_bounded(engine):
    scheduler = engine._networks["n"].scheduler
    with ThreadPoolExecutor(2) as pool, compiler_of(engine):
        waiting = [pool.submit(engine.enqueue, "n", NEW) for _ in range(2)]
        wait_until(lambda: (scheduler.queued, scheduler.running) == (2, 0))
        with pytest.raises(clinfer.ResourceExhaustedError, match="2 requests are waiting for the compiler"):
            engine.enqueue("n", NEW)
        assert engine.enqueue("n", KNOWN)["y"].tolist() == [[1, 2]]
    assert [future.result()["y"].tolist() for future in waiting] == [[[-1, 2]]] * 2
    assert (scheduler.queued, scheduler.running) == (0, 0)


def test_a_deadline_or_a_cancellation_ends_the_wait(engine):
    scheduler = engine._networks["n"].scheduler
    with compiler_of(engine):
        with pytest.raises(clinfer.DeadlineExceededError, match="compiler"):
            engine.enqueue("n", NEW, deadline=time.monotonic() + 0.2)
        with pytest.raises(clinfer.CancelledError):
            engine.enqueue("n", NEW, cancelled=lambda: scheduler.queued == 1)
    assert (scheduler.queued, scheduler.running) == (0, 0)
    assert not any(engine.statistics().networks[0].workloads.values())


def test_a_batch_never_waits_and_is_compiled_in_the_background(engine):
    def release_when_all_wait():
        wait_until(lambda: engine.statistics().specialising and not counts(engine).running)
        served.append(engine.enqueue("n", KNOWN)["y"].tolist())
        compiler.release()

    served, compiler = [], compiler_of(engine)
    compiler.acquire()
    with busy(engine) as queue:
        futures = [queue(NEW), queue(NEW)]
        threading.Thread(target=release_when_all_wait).start()
    assert (served, counts(engine).batches) == ([[[1, 2]]], 0)
    wait_until(lambda: not engine.statistics().specialising)
    with busy(engine) as queue:
        futures += [queue(NEW), queue(NEW)]
    assert [future.result()["y"].tolist() for future in futures] == [[[-1, 2]]] * 4
    assert counts(engine).batches == 1


def test_unloading_waits_for_a_request_that_is_compiling(engine):
    scheduler, unloading = engine._networks["n"].scheduler, threading.Thread(target=engine.unload, args=["n"])
    with ThreadPoolExecutor(1) as pool, compiler_of(engine):
        future = pool.submit(engine.enqueue, "n", NEW)
        wait_until(lambda: scheduler.queued == 1)
        unloading.start()
        wait_until(lambda: not engine.networks())
        unloading.join(0.1)
        assert unloading.is_alive()
    unloading.join()
    assert future.result()["y"].tolist() == [[-1, 2]]
