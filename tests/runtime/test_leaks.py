"""Memory, descriptors and mappings level off, and nothing stays in use."""

import linecache
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import clinfer
from clinfer_server import Runtime
from clinfer_server.runtime import Engine, slice_in_descriptor
from tests.runtime.models import FILTERED, IMAGE, convolution, scale, shared
from tests.servers import ServerProcess, wait_until

CLIENT = """
import sys, clinfer
io = clinfer.connect(sys.argv[1], transport=sys.argv[2]).network("leaks").bind({"x": (1000, 1000)})
print(flush=True)
for _ in range(100_000):
    io.run()
"""


@pytest.fixture(scope="module")
def server():
    """Not the shared one, whose other clients and background work would blur the counts."""
    with ServerProcess() as process:
        yield process


def mapped_memfds(server):
    return Path(f"/proc/{server.process.pid}/maps").read_text().count("memfd:clinfer")


def assert_levels_off(server, cycle, times):
    """Of the server, or of this process. One leak in each cycle would be several times the margin."""

    def usage():
        wait_until(lambda: not server or not server.metric("clinfer_specialising"), 120)
        process = psutil.Process(server and server.process.pid)
        return np.array([process.memory_info().rss >> 20, process.num_fds(), len(process.memory_maps(False))])

    for step in range(times // 2):
        cycle(step)
    before = usage()
    for step in range(times // 2, times):
        cycle(step)
    megabytes, descriptors, mappings = usage() - before
    assert megabytes <= 16
    assert descriptors <= 25
    assert mappings <= 40


def test_loads_and_unloads(server):
    graph = clinfer.Graph()
    graph.output("y", graph.input("x", (300, 300)) * np.ones((300, 300), "float32"))
    model = graph.to_onnx()
    with server.connect() as client:  # loads take gRPC on either transport
        assert_levels_off(server, lambda _: client.load_network(model, name="leaks").unload(), 200)


def test_import_cycles(server, each_client):
    network, tensor = each_client.load_network(convolution(), name="leaks"), shared(each_client, IMAGE)

    def cycle(step):
        imports = network.import_inputs({"x": tensor})
        if step % 10 == 0:
            assert (network.run(imports)["y"] == FILTERED).all()
        network.clear_imported(imports)

    assert_levels_off(server, cycle, 400)


def test_ten_thousand_import_cycles():
    engine, memory = Engine(), clinfer.SharedMemory(IMAGE.nbytes)
    engine.load("n", convolution().to_onnx())
    memory.tensor(IMAGE.shape, IMAGE.dtype).array[...] = IMAGE

    def cycle(step):
        region_slice = slice_in_descriptor(memory.fileno(), 0, IMAGE.dtype, IMAGE.shape)
        imported = engine.import_tensors("n", "input", {"x": region_slice}, owner=step)["x"]
        if step % 10 == 0:
            assert (engine.enqueue("n", {"x": imported.id})["y"] == FILTERED).all()
        engine.release(step)

    with closing(engine):
        assert_levels_off(None, cycle, 10_000)


def test_kernels_leave_no_generated_python_behind():
    with Runtime(backends=["opencl"], portable=True) as runtime:
        before = set(linecache.cache)
        runtime.load_network(convolution()).run({"x": IMAGE})
        assert not [name for name in linecache.cache.keys() - before if "pyopencl" in name]


def test_distinct_shapes(server, each_client):
    network = each_client.load_network(scale(), name="leaks")
    assert_levels_off(server, lambda step: network.run({"x": np.ones((step + 1, 64), "float32")}), 1000)


def test_failed_requests_leave_nothing_mapped(server, each_client):
    network = each_client.load_network(scale(), name="leaks")
    wait_until(lambda: not mapped_memfds(server))
    ins = network.import_inputs({"x": each_client.shared_tensor((2, 2), "float32")})
    outs = network.import_outputs({"y": each_client.shared_tensor((1, 2), "float32")})
    with pytest.raises(clinfer.InvalidArgumentError):
        network.run(ins, outs)
    with suppress(clinfer.DeadlineExceededError):
        network.run(ins, timeout=1e-6)
    assert mapped_memfds(server) == 2
    network.clear_imported(ins, outs)
    wait_until(lambda: not mapped_memfds(server))


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_a_killed_client_leaves_nothing_behind(server, client, transport):
    network = client.load_network(scale(), name="leaks")
    wait_until(lambda: not mapped_memfds(server))
    with subprocess.Popen(
        [sys.executable, "-c", CLIENT, server.address, transport], stdout=subprocess.PIPE
    ) as victim:
        try:
            victim.stdout.readline()
            runs = server.metric("clinfer_workloads_total", network="leaks")
            wait_until(lambda: server.metric("clinfer_workloads_total", network="leaks") > runs)
            assert mapped_memfds(server)
        finally:
            victim.kill()
    wait_until(lambda: not mapped_memfds(server) and not server.metric("clinfer_imports"))
    assert network.run({"x": [[21]]})["y"] == 42
