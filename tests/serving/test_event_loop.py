"""The event loop for local connections: no task, however slow, holds the other sockets up."""

import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import clinfer
from clinfer.wire import frames
from clinfer_server.serving.local import event_loop
from clinfer_server.thread_pool import ThreadPool
from tests.runtime.models import LOOK_UP
from tests.runtime.test_scheduling import no_new_threads
from tests.servers import wait_until
from tests.serving.models import X, Y


class Echo:
    """Echoes each byte in a task: "s" once it may, and any other at once."""

    def __init__(self, loop, expected_seconds, after_reply=lambda: None):
        self.client, self._server = socket.socketpair()
        self.client.settimeout(20)
        self.may_go_on = threading.Event()
        self.threads = []
        self._loop, self._expected_seconds, self._after_reply = loop, expected_seconds, after_reply
        loop.add(self._server.fileno(), self._read)

    def ask(self, request):
        self.client.send(request)
        return self.client.recv(1)

    def _read(self):
        request = self._server.recv(1)
        self.threads.append(threading.current_thread())

        def run():
            self.threads.append(threading.current_thread())
            if request == b"s":
                self.may_go_on.wait(60)
            self._loop.before_reply()
            self._server.send(request)
            self._after_reply()

        return SimpleNamespace(run=run, expected_seconds=self._expected_seconds, can_suspend=False)


def test_one_thread_reads_and_runs_quick_tasks(monkeypatch):
    monkeypatch.setattr(event_loop, "_STALL_SECONDS", 60)
    loop = event_loop.EventLoop(ThreadPool(), lambda: True)
    echoes = [Echo(loop, 0) for _ in range(3)]
    assert [echo.ask(b"q") for echo in echoes * 3] == [b"q"] * 9
    assert len({thread for echo in echoes for thread in echo.threads}) == 1


@pytest.mark.parametrize("expected_seconds", [0, 1])
def test_tasks_that_wait_hold_nobody_up_whether_or_not_that_was_expected(expected_seconds):
    loop = event_loop.EventLoop(ThreadPool(), lambda: True)
    *slow, other = (Echo(loop, expected_seconds) for _ in range(4))
    for _ in range(3):
        for echo in slow:
            echo.may_go_on.clear()
            echo.client.send(b"s")
            assert other.ask(b"q") == b"q"
        for echo in slow:
            echo.may_go_on.set()
            assert echo.client.recv(1) == b"s"


def test_a_caller_that_comes_straight_back_does_not_change_the_leader(monkeypatch):
    monkeypatch.setattr(event_loop, "_STALL_SECONDS", 60)
    echo = Echo(event_loop.EventLoop(ThreadPool(), lambda: True), 1, partial(time.sleep, 0.02))
    assert [echo.ask(b"q") for _ in range(5)] == [b"q"] * 5
    assert len(set(echo.threads)) == 1


def test_a_task_that_stalls_after_its_reply_holds_nobody_up():
    loop, ended = event_loop.EventLoop(ThreadPool(), lambda: True), threading.Event()
    assert Echo(loop, 1, partial(ended.wait, 60)).ask(b"q") == b"q"
    assert Echo(loop, 0).ask(b"q") == b"q"
    ended.set()


def test_a_leader_that_is_held_up_before_a_task_is_still_replaced(monkeypatch):
    def write_and_pause(descriptor, value):
        write(descriptor, value)
        time.sleep(10 * event_loop._STALL_SECONDS)

    write = os.eventfd_write
    monkeypatch.setattr(os, "eventfd_write", write_and_pause)
    loop = event_loop.EventLoop(ThreadPool(), lambda: True)
    slow, other = Echo(loop, 0), Echo(loop, 0)
    slow.client.send(b"s")
    wait_until(lambda: len(slow.threads) == 2)
    assert other.ask(b"q") == b"q"
    slow.may_go_on.set()
    assert slow.client.recv(1) == b"s"


def test_the_loop_outlives_a_reader_that_fails(caplog):
    def read():
        loop.remove(descriptor)
        raise MemoryError

    loop = event_loop.EventLoop(ThreadPool(), lambda: True)
    loop.add(descriptor := os.eventfd(1), read)
    wait_until(lambda: "MemoryError" in caplog.text)
    os.close(descriptor)
    assert Echo(loop, 0).ask(b"q") == b"q"


def test_tasks_run_when_no_thread_can_start():
    def read():
        loop.remove(descriptor)
        for number in range(3):
            loop.defer(
                SimpleNamespace(run=partial(ran.append, number), expected_seconds=1, can_suspend=False)
            )

    loop, ran = event_loop.EventLoop(ThreadPool(), lambda: True), []
    assert Echo(loop, 0).ask(b"q") == b"q"
    with no_new_threads():
        loop.add(descriptor := os.eventfd(1), read)
        wait_until(lambda: sorted(ran) == [0, 1, 2])
    os.close(descriptor)


@pytest.fixture
def private(start_server, model_folder):
    return start_server(model_folder / "relu.onnx", "--backends", "cpu", "--max-request-memory", "8")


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
    before = server.num_fds()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    wait_until(lambda: server.num_fds() <= before and private.metric("clinfer_imports") == 0)


def test_a_crowd_of_a_batched_network_gets_its_own_answers_and_faults(private):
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
    wait_until(lambda: private.metric("clinfer_imports") == 0)


def test_a_frame_counts_towards_the_bytes_in_flight_from_its_header_on(private):
    with private.connect() as client, socket.socket(socket.AF_UNIX) as stalled:
        net, x = client.network("relu"), np.ones(1 << 20, "float32")
        stalled.connect(str(private.socket))
        stalled.sendall(frames.HEADER.pack(6 << 20, frames.ENQUEUE_WORKLOAD))
        wait_until(lambda: private.metric("clinfer_request_bytes") == 6 << 20)
        with pytest.raises(clinfer.ResourceExhaustedError, match="max-request-memory"):
            net.run({"x": x})
        assert_array_equal(net.run({"x": X})["y"], Y)
        stalled.close()
        wait_until(lambda: private.metric("clinfer_request_bytes") == 0)
        assert_array_equal(net.run({"x": x})["y"], x)
