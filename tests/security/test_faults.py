"""A driver that fails, a device that is lost or small, and file systems that are full."""

import os
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from numpy.testing import assert_allclose, assert_array_equal

import clinfer
from clinfer.descriptions import Workload
from clinfer.v1 import runtime_pb2 as pb
from clinfer.v1.runtime_pb2_grpc import RuntimeStub
from clinfer_server.backends.opencl.device.disk_cache import DiskCache
from clinfer_server.backends.opencl.device.watchdog import Watchdog
from clinfer_server.runtime import Engine, Settings
from tests import layers
from tests.runtime.models import scale
from tests.servers import ServerProcess
from tests.serving.models import X, Y, relu

SMALL_POCL = {"POCL_MAX_WORK_GROUP_SIZE": "256", "POCL_CPU_LOCAL_MEM_SIZE": "16384"}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    layers.compiled(Path(__file__).with_name("faulty_driver.c"), folder)
    return folder


def faulty_server(faults, *arguments, **env):
    return ServerProcess(
        *arguments, env={"OPENCL_LAYERS": f"{faults}/faulty_driver.so", "FAULTS": str(faults), **env}
    )


@contextmanager
def failing(fault):
    fault.touch()
    try:
        yield
    finally:
        fault.unlink()


def test_only_a_lost_device_stops_the_server(faults):
    with (
        faulty_server(faults, "--backends", "opencl") as server,
        server.connect() as client,
        grpc.insecure_channel(server.address) as channel,
    ):
        network = client.load_network(relu((4,)), name="relu")
        health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(health).status == health_pb2.HealthCheckResponse.SERVING

        with failing(faults / "compile"):
            with pytest.raises(clinfer.DeviceError, match="OpenCL compiler"):
                client.load_network(scale(), name="relu")
            assert_array_equal(network.run({"x": X})["y"], Y)
        with failing(faults / "allocation"):
            with pytest.raises(clinfer.ResourceExhaustedError, match="too little memory"):
                client.load_network(relu((4,)), name="other")
            assert_array_equal(network.run({"x": X})["y"], Y)
        with failing(faults / "clock"), network.profile() as profile:
            assert_array_equal(network.run({"x": X})["y"], Y)
        assert [event.duration for event in profile.events if event.name.endswith("Workload")] == [0]
        with failing(faults / "launch"), pytest.raises(clinfer.DeviceError, match=r"^the OpenCL driver"):
            network.run({"x": X})
        assert_array_equal(network.run({"x": X})["y"], Y)

        with failing(faults / "lost"):
            with pytest.raises(clinfer.DeviceError, match=r"device was lost.*import again"):
                network.run({"x": X})
            assert next(health).status == health_pb2.HealthCheckResponse.NOT_SERVING
            assert server.process.wait(20) == 1  # sooner than --drain-seconds, though health is still watched
        assert "device was lost" in server.log


def test_a_run_that_never_ends_counts_as_a_lost_device(faults):
    limits = "--max-run-seconds", 2, "--drain-seconds", 0.2
    with faulty_server(faults, *limits) as server, server.connect() as client:
        network = client.load_network(relu((4,)))
        assert_array_equal(network.run({"x": X})["y"], Y)
        with failing(faults / "hang"):
            run = network.submit({"x": X})
            assert server.process.wait(30) == 1
        assert isinstance(run.exception(30), clinfer.UnavailableError)
        assert "on the device for over 2 s" in server.log


def test_only_a_wait_that_is_still_going_on_is_a_hang():
    watchdog, hung = Watchdog(), threading.Event()
    with watchdog:
        watchdog.start(0.2, hung.set)
    assert not hung.wait(0.3)
    with watchdog:
        assert hung.wait(20)


def test_a_large_run_is_not_taken_for_a_hang():
    graph, hung = clinfer.Graph(), threading.Event()
    x = graph.input("x", (1500, 1500))
    graph.output("y", graph.op("MatMul", x, x))
    with closing(Engine(Settings(backends=["opencl"]))) as engine:
        engine.load("n", graph.to_onnx())
        engine._opencl.context.watchdog.start(0.02, hung.set)
        assert (engine.enqueue("n", {"x": np.ones((1500, 1500), "float32")})["y"] == 1500).all()
        assert not hung.is_set()


