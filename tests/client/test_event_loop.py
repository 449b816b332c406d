"""asyncio's runs on the local socket, which the event loop waits for by itself."""

import asyncio
import os
import signal
from contextlib import contextmanager

import numpy as np
import pytest

import clinfer
from clinfer_server import Runtime
from tests.servers import ServerProcess


def negation():
    graph = clinfer.Graph()
    graph.output("y", -graph.input("x", ("n",)))
    return graph


@pytest.fixture(scope="module")
def own():
    with ServerProcess("--backends=cpu") as server:
        yield server


@pytest.fixture
def net(own):
    """Made on one event loop, and used on others."""
    with own.connect() as blocking:
        yield asyncio.run(clinfer.aio.Client(blocking).load_network(negation()))


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, server.process.pid, os.WSTOPPED)  # until then, a thread may still answer
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


async def check(net, size):
    x = np.arange(size, dtype="float32")
    y = (await net.run({"x": x}))["y"]
    np.testing.assert_array_equal(y, -x)
    assert y.flags.writeable


@pytest.mark.parametrize("size", [0, 1, 1021, 9000, 3_000_000])
def test_messages_of_any_size(net, size):
    asyncio.run(check(net, size))


def test_more_tasks_than_the_servers_queue_holds_wait_their_turn(net):
    async def crowd():
        await asyncio.gather(*(check(net, size) for size in range(300)))

    asyncio.run(crowd())
    asyncio.run(crowd())


def test_a_refusal_leaves_the_connection_fit_for_use(net):
    with pytest.raises(clinfer.InvalidArgumentError, match="expected shape"):
        asyncio.run(net.run({"x": [[1]]}))
    asyncio.run(check(net, 3))


@pytest.mark.parametrize("size", [1, 3_000_000])
def test_a_late_reply_reaches_no_other_request(own, net, size):
    with frozen(own), pytest.raises(clinfer.DeadlineExceededError):
        asyncio.run(net.run({"x": np.ones(size, "float32")}, timeout=0.05))
    asyncio.run(check(net, 3))


def test_closing_the_client_ends_a_wait(own):
    async def main():
        client = await clinfer.aio.connect(own.address)
        net = await client.load_network(negation())
        with frozen(own):
            await asyncio.gather(net.run({"x": [1]}), client.close())

    with pytest.raises(clinfer.UnavailableError, match="closed"):
        asyncio.run(main())


def test_a_run_goes_on_after_a_restart(start_server, tmp_path):
    (path := tmp_path / "negation.onnx").write_bytes(negation().to_onnx())
    first = start_server(path, "--backends=cpu")
    with first.connect() as blocking:
        net = asyncio.run(clinfer.aio.Client(blocking).network("negation"))
        first.close()
        start_server(path, "--backends=cpu", "--port", first.port)
        asyncio.run(check(net, 3))


def test_a_runtime_in_process_is_awaited_too():
    with Runtime(backends=["cpu"]) as runtime:
        asyncio.run(check(asyncio.run(clinfer.aio.Client(runtime).load_network(negation())), 3))
