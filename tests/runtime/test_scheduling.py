"""Queues and batches. Each test holds the network's slots, so that requests wait for as long as it likes."""

import mmap
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clinfer
from clinfer.descriptions import NetworkOptions
from clinfer_server.runtime import Call, Engine, Settings, slice_over
from clinfer_server.runtime.profiling.counters import Counters
from clinfer_server.runtime.request import Request, Stack
from clinfer_server.runtime.scheduling.job import Job
from clinfer_server.runtime.scheduling.scheduler import Scheduler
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
        scheduler._slots = 1  # a discrete GPU's two would each take half of the requests
        pool.submit(scheduler.run, Request({}, {}, counted=False), lambda _: done.wait(60))
        wait_until(lambda: scheduler.running)
        try:
            yield queue
        finally:
            done.set()
    wait_until(lambda: (scheduler.running, scheduler.queued) == (0, 0))


@contextmanager
def no_new_threads():
    """No system has room for such a stack."""
    usual = threading.stack_size(1 << 60)
    try:
        yield
    finally:
        threading.stack_size(usual)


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


def test_ctrl_c_takes_a_request_out_of_the_queue(engine):
    def interrupt():
        wait_until(lambda: scheduler.queued and sys._current_frames()[main].f_code.co_name == "result")
        signal.pthread_kill(main, signal.SIGINT)

    engine.load("n", scale().to_onnx())
    scheduler, main = engine._networks["n"].scheduler, threading.get_ident()
    result = np.zeros((1, 1), "float32")
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with busy(engine):
            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                engine.enqueue("n", ONE, {"y": slice_over(result)})
            assert not scheduler.queued
    finally:
        signal.signal(signal.SIGINT, usual)
    assert result == 0


@pytest.mark.parametrize("share_memory", [False, True])
def test_the_queue_is_served_when_no_thread_can_start(engine, share_memory):
    engine.load("n", scale().to_onnx(), NetworkOptions(max_batch=0))
    answers, outputs = [], {"y": slice_over(np.zeros((1, 1), "float32"))} if share_memory else None
    with no_new_threads():
        slot = engine.submit(Call("n", ONE), answers.append)
        for _ in range(3):
            engine.submit(Call("n", ONE, outputs, time.monotonic() + 600), answers.append)
        slot.run_once()
        wait_until(lambda: len(answers) == 4)
    assert [answer["y"].item() for answer in answers] == [2] * 4


def test_a_thread_keeps_nothing_of_the_batch_that_it_ran(engine):
    engine.load("n", scale().to_onnx(), NetworkOptions(max_batch=4))
    x = ONE["x"].copy()
    kept = weakref.ref(x)
    slot = engine.submit(Call("n", ONE), id)
    engine.submit(Call("n", {"x": x}), id)
    assert slot.run() is None
    del x
    assert (counts(engine).batches, kept()) == (1, None)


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
    text = "g (float[N, C, T] x) => (y) <float two = {2}> { y = Mul(x, two) }"
    engine.load("n", parse(text), NetworkOptions(max_batch=4))
    shapes = [(1, 2, 5), (1, 3, 5), (3, 2, 5), (1, 2, 5)]
    arrays = [np.full(shape, n, "float32") for n, shape in enumerate(shapes, 1)]
    result = np.zeros((3, 2, 5), "float32")
    with busy(engine) as queue:
        futures = [queue({"x": arrays[0]}), queue({"x": arrays[1]})]
        futures += [queue({"x": slice_over(arrays[2])}, {"y": slice_over(result)}), queue({"x": arrays[3]})]
    for array, future in zip(arrays, futures, strict=True):
        assert_array_equal(future.result()["y"], array * 2, strict=True)
    assert_array_equal(result, arrays[2] * 2)
    assert futures[0].result()["y"].base is None
    # The second differs in a size that is not the length, and the fourth would be a fifth row.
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


