"""Three replicas behind a real HAProxy, with the configuration in deploy/."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import clinfer
from clinfer_server.runtime import Engine, Settings
from clinfer_server.serving.server import Server
from clinfer_server.serving.settings import ServerSettings
from tests.deploy.programs import DEPLOY, free_address, running
from tests.digits import IMAGES, MODEL
from tests.servers import wait_until

THREADS = 9


def served(replica):
    return replica.metric("clinfer_requests_total", status="OK")


@contextmanager
def balancer(replicas, log):
    address = free_address()
    variables = {f"REPLICA_{n}": replica.address for n, replica in enumerate(replicas, 1)}
    env = os.environ | variables | {"BALANCER": address}
    with (
        log.open("w") as errors,
        running("haproxy", "-db", "-f", DEPLOY / "haproxy.cfg", env=env, stderr=errors),
    ):
        try:
            yield address
        finally:
            print(log.read_text())  # pytest shows it after a failure


def test_a_replica_gets_no_requests_while_it_loads(tmp_path):
    log = tmp_path / "haproxy.log"
    loading = Server(
        Engine(Settings(backends=["cpu"])),
        ServerSettings(port=0, metrics_port=0, socket=tmp_path / "s", token="secret"),
    )
    try:
        with balancer([loading] * 3, log):
            wait_until(lambda: "no server available" in log.read_text())
            loading.mark_ready()
            wait_until(lambda: log.read_text().count("is UP") == 3)
    finally:
        loading.drain()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=lambda ending: ending.name)
def test_no_request_is_lost_with_a_replica(start_server, tmp_path, ending):
    replicas = [start_server(MODEL) for _ in range(3)]
    log = tmp_path / "haproxy.log"
    with replicas[0].connect() as direct:
        expected = direct.network("digits").run({"image": IMAGES})["probabilities"]
    done, deadline = threading.Event(), time.monotonic() + 120

    def call(network, index):
        while not done.is_set() and time.monotonic() < deadline:
            index = (index + THREADS) % len(IMAGES)
            answer = network.run({"image": IMAGES[index, None]}, timeout=30)["probabilities"]
            np.testing.assert_allclose(answer[0], expected[index], atol=1e-4)

    def until_each_serves_more(some):
        before = {replica: served(replica) for replica in some}
        wait_until(lambda: all(served(replica) > count + 200 for replica, count in before.items()))

    with (
        balancer(replicas, log) as address,
        clinfer.connect(address, transport="grpc", wait=30) as client,
        ThreadPoolExecutor(THREADS) as pool,
    ):
        callers = [pool.submit(call, client.network("digits"), index) for index in range(THREADS)]
        try:
            until_each_serves_more(replicas)
            replicas[0].process.send_signal(ending)
            wait_until(lambda: "clinfer/one is DOWN" in log.read_text())
            until_each_serves_more(replicas[1:])
        finally:
            done.set()
        for caller in callers:
            caller.result()
    assert log.read_text().count("is DOWN") == 1, "the health check passes the others"
