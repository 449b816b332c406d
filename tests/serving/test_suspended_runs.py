"""What goes on around a run that is suspended, or around one that never ends."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from clinfer.errors import ResourceExhaustedError
from clinfer_server import Runtime
from clinfer_server.backends.coroutines import Coroutines, suspend_until
from clinfer_server.runtime.state.cache_pool import Extent
from clinfer_server.serving.local import event_loop
from clinfer_server.thread_pool import ThreadPool
from tests.onnx_text import parse
from tests.opencl.harness import noise
from tests.servers import wait_until
from tests.state.models import doubler
from tests.tiny_llama import tiny_llama

LIMIT = 8 << 20


@pytest.fixture
def runtime():
    with Runtime(max_device_bytes=LIMIT) as runtime:
        yield runtime


def finish(coroutines, result=None):
    while step := coroutines.next_step(only_ready=False):
        result = step() or result
    return result


def with_spare_memory(runtime):
    network, x = runtime.load_network(doubler(), name="doubler"), noise(256, 1024)
    network.run({"x": x[:1]})
    network.run({"x": x})
    return network, x


def test_making_room_does_not_wait_for_ever_for_a_coroutine(runtime):
    """The pool's lock is held meanwhile, and the coroutine's thread takes that to close a sequence."""
    runtime.load_network(tiny_llama(), name="llama", state="auto")
    pool = runtime._engine.find("llama").stepper.pool
    (network, x), coroutines = with_spare_memory(runtime), Coroutines()
    coroutines.start(lambda: network.run({"x": x}))
    with ThreadPoolExecutor(1) as thread:
        try:
            growing = thread.submit(pool.reserve, Extent(), LIMIT // pool._entry_bytes)
            assert isinstance(growing.exception(timeout=10), ResourceExhaustedError)
        finally:
            np.testing.assert_array_equal(finish(coroutines)["y"], 2 * x)


def test_a_coroutine_leaves_it_to_a_thread_to_make_room_for_a_kept_output(runtime):
    same = runtime.load_network(parse("g (float[N] x) => (float[N] x) {}").SerializeToString(), name="same")
    x, coroutines = noise(1 << 20), Coroutines()

    def keep_too_much():
        with pytest.raises(ResourceExhaustedError, match="device memory"):
            [same.run({"x": x}, keep=["x"]) for _ in range(3)]
        return "refused"

    assert finish(coroutines, coroutines.start(keep_too_much)) == "refused"


def test_a_coroutine_is_suspended_until_an_execution_context_is_free(runtime):
    (network, x), coroutines = with_spare_memory(runtime), Coroutines()
    executable = runtime._engine.find("doubler")._pipeline.stages[0].executable
    permits = [executable.pool._permits.get() for _ in range(executable.concurrency)]
    giving_back = threading.Timer(5, lambda: list(map(executable.pool._permits.put, permits)))
    giving_back.start()
    assert coroutines.start(lambda: network.run({"x": x})) is None
    giving_back.cancel()
    assert coroutines.next_step() is None
    giving_back.function()
    np.testing.assert_array_equal(finish(coroutines)["y"], 2 * x)


def task(run):
    return SimpleNamespace(run=run, expected_seconds=0, can_suspend=True)


def new_loop():
    return event_loop.EventLoop(ThreadPool(), lambda: True)


def test_a_run_that_hangs_is_not_polled_without_a_pause():
    loop, ended, polls = new_loop(), threading.Event(), []
    loop.post(task(lambda: suspend_until(lambda: polls.append(time.monotonic()) or ended.is_set())))
    try:
        wait_until(lambda: polls and polls[-1] > polls[0] + 0.4)
    finally:
        ended.set()
    assert sum(polls[0] + 0.2 < each < polls[0] + 0.4 for each in polls) < 1000


def test_tasks_that_never_suspend_do_not_starve_a_coroutine(monkeypatch):
    monkeypatch.setattr(event_loop, "_STALL_SECONDS", 60)
    loop, ended, stop = new_loop(), threading.Event(), threading.Event()
    failing = task(lambda: None if stop.is_set() else failing)

    def run():
        loop.post(failing)
        suspend_until(lambda: True)
        ended.set()

    loop.post(task(run))
    try:
        assert ended.wait(5)
    finally:
        stop.set()


def test_a_leader_that_steps_down_keeps_no_task_behind_its_coroutines():
    loop, followed, taken_over = new_loop(), threading.Event(), threading.Event()

    def long_loop():
        loop.post(task(stalling))
        while not followed.is_set():
            suspend_until(followed.is_set)

    def stalling():
        descriptor = os.eventfd(1)
        loop.add(descriptor, lambda: loop.remove(descriptor) or os.close(descriptor) or taken_over.set())
        taken_over.wait(20)
        return task(followed.set)

    loop.post(task(long_loop))
    try:
        assert followed.wait(5)
    finally:
        followed.set()
