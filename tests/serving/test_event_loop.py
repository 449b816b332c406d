"""The event loop for local connections: it must give each back, whatever happens."""

import math
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import clinfer
from clinfer.descriptions import NetworkOptions
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import frames
from clinfer_server.runtime import Engine, Settings, slice_over
from clinfer_server.serving.handler import WorkloadHandler
from clinfer_server.serving.local import event_loop
from clinfer_server.serving.local.pollable import EventLoops, PollableConnection
from clinfer_server.serving.metrics.request_log import RequestLog
from tests.runtime.models import LOOK_UP, ROW_LOOP
from tests.runtime.test_scheduling import busy
from tests.servers import wait_until
from tests.serving.models import X, Y


class Echo:
    """Echoes "q" at once, and "s" once it may. Anything else is left for its own thread."""

    def __init__(self):
        self.client, self._server = socket.socketpair()
        self.client.settimeout(20)
        self.fileno = self._server.fileno
        self.may_go_on = threading.Event()
        self.threads = set()

    def answer_if_quick(self):
        request = self._server.recv(1, socket.MSG_PEEK)
        if request not in (b"q", b"s"):
            return False
        self.threads.add(threading.current_thread())
        if request == b"s":
            self.may_go_on.wait(20)
        return self._server.send(self._server.recv(1))

    def ask(self, request):
        self.client.send(request)
        return self.client.recv(1)


@pytest.fixture
def connections(monkeypatch):
    """Three connections, each with the future of its time in the loop."""
    monkeypatch.setattr(event_loop, "STALL_SECONDS", 0.5)
    shared = event_loop.EventLoop(lambda echoes: [echo.answer_if_quick() for echo in echoes])
    with ThreadPoolExecutor(3) as threads:
        yield [(echo, threads.submit(shared.serve, echo)) for echo in (Echo(), Echo(), Echo())]


def test_one_thread_answers_all_and_connections_leave_one_by_one(connections):
    assert [echo.ask(b"q") for echo, _ in connections] == [b"q"] * 3
    assert len(set.union(*(echo.threads for echo, _ in connections))) == 1
    (unusual, first), (closed, second), (staying, third) = connections
    unusual.client.send(b"?")
    closed.client.close()
    assert (first.result(20), second.result(20), staying.ask(b"q")) == (None, None, b"q")
    third.result(20)  # idle


def test_a_slow_request_lets_the_others_go(connections):
    assert [echo.ask(b"q") for echo, _ in connections] == [b"q"] * 3
    (slow, stay), *others = connections
    slow.client.send(b"s")
    for _, other in others:
        other.result(10)
    assert not stay.done()
    slow.may_go_on.set()
    assert (slow.client.recv(1), stay.result(20)) == (b"s", None)


def test_while_one_thread_is_busy_the_other_waits_for_an_even_share(monkeypatch):
    monkeypatch.setattr(event_loop, "STALL_SECONDS", 1)
    batches, echoes = [], [Echo() for _ in range(4)]

    def answer(connections):
        batches.append(len(connections))
        return [connection.answer_if_quick() for connection in connections]

    shared = event_loop.EventLoop(answer, max_batch=4, threads=2)
    with ThreadPoolExecutor(4) as threads:
        for echo in echoes:
            threads.submit(shared.serve, echo)
        assert [echo.ask(b"q") for echo in echoes * 2] == [b"q"] * 8
        echoes[0].client.send(b"s")
        wait_until(lambda: len(batches) == 9)
        echoes[1].client.send(b"q")
        time.sleep(0.05)
        assert (echoes[2].ask(b"q"), echoes[1].client.recv(1)) == (b"q", b"q")
        echoes[0].may_go_on.set()
    assert batches == [1] * 9 + [2]


SPY = """
import math, sys
from clinfer_server.cli import main
from clinfer_server.serving.local import event_loop, pollable

class Reporting(event_loop.EventLoop):
    def __init__(self, answer, *rest):
        def report(connections):
            if any(answered := answer(connections)):
                print("answered in the loop", flush=True)
            return answered
        super().__init__(report, *rest)

pollable.EventLoop = Reporting
pollable._QUICK_SECONDS = pollable.STALL_SECONDS = math.inf
del sys.argv[1 : sys.argv.index("serve")]
main()
"""


@pytest.fixture
def private(start_server, model_folder):
    """A server that logs what its event loops answer, and uses them however slow this machine is."""
    return start_server(model_folder / "relu.onnx", "--backends", "cpu", wrapper=[sys.executable, "-c", SPY])


