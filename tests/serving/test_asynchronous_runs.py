"""Runs as coroutines of the event loop. A layer makes any device pass for one with memory of its own."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clinfer
from clinfer import aio
from clinfer_server.backends.coroutines import Coroutines, check_may_block, suspend_until
from clinfer_server.backends.run_slot import WouldWaitError
from tests import layers
from tests.runtime.test_waiting_for_the_compiler import BRANCHES
from tests.servers import ServerProcess, wait_until
from tests.serving.models import X, Y, relu


def start(folder, *options, **variables):
    """The server, and a function that counts the runs that were suspended."""
    (markers := folder / "markers").touch()
    variables |= {"OPENCL_LAYERS": layers.compiled("own_memory.c", folder), "MARKERS": str(markers)}
    return ServerProcess(*options, env=variables), lambda: markers.stat().st_size


@pytest.fixture(scope="module")
def discrete(tmp_path_factory):
    server, suspended = start(tmp_path_factory.mktemp("layer"), "--workers", "1")
    with server:
        yield server, suspended
        assert server.stop() == 0, server.log
        assert "Traceback" not in server.log, server.log


def test_callers_of_several_networks_get_their_own_answers_while_those_reload(discrete):
    server, suspended = discrete
    names, stop = ["first", "second"], threading.Event()

    def call(seed):
        random, count = np.random.default_rng(seed), 0
        with server.connect(transport="grpc" if seed % 3 == 0 else "auto") as client:
            network = client.network(names[seed % 2])
            io = network.bind({"x": (1, 5)})
            while count < 200 or not (stop.is_set() or count > 100_000):
                x = random.standard_normal((1, 5), np.float32)
                io.inputs["x"][...] = x
                assert_array_equal((io.run() if seed > 5 else network.run({"x": x}))["y"], np.maximum(x, 0))
                count += 1

    with server.connect() as client, ThreadPoolExecutor(9) as pool:
        for name in names:
            client.load_network(relu(("rows", 5)), name=name, max_batch=4)
        before, calls = suspended(), [pool.submit(call, seed) for seed in range(9)]
        try:
            for name in names * 2:
                client.load_network(relu(("rows", 5)), name=name, max_batch=4)
        finally:
            stop.set()
        for each in calls:
            each.result()
    assert suspended() > before + 100
    assert server.metric("clinfer_batch_size_sum") > server.metric("clinfer_batch_size_count")


@contextmanager
def other_callers(server):
    """Keeps the event loop busy, since a lone caller's runs are not suspended."""

    def call():
        with server.connect() as client:
            network = client.network("other")
            for _ in range(1_000_000):
                assert_array_equal(network.run({"x": X})["y"], Y)
                if stop.is_set():
                    return

    stop = threading.Event()
    with server.connect() as client, ThreadPoolExecutor(3) as pool:
        client.load_network(relu(), name="other")
        before = server.metric("clinfer_requests_total", network="other")
        calls = [pool.submit(call) for _ in range(3)]
        try:
            wait_until(lambda: server.metric("clinfer_requests_total", network="other") > before + 300)
            yield client
        finally:
            stop.set()
        for each in calls:
            each.result()


def test_a_run_that_must_compile_moves_to_a_thread_and_is_counted_once(discrete):
    server, suspended = discrete
    before, x = suspended(), np.float32([[1, -2]])
    with other_callers(server) as client:
        network = client.load_network(BRANCHES, name="branches")
        for _ in range(20):
            assert network.run({"x": x, "keep": np.array(True)})["y"].tolist() == [[1, 2]]
        assert network.run({"x": x, "keep": np.array(False)})["y"].tolist() == [[-1, 2]]
    assert suspended() > before
    assert server.metric("clinfer_queue_seconds_count", network="branches") == 21


def test_a_network_whose_queue_never_empties_comes_back_from_threads(discrete):
    """Its first run is of unknown length, so a thread has it. Callers then keep the queue full."""
    server, suspended = discrete

    async def flood():
        async with aio.connect(server.address, transport="grpc") as client:
            network = await client.load_network(slow_sum(), name="flooded", max_batch=1)

            async def call():
                for _ in range(10):
                    assert (await network.run({"x": np.ones((1, 512), np.float32)}))["y"].max() == 512

            await asyncio.gather(*(call() for _ in range(24)))

    before = suspended()
    asyncio.run(flood())
    assert suspended() - before > 24 * 10 / 2


def slow_sum():
    """Slower than a request is to read."""
    graph = clinfer.Graph()
    rows = graph.op("Expand", graph.input("x", (1, 512)), np.int64([256, 512]))
    graph.output("y", graph.op("ReduceMax", rows @ np.ones((512, 512), np.float32)))
    return graph


def test_the_switch(tmp_path):
    server, suspended = start(tmp_path, CLINFER_DISABLE="asynchronous_runs")
    with server, other_callers(server):
        assert suspended() == 0


def test_coroutines_end_as_they_become_ready_and_may_not_block():
    coroutines, ready = Coroutines(), set()

    def wait_for(name):
        suspend_until(lambda: name in ready)
        with pytest.raises(WouldWaitError):
            check_may_block()
        return name

    assert [coroutines.start(lambda name=name: wait_for(name)) for name in "abc"] == [None] * 3
    assert coroutines.next_step() is None
    ready |= {"b", "c"}
    assert [coroutines.next_step()(), coroutines.next_step()()] == ["b", "c"]
    assert coroutines.start(lambda: "at once") == "at once"
    assert coroutines.next_step(only_ready=False)() == "a"
    assert not coroutines.suspended
    check_may_block()
