"""Queues and batches. Each test holds the network's slots, so that requests wait for as long as it likes."""

import mmap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clinfer
from clinfer.descriptions import NetworkOptions
from clinfer_server.runtime import Engine, Settings, slice_over
from clinfer_server.runtime.profiling.counters import Counters
from clinfer_server.runtime.request import Request, Stack
from clinfer_server.runtime.scheduler import Scheduler
from tests.runtime.models import LOOK_UP, ROW_LOOP, convolution, parse, scale
from tests.servers import wait_until

ONE = {"x": np.ones((1, 1), "float32")}


def counts(engine):
    return next(network for network in engine.statistics().networks if network.name == "n")


@contextmanager
def busy(engine):
    """Gives a function that puts a request in the queue of network "n", and returns its future."""
    scheduler, done = engine._networks["n"].scheduler, threading.Event()

    def queue(*arguments, **keywords):
        ahead = scheduler.queued
        future = pool.submit(engine.enqueue, "n", *arguments, **keywords)
        wait_until(lambda: scheduler.queued > ahead or future.done())
        return future

    with ThreadPoolExecutor(10) as pool:
        for _ in range(scheduler._slots):
            pool.submit(scheduler.submit, Request({}, {}), lambda _: done.wait(60))
        wait_until(lambda: scheduler.running == scheduler._slots)
        try:
            yield queue
        finally:
            done.set()
    assert (scheduler.running, scheduler.queued) == (0, 0)


def test_a_full_queue_refuses_and_other_networks_go_on(engine):
    for name in ("n", "other"):
        engine.load(name, scale().to_onnx())
    with busy(engine) as queue:
        admitted = [queue({"x": ONE["x"] * n}) for n in range(4)]
        with pytest.raises(clinfer.ResourceExhaustedError, match="4 requests are waiting"):
            engine.enqueue("n", ONE)
        assert engine.enqueue("other", ONE)["y"] == 2
    assert [future.result()["y"].item() for future in admitted] == [0, 2, 4, 6]


def test_expired_and_cancelled_requests_never_run(engine):
    engine.load("n", scale().to_onnx())
    with pytest.raises(clinfer.DeadlineExceededError):
        engine.enqueue("n", ONE, deadline=time.monotonic())
    early, late = threading.Event(), threading.Event()
    with busy(engine) as queue:
        futures = [queue(ONE, cancelled=early.is_set), queue(ONE, cancelled=late.is_set)]
        assert isinstance(
            queue(ONE, deadline=time.monotonic() + 0.05).exception(20), clinfer.DeadlineExceededError
        )
        early.set()
        futures[0].exception(20)
        late.set()
    assert all(isinstance(future.exception(), clinfer.CancelledError) for future in futures)
    assert not any(counts(engine).workloads.values())


def test_an_admitted_request_outlives_its_imports_and_its_network(engine):
    engine.load("n", scale().to_onnx())
    result = np.zeros((1, 1), "float32")
    x = engine.import_tensors("n", "input", {"x": slice_over(ONE["x"] * 4)})["x"].id
    y = engine.import_tensors("n", "output", {"y": slice_over(result)})["y"].id
    unloading = threading.Thread(target=engine.unload, args=["n"])
    with busy(engine) as queue:
        future = queue({"x": x}, {"y": y})
        engine.clear_imported([x])
        unloading.start()
        wait_until(lambda: not engine.networks())
    unloading.join()
    assert future.result()["y"] == result == 8


def test_waiting_requests_share_a_run(engine):
    engine.load("n", scale().to_onnx(), NetworkOptions(max_batch=4))
    arrays = [np.full(shape, n, "float32") for n, shape in enumerate([(1, 2), (1, 3), (3, 2), (1, 2)], 1)]
    result = np.zeros((3, 2), "float32")
    with busy(engine) as queue:
        futures = [queue({"x": arrays[0]}), queue({"x": arrays[1]})]
        futures += [queue({"x": slice_over(arrays[2])}, {"y": slice_over(result)}), queue({"x": arrays[3]})]
    for array, future in zip(arrays, futures, strict=True):
        assert_array_equal(future.result()["y"], array * 2, strict=True)
    assert_array_equal(result, arrays[2] * 2)
    assert futures[0].result()["y"].base is None
    # The second has other columns, and the fourth would be a fifth row.
    assert (counts(engine).batches, counts(engine).batched_requests) == (1, 2)
    assert counts(engine).workloads["cpu", "MultiplicationWorkload"] == 3


