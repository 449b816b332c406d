"""The order of requests that share memory. Each test holds a run slot, so nothing is left to timing."""

import math
import mmap
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clinfer
from clinfer.descriptions import NetworkOptions
from clinfer_server.runtime import Engine, RegionSlice, Registration, Settings, slice_over
from clinfer_server.runtime.memory.leases import Footprint, Leases
from clinfer_server.runtime.request import Request
from tests.runtime.models import scale
from tests.runtime.test_scheduling import ONE, busy, counts
from tests.servers import wait_until


@pytest.fixture(scope="module")
def engine():
    with closing(Engine(Settings(backends=("opencl",)))) as engine:
        engine.load("n", scale().to_onnx(), NetworkOptions(max_batch=4))
        engine.load("other", scale(3).to_onnx())
        yield engine


def aligned(value=0):
    array = np.ndarray((1, 1), "float32", mmap.mmap(-1, 4))
    array[...] = value
    return array


def imported(engine, network, array, direction="output"):
    name = {"input": "x", "output": "y"}[direction]
    return {name: engine.import_tensors(network, direction, {name: slice_over(array)})[name].id}


def queued_for_other(engine):
    return next(network.queued for network in engine.statistics().networks if network.name == "other")


def leaving_during_the_run(array):
    """A caller that is there until the run has changed the array."""
    before, gone = array.item(), threading.Event()

    def has_gone():
        if array.item() != before:
            gone.set()
        return gone.is_set()

    return has_gone


ranges = st.tuples(st.integers(0, 12), st.integers(0, 4)).map(lambda pair: range(pair[0], sum(pair)))


@settings(max_examples=200)
@given(ranges, ranges, ranges, ranges)
def test_a_request_waits_exactly_if_an_earlier_one_writes_its_bytes(reads, writes, later_reads, later_writes):
    memory, leases = np.zeros(16, "uint8"), Leases(8)

    def take(network, source, target):
        x, y = (slice_over(memory[part.start : part.stop]).as_view() for part in (source, target))
        request = Request({"x": x}, {"y": y})
        return leases.take(Footprint(network, request), request)

    first = take("first", reads, writes)
    later = take("later", later_reads, later_writes)
    assert list(later.ahead) == [first] * bool(set(writes) & {*later_reads, *later_writes})
    leases.release(later)
    assert not leases.waiting("later")


def test_writers_go_in_order_across_networks(engine):
    result = aligned()
    first, later = imported(engine, "n", result), imported(engine, "other", result)
    with ThreadPoolExecutor(1) as thread:
        with busy(engine) as queue:
            queue(ONE, first)
            with pytest.raises(clinfer.DeadlineExceededError, match="earlier request"):
                engine.enqueue("other", ONE, later, time.monotonic() + 0.01)
            future = thread.submit(engine.enqueue, "other", ONE, later)
            wait_until(lambda: queued_for_other(engine))
            assert engine.enqueue("other", ONE, imported(engine, "other", aligned()))["y"] == 3
        future.result()
    assert result == 3


def test_writers_go_in_order_within_a_network(engine):
    outs = imported(engine, "n", aligned())
    with busy(engine) as queue:
        queue(ONE, outs)
        with pytest.raises(clinfer.DeadlineExceededError, match="earlier request"):
            engine.enqueue("n", ONE, outs, time.monotonic() + 0.05)


def test_tritons_requests_with_one_output_share_a_batch_unless_one_can_time_out(engine):
    region = replace(
        slice_over(aligned()).region, registration=Registration("y", None, allows_overtaking=True)
    )
    outs, before = {"y": RegionSlice(region, 0, np.dtype("float32"), None, 4)}, counts(engine).batches
    with busy(engine) as queue:
        for deadline in (math.inf, math.inf, time.monotonic() + 1000):
            queue(ONE, outs, deadline)
        with pytest.raises(clinfer.DeadlineExceededError, match="earlier request"):
            engine.enqueue("n", ONE, outs, time.monotonic() + 0.05)
    assert counts(engine).batches == before + 1


def test_clearing_waits_for_a_writer_even_if_the_id_was_cleared_before(engine):
    result = aligned()
    outs = imported(engine, "n", result)
    with ThreadPoolExecutor(1) as thread, busy(engine) as queue:
        queue(ONE, outs)
        engine.clear_imported(outs.values(), wait=False)
        clearing = thread.submit(engine.clear_imported, outs.values())
        assert not wait([clearing], 0.05).done
    assert isinstance(clearing.exception(), clinfer.NotFoundError)
    assert result == 2


def test_a_request_that_found_its_import_just_before_it_was_cleared_never_runs(engine):
    result = aligned()
    outs = imported(engine, "n", result)

    class Outputs(dict):
        def items(self):
            yield from outs.items()
            engine.clear_imported(outs.values())

    with pytest.raises(clinfer.NotFoundError, match="cleared"):
        engine.enqueue("n", ONE, Outputs(outs))
    assert result == 0


def test_a_request_whose_caller_has_gone_never_starts(engine):
    result = aligned(9)
    with pytest.raises(clinfer.CancelledError):
        engine.enqueue("n", ONE, imported(engine, "n", result), cancelled=lambda: True)
    assert result == 9


def test_a_run_that_outlives_its_caller_leaves_zeros(engine):
    result = aligned()
    ins, outs = imported(engine, "n", aligned(4), "input"), imported(engine, "n", result)
    for _ in range(3):  # the later ones are repeats
        result[...] = 9
        engine.enqueue("n", ins, outs, cancelled=leaving_during_the_run(result), key=outs["y"])
        assert result == 0


def test_a_batch_gives_no_rows_to_a_caller_that_has_gone(engine):
    results = [aligned(9), aligned(9)]
    with busy(engine) as queue:
        queue(ONE, imported(engine, "n", results[0]))
        gone = queue(ONE, imported(engine, "n", results[1]), cancelled=leaving_during_the_run(results[0]))
    assert isinstance(gone.exception(), clinfer.CancelledError)
    assert results == [2, 9]


def test_an_input_that_a_late_run_overwrote_is_refused(engine):
    middle = aligned(9)
    outs, ins = imported(engine, "n", middle), imported(engine, "other", middle, "input")
    with ThreadPoolExecutor(1) as thread, busy(engine) as queue:
        queue(ONE, outs, cancelled=leaving_during_the_run(middle))
        reader = thread.submit(engine.enqueue, "other", ins)
        wait_until(lambda: queued_for_other(engine))
    with pytest.raises(clinfer.InvalidArgumentError, match="input 'x' was overwritten"):
        reader.result()


def test_a_run_that_can_time_out_leaves_its_input_alone_until_it_delivers(engine):
    both = aligned(1)
    ins, outs = imported(engine, "n", both, "input"), imported(engine, "n", both)
    for _ in range(2):
        engine.enqueue("n", ins, outs, key=outs["y"])
    answers = iter([False, True])
    with pytest.raises(clinfer.CancelledError):
        engine.enqueue("n", ins, outs, time.monotonic() + 1000, answers.__next__, outs["y"])
    assert both == 4
