"""`make test-large`: the cases that take gigabytes or minutes. They print what they measure."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from threading import Barrier

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clinfer
from tests import digits
from tests.runtime.models import scale, shared
from tests.runtime.test_leaks import assert_levels_off
from tests.serving.models import relu


def kilobytes(server, field):
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def measure(label, server, action):
    """Prints the time, and how far the server's peak memory rose above what it held before."""
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    before, began = kilobytes(server, "VmRSS"), time.perf_counter()
    result = action()
    seconds = time.perf_counter() - began
    print(f"\n{label}: {seconds:.3g} s, +{(kilobytes(server, 'VmHWM') - before) / 1024:.0f} MB", end=" ")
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
        y = measure(f"{megabytes} MB each way, {transport}", server, lambda: network.run({"x": x})["y"])
    assert np.array_equal(x, y)


@pytest.mark.parametrize("count", [20, 200])
def test_ten_times_the_clients(start_server, count):
    def work(_):
        with server.connect() as client, client.network("scale").bind({"x": (1, 4)}) as io:
            everyone.wait(60)
            for step in range(200):
                io.inputs["x"][...] = step
                assert (io.run()["y"] == 2 * step).all()

    server, everyone = start_server(), Barrier(count)
    with server.connect() as client, ThreadPoolExecutor(count) as threads:
        client.load_network(scale(), name="scale", shapes=[{"x": (1, 4)}])
        measure(f"{count} clients, 200 requests each", server, lambda: list(threads.map(work, range(count))))


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_the_first_request_compiles_nothing(start_server, transport):
    def timed():
        began = time.perf_counter()
        network.run({"image": digits.IMAGES[:1]})
        return time.perf_counter() - began

    def programs():
        return sum(server.metric(f"clinfer_program_cache_{kind}_total") for kind in ("hits", "misses"))

    server = start_server(digits.MODEL)
    before = programs()
    with server.connect(transport=transport) as client:
        network = client.network("digits")
        first, *rest = (timed() for _ in range(20))
    assert programs() == before > 0
    print(f"\nfirst request, {transport}: {first * 1e6:.0f} us; median {median(rest) * 1e6:.0f} us", end=" ")


def test_ten_thousand_import_cycles(start_server):
    def cycle(_):
        imports = network.import_inputs({"x": tensor})
        assert network.run(imports)["y"] == 42
        network.clear_imported(imports)

    server = start_server()
    with server.connect() as client:
        network, tensor = client.load_network(scale()), shared(client, np.float32([[21]]))
        assert_levels_off(server, cycle, 10_000)