@pytest.mark.parametrize("backend", ["opencl", "cpu"])
def test_large_rows_are_gathered_from_where_they_lie(backend):
    arrays = [np.arange(rows * 20000, dtype="float32").reshape(rows, -1) + rows for rows in (2, 1, 3)]
    with closing(Engine(Settings(backends=(backend,)))) as engine:
        engine.load("n", scale().to_onnx(), NetworkOptions(max_batch=8))
        page_aligned = np.ndarray(arrays[1].shape, "float32", mmap.mmap(-1, arrays[1].nbytes))
        imported = engine.import_tensors("n", "input", {"x": slice_over(page_aligned)})["x"]
        assert imported.zero_copy == (backend == "opencl")
        for turn in range(2):
            arrays[1] = page_aligned[...] = arrays[1] + turn
            with busy(engine) as queue:
                futures = [queue({"x": x}) for x in (arrays[0], imported.id, slice_over(arrays[2]))]
            for array, future in zip(arrays, futures, strict=True):
                assert_array_equal(future.result()["y"], array * 2, strict=True)
        assert counts(engine).batches == 2


def test_a_second_run_waits_for_as_many_requests_as_the_last_batch_had():
    started, release = [], threading.Event()

    class Everyone:
        def choose(self, first, waiting):
            return list(range(len(waiting)))

        def run(self, requests):
            started.append(len(requests))
            release.wait(60)
            return [{} for _ in requests]

    scheduler, first_two = Scheduler(2, 8, Counters(), Everyone()), threading.Event()
    with ThreadPoolExecutor(8) as pool:

        def submit(count, run=None):
            return [pool.submit(scheduler.submit, Request({}, {}), run) for _ in range(count)]

        futures = submit(2, lambda _: first_two.wait(60))
        wait_until(lambda: scheduler.running == 2)
        futures += submit(3)
        wait_until(lambda: scheduler.queued == 3)
        first_two.set()
        wait_until(lambda: started == [3] and scheduler.running == 1)
        futures += submit(2)
        wait_until(lambda: scheduler.queued == 2)
        futures += submit(1)
        wait_until(lambda: started == [3, 3])
        release.set()
    assert not any(future.exception() for future in futures)


def test_a_loop_takes_the_turns_of_its_own_request(engine):
    engine.load("n", ROW_LOOP, NetworkOptions(max_batch=4))
    with busy(engine) as queue:
        endless = queue({"x": np.float32([[1e15]])}, deadline=time.monotonic() + 1)
        brief = queue({"x": np.float32([[2]])})
    assert isinstance(endless.exception(), clinfer.DeadlineExceededError)
    assert brief.result()["y"].tolist() == [[4]]
    assert not counts(engine).batches


def test_batching_is_off_unless_asked_for(engine):
    engine.load("n", scale().to_onnx())
    with busy(engine) as queue:
        queue(ONE), queue(ONE)
    assert counts(engine).workloads["cpu", "MultiplicationWorkload"] == 2


@pytest.mark.parametrize("bad", range(3))
@pytest.mark.parametrize("fault", ["index", "output"])
def test_one_bad_request_fails_alone(engine, bad, fault):
    engine.load("n", LOOK_UP, NetworkOptions(max_batch=8))
    requests = [({"index": np.int64([n])}, {}) for n in range(3)]
    if fault == "index":
        requests[bad][0]["index"][0] = 99
    else:
        requests[bad][1]["y"] = slice_over(np.zeros(2, "float32"))
    with busy(engine) as queue:
        futures = [queue(*request) for request in requests]
    assert isinstance(futures[bad].exception(), clinfer.InvalidArgumentError)
    for n in {0, 1, 2} - {bad}:
        assert futures[n].result()["y"].tolist() == [10 * (n + 1)]