def test_batching_needs_no_setting(engine):
    """Lone runs are measured first, and then a batch is tried."""
    engine.load("n", scale().to_onnx())
    for _ in range(100):
        with busy(engine) as queue:
            futures = [queue({"x": ONE["x"] * n}) for n in range(4)]
        assert [future.result()["y"].item() for future in futures] == [0, 2, 4, 6]
        if counts(engine).batches:
            return
    pytest.fail("no batch was tried")


def test_two_slots_share_the_jobs_evenly_and_the_second_waits_for_a_whole_share():
    started, release, answered = [], threading.Semaphore(0), []

    class Everyone:
        def is_backing_off(self, now, waiting):
            return False

        def choose(self, first, waiting, most):
            return list(waiting)[: most - 1]

        def run(self, jobs):
            started.append(len(jobs))
            release.acquire(timeout=60)
            return [{} for _ in jobs]

    def submit(count):
        return [scheduler.submit(Job(Request({}, {}), None, answered.append)) for _ in range(count)]

    with ThreadPoolExecutor(4) as pool:
        scheduler = Scheduler(2, 8, Counters(), pool, pool, Everyone())
        for count, slot in enumerate(filter(None, submit(6)), 1):
            slot.hand_off()
            wait_until(lambda: started == [3] * count)  # noqa: B023
        release.release()
        wait_until(lambda: len(answered) == 3)
        assert (submit(2), scheduler.queued, scheduler.running) == ([None] * 2, 2, 1)
        submit(1)
        wait_until(lambda: started == [3, 3, 3])
        release.release(2)
    assert answered == [{}] * 9


def submitted(engine, order, caller, x=ONE["x"]):
    def done(outcome):
        order.append((caller, type(outcome)))

    assert engine.submit(Call("n", {"x": x}, caller=caller), done) is None


def test_callers_take_turns_and_a_flood_loses_only_its_own_requests(engine):
    engine.load("n", scale().to_onnx(), NetworkOptions(max_batch=0))
    order, refused = [], ("flood", clinfer.ResourceExhaustedError)
    with busy(engine):
        threads = threading.active_count()
        for caller in ["flood"] * 5 + ["bystander"]:
            submitted(engine, order, caller)
        assert order == [refused] * 2
        assert threading.active_count() <= threads + 1  # which looks for expired requests
    wait_until(lambda: len(order) == 6)
    if engine._networks["n"].scheduler._slots == 1:
        assert [caller for caller, _ in order[2:]] == ["flood", "bystander", "flood", "flood"]
    assert ("bystander", dict) in order


def test_the_bytes_in_flight_have_a_total_that_no_caller_can_fill():
    x, order = np.ones((1, 2500), "float32"), []
    with closing(Engine(Settings(backends=("cpu",), max_request_bytes=6 * x.nbytes))) as engine:
        engine.load("n", scale().to_onnx())
        with busy(engine):
            for caller in ["flood"] * 4 + list("abcd"):
                submitted(engine, order, caller, x)
            assert order == [(caller, clinfer.ResourceExhaustedError) for caller in ("flood", "d")]
            assert engine.statistics().request_bytes == 6 * x.nbytes
        wait_until(lambda: len(order) == 8)
        assert engine.statistics().request_bytes == 0
        assert engine.enqueue("n", {"x": x.repeat(9, 0)})["y"].shape == (9, 2500)


def test_a_loop_takes_the_turns_of_its_own_request(engine):
    engine.load("n", ROW_LOOP, NetworkOptions(max_batch=4))
    with busy(engine) as queue:
        endless = queue({"x": np.float32([[1e15]])}, deadline=time.monotonic() + 1)
        brief = queue({"x": np.float32([[2]])})
    assert isinstance(endless.exception(), clinfer.DeadlineExceededError)
    assert brief.result()["y"].tolist() == [[4]]
    assert not counts(engine).batches


@pytest.mark.parametrize("max_batch", [0, 1])
def test_batching_can_be_turned_off(engine, max_batch):
    engine.load("n", scale().to_onnx(), NetworkOptions(max_batch=max_batch))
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


@pytest.mark.parametrize("max_batch", [None, 0, 8])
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
