"""`make test-large`: the cases that take gigabytes or minutes. They print what they measure."""

import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import clinfer
from tests import digits
from tests.large import callers
from tests.large.callers import WAYS
from tests.large.models import encoder, mobilenet
from tests.runtime.models import scale, shared
from tests.runtime.test_leaks import CLIENT, assert_levels_off, mapped_memfds
from tests.security.test_crowds import deaf_connection
from tests.servers import ServerProcess, wait_until
from tests.serving.models import relu

SPAWN = multiprocessing.get_context("spawn")


def kilobytes(server, field):
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def measure(label, server, action):
    """Prints the time, the server's processor time, and how far its peak memory rose above what it held."""
    process = psutil.Process(server.process.pid)
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    before, busy, began = kilobytes(server, "VmRSS"), sum(process.cpu_times()[:2]), time.perf_counter()
    result = action()
    seconds, busy = time.perf_counter() - began, sum(process.cpu_times()[:2]) - busy
    rise = (kilobytes(server, "VmHWM") - before) / 1024
    print(f"\n{label}: {seconds:.3g} s, {busy:.2f} s in the server, +{rise:.0f} MB", end=" ")
    return result


def test_a_model_of_one_gigabyte(start_server):
    table = np.arange(1 << 28, dtype="int32").reshape(-1, 256)
    graph, rows = clinfer.Graph(), [0, 12345, len(table) - 1]
    graph.output("y", graph.op("Gather", table, graph.input("rows", (3,), "int64")))
    server, model = start_server(), graph.to_onnx()
    with server.connect() as client:
        network = measure("1 GiB model", server, lambda: client.load_network(model, name="table"))
        assert_array_equal(network.run({"rows": rows})["y"], table[rows])


@pytest.mark.parametrize("count", [500, 5000])
def test_ten_times_the_nodes(start_server, count):
    graph = clinfer.Graph()
    x = graph.input("x", (8, 32))
    for layer in range(count // 2):
        x = graph.relu(graph.op("MatMul", x, np.roll(np.eye(32, dtype="float32"), layer, axis=1)))
    graph.output("y", x)
    server, model, values = start_server(), graph.to_onnx(), np.arange(256, dtype="float32").reshape(8, 32)
    with server.connect() as client:
        network = measure(f"load of {count} nodes", server, lambda: client.load_network(model))
        assert_array_equal(network.run({"x": values})["y"], np.roll(values, sum(range(count // 2)), axis=1))


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("megabytes", [100, 1000])
def test_ten_times_the_tensor(start_server, transport, megabytes):
    server, x = start_server(), np.arange(megabytes * 250_000, dtype="float32")
    with server.connect(transport=transport) as client:
        network = client.load_network(relu())
        np.ones(
            4 * x.nbytes, "uint8"
        )  # a virtual machine may get a page from its host only at the first touch
        y = measure(f"{megabytes} MB each way, {transport}", server, lambda: network.run({"x": x})["y"])
    assert np.array_equal(x, y)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("count", [20, 200])
def test_ten_times_the_clients(start_server, count, way):
    server, processes = start_server(), multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["clinfer.remote.api", callers.__name__])
    with server.connect() as client:
        client.load_network(scale(), name="scale", shapes=[{"x": (1, 4)}])
    everyone = processes.Barrier(count + 1, timeout=120)
    crowd = [
        processes.Process(target=callers.repeat, args=(server.address, way, everyone)) for _ in range(count)
    ]
    for process in crowd:
        process.start()
    wait_until(lambda: everyone.n_waiting == count, 120)
    measure(f"{count} clients, {way}", server, lambda: (everyone.wait(), everyone.wait()))
    everyone.wait()
    for process in crowd:
        process.join()
    assert {process.exitcode for process in crowd} == {0}


class Case(NamedTuple):
    build: Callable[[], bytes]
    shape: tuple[int, ...]
    is_listed: bool = False
    name: str = "x"
    gap: float = 0


FIRST_REQUESTS = {
    "demo": Case(digits.MODEL.read_bytes, (1, 1, 8, 8), name="image"),
    "demo, 50 ms apart": Case(digits.MODEL.read_bytes, (1, 1, 8, 8), name="image", gap=0.05),
    "ReLU of 25 MB, listed": Case(lambda: relu().to_onnx(), (3 * 1080 * 1920,), is_listed=True),
    "MobileNet, batch 1": Case(mobilenet, (1, 3, 224, 224)),
    "MobileNet, batch 4": Case(mobilenet, (4, 3, 224, 224)),
    "MobileNet, batch 4, listed": Case(mobilenet, (4, 3, 224, 224), is_listed=True),
    "encoder, 16 tokens": Case(encoder, (1, 16, 384)),
    "encoder, 16 tokens, listed": Case(encoder, (1, 16, 384), is_listed=True),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", FIRST_REQUESTS)
def test_the_first_request_compiles_nothing(tmp_path, case, way):
    """A new server and a new client process each time."""

    def programs():
        return sum(server.metric(f"clinfer_program_cache_{kind}_total") for kind in ("hits", "misses"))

    build, shape, is_listed, name, gap = FIRST_REQUESTS[case]
    model, settings = tmp_path / "first.onnx", tmp_path / "settings.toml"
    model.write_bytes(build())
    settings.write_text(f"[networks.first]\nshapes = [{{ {name} = {list(shape)} }}]" if is_listed else "")
    times = []
    for _ in range(5):
        with ServerProcess(model, "--config", settings) as server, ProcessPoolExecutor(1, SPAWN) as process:
            before = programs()
            timing = process.submit(callers.time_requests, server.address, way, name, shape, gap)
            times.append(timing.result())
            is_specialising = way == "shared memory" and not is_listed
            assert programs() == before > 0 or is_specialising
    first, rest, paused = (median(column) * 1e3 for column in zip(*times, strict=True))
    print(f"\n{case}, {way}: first {first:.2f} ms, the rest {rest:.2f}, after a pause {paused:.2f}", end=" ")


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_how_soon_a_killed_clients_memory_is_unmapped(start_server, transport):
    server = start_server()
    with server.connect() as client:
        client.load_network(scale(), name="leaks")
    command = [sys.executable, "-c", CLIENT, server.address, transport]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as victim:
        victim.stdout.readline()
        wait_until(lambda: server.metric("clinfer_requests_total") > 10)
        assert mapped_memfds(server)
        victim.kill()
        measure(f"unmapped, {transport}", server, lambda: wait_until(lambda: not mapped_memfds(server)))


def connections(server):
    """To its port, whichever of its processes has them."""
    port = int(server.address.rpartition(":")[2])
    return sum(
        each.status == psutil.CONN_ESTABLISHED and each.laddr.port == port
        for each in psutil.net_connections()
    )


def test_a_caller_that_has_vanished_is_dropped(start_server):
    """It answers no ping, as a machine that was switched off would not."""
    with start_server("--backends", "cpu") as server, deaf_connection(server) as call:
        before = connections(server)
        call("/clinfer.v1.Runtime/StreamWorkloads")
        began = time.monotonic()
        wait_until(lambda: connections(server) < before, 180)
        print(f"\ndropped after {time.monotonic() - began:.0f} s", end=" ")


def test_ten_thousand_import_cycles(start_server):
    def cycle(_):
        imports = network.import_inputs({"x": tensor})
        assert network.run(imports)["y"] == 42
        network.clear_imported(imports)

    server = start_server()
    with server.connect() as client:
        network, tensor = client.load_network(scale()), shared(client, np.float32([[21]]))
        assert_levels_off(server, cycle, 10_000)