def test_results_with_other_rows_are_not_split(engine):
    model = parse("g (float[N, 1] x) => (float[M, 1] y) { y = Concat<axis = 0>(x, x) }")
    engine.load("n", model, NetworkOptions(max_batch=8))
    with busy(engine) as queue:
        futures = [queue({"x": ONE["x"] * n}) for n in (1, 2)]
    assert [future.result()["y"].ravel().tolist() for future in futures] == [[1, 1], [2, 2]]


def test_rows_that_are_selected_by_value_are_never_batched(engine):
    """One caller's two detections and another's none would look like a row for each."""
    start = """g (float[N, 2] x) => (float[N, 2] y) <float zero = {0}, int64[2] pairs = {-1, 2}> {
        keep = Greater(x, zero); [pick] places = NonZero(keep); found = Transpose(places);"""
    detector = parse(start + "y = Cast<to = 1>(found) }")
    assert "node 'pick' (NonZero)" in engine.load("n", detector, NetworkOptions(max_batch=8)).unbatched_reason
    packing = """values = GatherND(x, found); count = Size(values); rows = Range(first, count, step);
        flat = Reshape(x, all); packed = ScatterElements(flat, rows, values); y = Reshape(packed, pairs) }"""
    constants = "<int64 first = {0}, int64 step = {1}, int64[1] all = {-1}, "
    packer = parse(start.replace("<", constants) + packing)
    assert "NonZero" in engine.load("n", packer, NetworkOptions(max_batch=8)).unbatched_reason
    masked_assignment = parse(
        start + "old = GatherND(x, found); new = Neg(old); y = ScatterND(x, found, new) }"
    )
    engine.load("n", masked_assignment, NetworkOptions(max_batch=8))
    with busy(engine) as queue:
        futures = [queue({"x": np.float32([row])}) for row in ([1, 2], [-3, -4])]
    assert [future.result()["y"].tolist() for future in futures] == [[[-1, -2]], [[-3, -4]]]


def test_a_batch_too_large_for_memory_runs_one_by_one(engine, monkeypatch):
    def fail(_):
        raise MemoryError

    engine.load("n", scale().to_onnx(), NetworkOptions(max_batch=8))
    monkeypatch.setattr(Stack, "array", property(fail))
    with busy(engine) as queue:
        futures = [queue({"x": ONE["x"] * n}) for n in (1, 2, 3)]
    assert [future.result()["y"].item() for future in futures] == [2, 4, 6]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("max_batch", [0, 8])
def test_a_loop_ends_with_its_caller(engine, backend, max_batch):
    engine.load("n", ROW_LOOP, NetworkOptions(backends=[backend], max_batch=max_batch))
    gone = threading.Event()
    with busy(engine) as queue:
        endless = queue({"x": ONE["x"] * 1e15}, cancelled=gone.is_set)
        other = queue(ONE)
        threading.Timer(0.5, gone.set).start()
    assert isinstance(endless.exception(), clinfer.CancelledError)
    assert other.result()["y"].item() == 2


def test_batching_needs_an_open_axis(engine):
    info = engine.load("n", convolution().to_onnx(), NetworkOptions(max_batch=8))
    assert info.unbatched_reason == "no input has an open axis to join requests along"


@pytest.mark.parametrize("max_batch", [0, 8])
def test_sixteen_threads_get_their_own_answers(runtime, max_batch):
    network = runtime.load_network(scale(), name="threads", max_batch=max_batch)

    def work(thread):
        with network.bind({"x": (1, 64)}) as io:
            for step in range(20):
                io.inputs["x"][...] = value = thread * 100 + step
                results = io.run() if step % 2 else network.run({"x": io.inputs["x"].copy()})
                assert (results["y"] == 2 * value).all()

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))
