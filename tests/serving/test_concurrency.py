"""Threads, futures, asyncio, deadlines, cancellation and forks."""

import asyncio
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import clinfer
from tests.servers import run_script, wait_until
from tests.serving import models
from tests.serving.models import FOR_EVER, X, Y


def test_16_threads_share_a_client(net):
    def work(number):
        io = net.bind({"x": (4,)})
        for step in range(20):
            scale = 100 * number + step
            io.inputs["x"][...] = X * scale
            assert_array_equal(io.run(timeout=60)["y"], Y * scale)
            assert_array_equal(net.run({"x": X * scale})["y"], Y * scale)

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(work, range(16)))


def test_futures_get_their_own_results_and_errors(net):
    futures = [net.submit({"x" if number != 7 else "z": X * number}) for number in range(100)]
    assert isinstance(futures[7].exception(), clinfer.InvalidArgumentError)
    for number in set(range(100)) - {7}:
        assert_array_equal(futures[number].result()["y"], Y * number)


@pytest.mark.parametrize("size", [4, 10_000_000], ids=["waiting for the reply", "stuck in sending"])
def test_a_deadline_holds_when_the_server_hangs(net, frozen, size):
    with frozen():
        for _ in range(2):  # the second has to open a new connection
            with pytest.raises(clinfer.DeadlineExceededError):
                net.run({"x": np.ones(size, "float32")}, timeout=0.1)
    assert_array_equal(net.run({"x": X})["y"], Y)  # and not the late reply to the first


@pytest.mark.parametrize("timeout", [0, -1, float("nan")])
def test_a_deadline_that_has_passed(net, timeout):
    with pytest.raises(clinfer.DeadlineExceededError):
        net.run({"x": X}, timeout=timeout)


@contextmanager
def occupied(server, counter):
    """Keeps the counter busy, so that the next request waits, until the block ends."""
    blockers = []

    def count(state):
        return server.metric(f"clinfer_{state}_requests", network=counter.name)

    try:
        while count("queued") == 0:
            blockers.append(counter.submit({"steps": FOR_EVER}, timeout=300))
            wait_until(lambda: count("running") + count("queued") == len(blockers))
        blockers.pop().cancel()
        wait_until(lambda: count("queued") == 0)
        yield lambda: count("queued")
    finally:
        for blocker in blockers:
            blocker.cancel()
    wait_until(lambda: count("running") == 0)


def test_cancelled_and_expired_requests_never_run(loaded, each_client, net, counter):
    result = each_client.shared_tensor((), "int64")
    outs = counter.import_outputs({"count": result})
    with occupied(loaded, counter) as queued:
        future = counter.submit({"steps": 5}, outs)
        wait_until(queued)
        assert future.cancel()
        with pytest.raises(clinfer.DeadlineExceededError):
            counter.run({"steps": 5}, outs, timeout=0.05)
        assert_array_equal(net.run({"x": X})["y"], Y)  # other networks serve meanwhile
        wait_until(lambda: not queued())
    assert wait([future], 10).done
    assert result.array == 0
    counter.run({"steps": 5}, outs)
    assert result.array == 5


def test_closing_the_client_ends_its_requests(each_client, net, frozen):
    with frozen():
        future = net.submit({"x": X})
        assert not wait([future], 0.1).done
        each_client.close()
        assert isinstance(future.exception(10), clinfer.UnavailableError)


def test_giving_up_leaks_nothing(private):
    server, this = psutil.Process(private.process.pid), psutil.Process()

    def cycle():
        for transport in ("auto", "grpc"):
            with private.connect(transport=transport) as client:
                counter = client.network("counter")
                counter.bind().run()
                with pytest.raises(clinfer.DeadlineExceededError):
                    counter.run({"steps": FOR_EVER}, timeout=0.01)

    cycle()
    before = server.num_fds(), this.num_fds()
    for _ in range(15):
        cycle()
    wait_until(lambda: server.num_fds() <= before[0] + 3 and this.num_fds() <= before[1] + 3)


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_asyncio(loaded, frozen, transport):
    async def main():
        async with clinfer.aio.connect(loaded.address, transport=transport) as client:
            net = await client.load_network(models.relu())
            results = await asyncio.gather(*(net.run({"x": X * number}) for number in range(20)))
            assert_array_equal([result["y"] for result in results], [Y * number for number in range(20)])

            async with net.bind({"x": (4,)}) as io, net.profile() as profile:
                io.inputs["x"][...] = X
                assert_array_equal((await io.run())["y"], Y)
            assert "SyncMemGeneric" in [event.name for event in profile.events]

            frame = client.shared_tensor((4,), "float32")
            ins = await net.import_inputs({"x": frame})
            await net.run({"x": X}, await net.import_outputs({"y": frame}))
            assert_array_equal((await net.run(ins))["y"], Y)
            await net.clear_imported(ins)

            with frozen(), pytest.raises(TimeoutError):
                await asyncio.wait_for(net.run({"x": X}), 0.05)
            await net.unload()
            with pytest.raises(clinfer.NotFoundError):
                await client.network(net.name)

    asyncio.run(main())


FORK = """
import os, sys, clinfer
client = clinfer.connect(sys.argv[1], transport=sys.argv[2])
net = client.network("serving-relu")
io = net.bind({"x": (1,)})
io.inputs["x"][...] = 3
io.submit(timeout=30).result()
if not os.fork():
    for attempt in (io.run, io.submit, client.networks, lambda: net.bind({"x": (1,)})):
        try:
            attempt()
        except clinfer.UnavailableError as error:
            print("fork" in str(error), flush=True)
    client.close()
    with clinfer.connect(sys.argv[1], transport=sys.argv[2]) as own:
        print(own.network("serving-relu").run({"x": [2]})["y"], flush=True)
    sys.exit()
print(os.wait()[1], io.run()["y"], client.network("serving-relu").run({"x": [4]})["y"])
"""


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_a_forked_child_needs_its_own_client_and_the_parent_goes_on(loaded, transport):
    assert run_script(FORK, loaded.address, transport) == ["True"] * 4 + ["[2.]", "0 [3.] [4.]"]


INTERRUPT = """
import signal, sys, clinfer
signal.signal(signal.SIGALRM, signal.default_int_handler)
with clinfer.connect(sys.argv[1], transport=sys.argv[2]) as client:
    counter = client.network("serving-counter")
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        counter.run({"steps": 2**62}, timeout=0.6)
    except KeyboardInterrupt:
        print(counter.run({"steps": 2})["count"])
"""


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_the_client_works_after_ctrl_c(loaded, transport):
    assert run_script(INTERRUPT, loaded.address, transport) == ["2"]