def test_a_large_run_extends_the_waits_behind_it_until_it_ends():
    watchdog, hung, done = Watchdog(), threading.Event(), threading.Event()

    def wait_behind():
        with watchdog:
            done.wait(30)

    watchdog.begin([Workload("GemmWorkload", "opencl", (), flops=10**12)])
    threading.Thread(target=wait_behind).start()
    watchdog.start(0.05, hung.set)
    assert not hung.wait(0.3)
    watchdog.end()
    assert hung.wait(20)
    done.set()


def test_a_small_device_without_half_or_double_serves_float32(faults):
    random = np.random.default_rng(0)
    x, weights = (random.normal(size=shape).astype("float32") for shape in ((64, 300), (300, 600)))
    graph = clinfer.Graph()
    graph.output("y", graph.softmax(graph.op("MatMul", graph.input("x", x.shape), weights)))
    small = faulty_server(faults, "--portable", "--backends", "opencl", **SMALL_POCL)
    with small, small.connect() as client:
        got = client.load_network(graph).run({"x": x})["y"]
        with pytest.raises(clinfer.UnsupportedError, match="float64"):
            client.load_network(relu((4,), "float64"))
    powers = np.exp(np.float64(x) @ weights)
    assert_allclose(got, powers / powers.sum(axis=1, keepdims=True), atol=1e-4)


@pytest.mark.parametrize("mode", ["copy", "map"])
def test_a_segment_on_a_full_tmpfs_is_an_error(start_server, small_disk, mode):
    server = start_server("--backends", "cpu", "--named-shm", mode, wrapper=small_disk("/dev/shm", "64k"))
    ones = np.ones(1 << 16, "float32")
    with Path(f"/proc/{server.process.pid}/root/dev/shm/sparse").open("wb") as segment:
        segment.truncate(ones.nbytes)
    kind = {"dtype": pb.DATA_TYPE_FLOAT32, "shape": ones.shape}

    def fill(stub):
        request = pb.ImportRequest(network="relu", tensors=[{"name": "y", "segment": "sparse", **kind}])
        outputs = {"y": stub.ImportOutputs(request).imports["y"].id}
        inputs = [{"name": "x", "data": ones.tobytes(), **kind}]
        stub.EnqueueWorkload(pb.WorkloadRequest(network="relu", inputs=inputs, outputs=outputs))

    with server.connect() as client, grpc.insecure_channel(server.address) as channel:
        network = client.load_network(relu(), name="relu")
        with pytest.raises(grpc.RpcError, match=r"(?s)RESOURCE_EXHAUSTED.*No space left"):
            fill(RuntimeStub(channel))
        assert_array_equal(network.run({"x": X})["y"], Y)


def test_a_disk_that_fills_up_leaves_networks_serving(start_server, small_disk, tmp_path):
    server = start_server(env={"XDG_CACHE_HOME": str(tmp_path)}, wrapper=small_disk(tmp_path, "20m"))
    filler = Path(f"/proc/{server.process.pid}/root{tmp_path}/filler")
    with server.connect() as client:
        network = client.load_network(relu((4,)), name="relu")
        client.load_network(scale()).unload()  # its program stays in the cache, to be unpacked again
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(20 << 20))
        try:  # a GPU's driver needs no disk
            client.load_network(scale())
        except clinfer.ResourceExhaustedError as error:
            assert "the disk of the server's cache" in str(error)  # noqa: PT017
        assert_array_equal(network.run({"x": X})["y"], Y)
        filler.unlink()
        assert client.load_network(scale()).run({"x": [[21]]})["y"] == 42


def test_the_cache_is_private_and_takes_no_half_written_entry(tmp_path):
    cache = DiskCache(tmp_path / "clinfer" / "programs", "scope")
    cache.put("key", b"program")
    paths = list(tmp_path.rglob("*"))
    assert [path.stat().st_mode & 0o077 for path in paths] == [0, 0, 0]
    whole = paths[-1].read_bytes()
    for length in range(len(whole) + 1):
        paths[-1].write_bytes(whole[:length])
        assert cache.get("key") == (b"program" if length == len(whole) else None)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_program_is_not_taken_from_the_cache(tmp_path):
    cache = DiskCache(tmp_path, "scope")
    cache.put("key", b"program")
    os.chown(next(tmp_path.iterdir()), 4242, -1)
    assert cache.get("key") is None
