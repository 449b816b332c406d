"""The processes in which `cpu` and `reference` run: their deaths, their limits and their ends."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal

import clinfer
from clinfer_server.backends.protocol import HostTensor
from clinfer_server.backends.worker import memory
from clinfer_server.backends.worker.exchange import Exchange
from tests import onnx_text
from tests.runtime.models import COUNT, parse, scale
from tests.servers import ServerProcess, environment, wait_until

BACKENDS = pytest.mark.parametrize("backend", ["cpu", "reference"])
ENDLESS = {"iterations": 2**62, "x": 0}

TOTAL = parse(
    """g (int64[1] size) => (float y) {
        ones = ConstantOfShape<value = float[1] {1}>(size); y = ReduceMax<keepdims = 0>(ones)
    }"""
)

SELECTED_STEPS = onnx_text.parse(
    """g (float[T] x) => (float[K,1,1,1] y) {
        large = Greater(x, zero); kept = Compress(x, large); steps = Reshape(kept, shape);
        y = GRU<hidden_size=1>(steps, w, w)
    }""",
    zero=np.float32(0),
    shape=[-1, 1, 1],
    w=np.ones((1, 3, 1), "float32"),
).SerializeToString()
"""ONNX Runtime aborts if nothing is selected."""

HEAP_PROGRAM = """
import ctypes
from clinfer_server.backends.worker import memory
memory.confine(1 << 30)
libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
for size in (64, 64, 1000, 1000, 1 << 20, 40 << 20):
    block = libc.malloc(size)
    assert ctypes.string_at(block, size) == bytes(size)
    ctypes.memset(block, 7, size)
    libc.free(block)
    assert ctypes.c_uint8.from_address(block + size // 2).value != 7
"""

HOST_PROGRAM = """
import signal, sys
from clinfer_server import Runtime
from tests.runtime.models import COUNT
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits that it is ignored
print("imported", flush=True)
network = Runtime(backends=["cpu"]).load_network(COUNT)
print(network.run({"iterations": 3, "x": 1})["y"], "onnxruntime" in sys.modules, flush=True)
try:
    network.run({"iterations": 2**62, "x": 0})
except KeyboardInterrupt:
    print(network.run({"iterations": 4, "x": 1})["y"], flush=True)
    network.run({"iterations": 2**62, "x": 0})
"""


@pytest.fixture(scope="module")
def server():
    """Not the shared one, whose workers belong to other tests."""
    with ServerProcess("--backends", "cpu,reference", env={"CLINFER_MAX_WORKER_MEMORY": "200"}) as process:
        yield process
        left = descendants(process.process)
        assert process.stop() == 0, process.log
        assert "Traceback" not in process.log, process.log
        wait_until(lambda: not any(map(is_alive, left)))


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def workers(parent):
    """Not the compile workers, which come and go."""
    found = []
    for process in descendants(parent):
        with suppress(psutil.NoSuchProcess):
            found += [process] if process.name() == "clinfer-worker" else []
    return found


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def load(server, client, model, backend):
    """A network, and its worker."""
    client.load_network(scale(), name="bystander", backends=[backend])
    network = client.load_network(model, name="watched", backends=[backend])
    return network, max(workers(server.process), key=lambda each: (each.create_time(), each.pid))


def wait_until_busy(worker):
    idle = worker.cpu_times().user
    wait_until(lambda: worker.cpu_times().user > idle + 0.02)


@BACKENDS
def test_a_killed_worker_fails_only_the_request_that_it_was_running(server, client, backend):
    network, worker = load(server, client, COUNT, backend)
    other = client.load_network(COUNT, name="other", backends=[backend]).submit(
        {"iterations": 20_000, "x": 0}
    )
    doomed = network.submit(ENDLESS)
    wait_until_busy(worker)
    waiting = [network.submit({"iterations": iterations, "x": 1}) for iterations in range(4)]
    worker.kill()
    with pytest.raises(clinfer.ResourceExhaustedError, match=r"worker for .* was killed"):
        doomed.result()
    assert [each.result()["y"] for each in waiting] == [1, 2, 3, 4]
    assert other.result()["y"] == 20_000


def test_processes_that_are_killed_while_idle_fail_no_request(server, client):
    networks = [client.load_network(scale(3), name=each, backends=[each]) for each in ("cpu", "reference")]
    for spared in (1, 0):  # the workers, and then the fork server too
        victims = descendants(server.process)[spared:]
        for process in reversed(victims):
            process.kill()
        wait_until(lambda: not any(map(is_alive, victims)))  # noqa: B023
        assert [network.run({"x": [[2]]})["y"] for network in networks] == [6, 6]
        assert client.load_network(scale(4), name="later").run({"x": [[2]]})["y"] == 8


def test_a_crash_is_an_error_every_time_and_the_network_serves_on(server, client):
    network, _ = load(server, client, SELECTED_STEPS, "cpu")
    right = network.run({"x": [1, -1]})["y"]
    for _ in range(3):
        with pytest.raises(clinfer.InvalidArgumentError, match=r"ONNX Runtime crashed in its worker \(Abort"):
            network.run({"x": [-1, -1]})
        assert_array_equal(network.run({"x": [1, -1]})["y"], right)
    assert client.network("bystander").run({"x": [[1]]})["y"] == 2


def test_a_node_that_crashes_the_load_goes_to_the_next_backend(client):
    """ONNX Runtime computes what is constant as it loads."""
    text = """g (float[1] x) => (float[1] y) {
        [steps] none = GRU<hidden_size=1>(empty, w, w); flat = Reshape(none, any); y = Concat<axis=0>(x, flat)
    }"""
    constants = {"empty": np.ones((2, 0, 1), "float32"), "w": np.ones((1, 3, 1), "float32"), "any": [-1]}
    model = onnx_text.parse(text, **constants).SerializeToString()
    network = client.load_network(model, name="watched")
    assert "crashed in its worker (Aborted) at load" in network.info.fallbacks["steps"]
    assert network.run({"x": [5]})["y"] == 5
    with pytest.raises(clinfer.UnsupportedError, match=r"'steps'.*crashed"):
        client.load_network(model, name="watched", backends=["cpu"])


@BACKENDS
def test_a_worker_has_a_memory_limit(server, client, backend):
    network, worker = load(server, client, TOTAL, backend)
    for _ in range(2):
        with pytest.raises(clinfer.ResourceExhaustedError, match=r"out of memory.*200 MiB \(--max-worker"):
            network.run({"size": [60 << 20]})
        assert network.run({"size": [10 << 20]})["y"] == 1
    assert is_alive(worker)


def test_outputs_count_for_each_copy_that_is_made_of_them(client):
    model = parse("g (int64[1] size) => (float[N] y) { y = ConstantOfShape(size) }")
    with pytest.raises(clinfer.ResourceExhaustedError, match="200 MiB"):
        client.load_network(model, name="watched").run({"size": [20 << 20]})


def test_weights_past_the_limit_fail_their_load(start_server):
    graph = clinfer.Graph()
    graph.output("y", graph.op("MatMul", graph.input("x", (1, 2048)), np.ones((2048, 2048), "float32")))
    with start_server("--backends", "cpu", "--max-worker-memory", "12").connect() as client:
        with pytest.raises(clinfer.ResourceExhaustedError, match="12 MiB"):
            client.load_network(graph)
        assert client.load_network(scale()).run({"x": [[1]]})["y"] == 2


@BACKENDS
def test_a_loop_that_is_stopped_keeps_its_worker(server, client, backend):
    network, worker = load(server, client, COUNT, backend)
    with pytest.raises(clinfer.DeadlineExceededError):
        network.run(ENDLESS, timeout=0.05)
    assert network.run({"iterations": 3, "x": 1})["y"] == 4
    assert is_alive(worker)


@pytest.mark.parametrize("bound", [False, True])
@BACKENDS
def test_a_node_that_would_take_long_is_stopped_at_the_deadline(server, client, backend, bound):
    model = parse(
        """g (int64[4] image) => (float y) {
            x = ConstantOfShape<value = float[1] {1}>(image)
            z = MaxPool<kernel_shape = [501, 501], pads = [250, 250, 250, 250], strides = [2, 2]>(x)
            y = ReduceMax<keepdims = 0>(z)
        }"""
    )
    network, worker = load(server, client, model, backend)
    io = network.bind()
    run = io.run if bound else lambda **options: network.run(io.inputs, **options)
    io.inputs["image"][...] = 1
    assert [run()["y"] for _ in range(3)] == [1, 1, 1]
    io.inputs["image"][2:] = 2000
    with pytest.raises(clinfer.DeadlineExceededError):
        run(timeout=0.3)
    wait_until(lambda: not is_alive(worker))
    assert network.run({"image": [1] * 4})["y"] == 1


def test_loads_and_unloads_leave_no_process_descriptor_or_mapping(server, client):
    graph = clinfer.Graph()
    graph.output("y", graph.input("x", (5000,)) + np.ones(5000, "float32"))

    def usage_after_loads():
        for _ in range(10):
            client.load_network(graph, name="passing").unload()
        processes = [psutil.Process(server.process.pid), *descendants(server.process)]
        maps = (mapping for process in processes for mapping in process.memory_maps(grouped=False))
        shared = sum("s" in mapping.perms for mapping in maps)
        return np.array([len(processes), sum(process.num_fds() for process in processes), shared])

    before = usage_after_loads()
    assert (usage_after_loads() - before < [1, 5, 5]).all()


def test_the_parts_of_a_network_share_a_worker(server, client):
    graph = clinfer.Graph()
    value = graph.input("x", ())
    for _ in range(10):
        value = graph.sub(graph.op("Abs", value), 1, backend="reference")
    graph.output("y", value)
    client.load_network(scale(), name="bystander")
    before = len(workers(server.process))
    assert client.load_network(graph, name="parts").run({"x": 15})["y"] == 5
    assert len(workers(server.process)) == before + 2


@BACKENDS
def test_strings_sequences_and_outputs_that_outgrow_the_exchange(in_process, backend):
    model = parse(
        """g (string[N] words, int64[1] size) => (string[M] twice, float[K] ones) {
            both = SequenceConstruct(words, words); twice = ConcatFromSequence<axis = 0>(both)
            ones = ConstantOfShape<value = float[1] {1}>(size)
        }"""
    )
    network = in_process.load_network(model, name="words", backends=[backend])
    for size in (3, 10 << 20, 0, 1 << 20):
        results = network.run({"words": np.array(["é", ""], object), "size": [size]})
        assert results["twice"].tolist() == ["é", "", "é", ""]
        assert (results["ones"].shape, results["ones"].all()) == ((size,), True)


TENSORS = st.lists(arrays.arrays(arrays.integer_dtypes(endianness="="), arrays.array_shapes(min_side=0)))


@settings(max_examples=30)
@given(TENSORS, TENSORS, TENSORS)
def test_the_exchange_holds_nothing_but_the_current_run(earlier_inputs, earlier_outputs, inputs):
    ours = Exchange(os.memfd_create("test"))
    theirs = Exchange(os.dup(ours.fileno()))
    _, end = ours.begin([HostTensor(array) for array in earlier_inputs])
    outputs = ours.finish(*theirs.write([HostTensor(array) for array in earlier_outputs], end))
    assert [array.tolist() for array in outputs] == [array.tolist() for array in earlier_outputs]
    for view, array in zip(theirs.read(*ours.begin([HostTensor(a) for a in inputs])), inputs, strict=True):
        assert_array_equal(view, array, strict=True)
        view[...] = 0
    assert not os.pread(ours.fileno(), 1 << 20, 0).strip(b"\0")
    ours.close()
    theirs.close()


def test_a_workers_heap_gives_zeros_and_keeps_nothing_that_was_freed():
    environ = environment(**memory.ENVIRONMENT)
    assert subprocess.run([sys.executable, "-c", HEAP_PROGRAM], env=environ, timeout=60).returncode == 0


def test_a_network_on_opencl_starts_no_worker(start_server):
    server = start_server()
    with server.connect() as client:
        assert client.load_network(scale()).run({"x": [[1]]})["y"] == 2
    assert not workers(server.process)


def test_a_host_program_survives_ctrl_c_and_takes_its_workers_with_it(tmp_path):
    def busy_worker():
        used = {each: each.cpu_times().user for each in workers(host)}
        return wait_until(lambda: any(each.cpu_times().user > start + 0.05 for each, start in used.items()))

    (script := tmp_path / "unguarded.py").write_text(HOST_PROGRAM)
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    options = {"stdout": subprocess.PIPE, "text": True, "env": environment(PYTHONPATH=paths)}
    with subprocess.Popen([sys.executable, script], process_group=0, **options) as host:
        try:
            assert [host.stdout.readline() for _ in range(2)] == ["imported\n", "4.0 False\n"]
            busy_worker()
            os.killpg(host.pid, signal.SIGINT)
            assert host.stdout.readline() == "5.0\n"
            busy_worker()
            left = descendants(host)
        finally:
            host.kill()
    wait_until(lambda: not any(map(is_alive, left)))