def test_a_crowd_gets_its_own_answers_and_leaves_the_server_as_it_was(private):
    server = psutil.Process(private.process.pid)

    def work(number):
        with private.connect() as client:
            net = client.network("relu")
            ring = [net.bind({"x": (4,)}) for _ in range(2)]
            for step in range(500):
                io = ring[step % 2]
                io.inputs["x"][...] = X * (1000 * number + step)
                assert io.run()["y"][1] == 2 * (1000 * number + step)
                if step % 100 == 0:
                    assert_array_equal(net.run({"x": X * number})["y"], Y * number)

    work(0)
    assert "in the loop" not in private.log  # a connection that never queues keeps its thread
    before = server.num_fds()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    assert "in the loop" in private.log
    wait_until(lambda: server.num_fds() <= before and private.metric("clinfer_imports") == 0)


def test_a_crowd_of_a_batched_network_gets_its_own_answers_and_faults(private):
    """Most requests are repeats that the event loop batches. The rest go back to their own threads."""
    with private.connect() as owner:
        owner.load_network(LOOK_UP, name="joined", max_batch=4)

    def work(number):
        with private.connect() as client:
            io = client.network("joined").bind({"index": (1 + number % 2,)})
            for step in range(400):
                io.inputs["index"][...] = index = (number + step) % 4 if step % 97 != number else 99
                if index == 99:
                    with pytest.raises(clinfer.InvalidArgumentError, match="out of"):
                        io.run()
                else:
                    assert (io.run()["y"] == 10 * (index + 1)).all()

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    assert private.metric("clinfer_requests_total", network="joined") == 8 * 400
    assert private.metric("clinfer_batches_total", network="joined")
    assert "in the loop" in private.log
    wait_until(lambda: private.metric("clinfer_imports") == 0)


def test_each_network_has_an_event_loop_of_its_own():
    with closing(Engine(Settings(backends=["cpu"]))) as engine:
        engine.load("batched", LOOK_UP, NetworkOptions(max_batch=3))
        engine.load("loop", ROW_LOOP, NetworkOptions(max_batch=3))
        loops = EventLoops(engine)
        first, second = loops.of("first", 0), loops.of("second", 0)
        assert first is loops.of("first", 0) is not second
        assert [bool(loops.of(name, 0.005)) for name in ("first", "batched", "loop")] == [
            False,
            True,
            False,
        ]


@pytest.mark.parametrize("moment", ["unread", "queued"])
def test_a_request_cancelled_in_an_event_loop_never_runs(moment):
    with closing(Engine(Settings(backends=["cpu"]))) as engine:
        engine.load("n", LOOK_UP, NetworkOptions(max_batch=3))
        result = np.zeros(1, "float32")
        ids = [
            engine.import_tensors("n", side, {name: slice_over(array)})[name].id
            for side, name, array in (("input", "index", np.int64([1])), ("output", "y", result))
        ]
        body = pb.WorkloadRequest(
            network="n", inputs=[{"name": "index", "import_id": ids[0]}], outputs={"y": ids[1]}
        ).SerializeToString()
        frame = frames.HEADER.pack(len(body), frames.ENQUEUE_WORKLOAD) + body

        class Connection(PollableConnection):
            answer = None

        client, server = socket.socketpair()
        with client, server, ThreadPoolExecutor(1) as thread:
            connection = Connection(
                server, SimpleNamespace(), WorkloadHandler(engine, RequestLog(engine), "local")
            )
            assert connection._remember(frame, 0, EventLoops(engine))
            client.send(frame)
            assert (PollableConnection.answer_all([connection]), result.item()) == ([True], 20)
            result[...] = 0
            client.send(frame)
            if moment == "unread":
                client.shutdown(socket.SHUT_RDWR)
                answering = thread.submit(PollableConnection.answer_all, [connection])
            else:
                with busy(engine):
                    answering = thread.submit(PollableConnection.answer_all, [connection])
                    wait_until(lambda: engine.statistics().networks[0].queued)
                    client.shutdown(socket.SHUT_RDWR)
                    answering.result(20)
            assert (answering.result(20), result.item()) == ([False], 0)


def test_a_batch_from_the_event_loop_serves_only_what_cannot_go_wrong_twice():
    with closing(Engine(Settings(backends=["cpu"]))) as engine:
        engine.load("n", LOOK_UP, NetworkOptions(max_batch=3))
        results = np.zeros((4, 1), "float32")

        def call(index, result):
            output = engine.import_tensors("n", "output", {"y": slice_over(result)})["y"]
            return {"index": np.int64([index])}, {"y": output.id}

        calls = [call(index, result) for index, result in zip((0, 99, 2, 3), results, strict=True)]
        assert engine.enqueue_batch("n", calls, time.monotonic()) == [False] * 4
        assert not results.any()
        assert engine.enqueue_batch("n", calls, math.inf) == [True, False, True, False]
        assert results.ravel().tolist() == [10, 0, 30, 0]
        assert engine.enqueue_batch("n", [(calls[0][0], {})], math.inf) == [False]
        assert engine.enqueue_batch("gone", calls[:1], math.inf) == [False]
