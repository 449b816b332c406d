"""One server on two OpenCL devices, of which one may be lost."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clinfer
from tests import layers
from tests.servers import ServerProcess, wait_until

X = np.arange(8, dtype=np.float32).reshape(2, 4)


def doubler():
    graph = clinfer.Graph()
    graph.output("y", graph.input("x", ("n", 4)) * np.float32(2))
    return graph


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layer")
    layers.compiled(Path(__file__).with_name("faulty_driver.c"), folder)
    return folder / "faulty_driver.so"


@pytest.fixture
def start(layer, tmp_path):
    def start(*arguments, **variables):
        faults = {"OPENCL_LAYERS": str(layer), "FAULTS": str(tmp_path), "POCL_DEVICES": "pthread pthread"}
        return ServerProcess("--drain-seconds", 1, *arguments, env=faults | variables)

    return start


def load_three(client):
    """On the first device, on the second, and on both, with the second preferred."""
    names = {"first": ["0"], "second": ["1"], "both": ["1", "cpu"]}
    return [client.load_network(doubler(), name=name, devices=devices) for name, devices in names.items()]


def test_replicas_share_a_queue_and_imports(start, tmp_path):
    (tmp_path / "m.onnx").write_bytes(doubler().to_onnx())
    (settings := tmp_path / "settings.toml").write_text('networks.m.devices = ["1"]')
    arguments = tmp_path / "m.onnx", "--config", settings, "--device", "cpu", "--device", "cpu"
    with start(*arguments) as server, server.connect() as client, ThreadPoolExecutor(8) as pool:
        first, second, both = load_three(client)
        everywhere = client.load_network(doubler(), name="everywhere", max_batch=8)
        networks = first, second, both, everywhere, client.network("m")
        assert [each.info.settings["devices"] for each in networks] == ["0", "1", "1,0", "0,1", "1"]
        with pytest.raises(clinfer.NotFoundError, match="no open device matches 'gpu'"):
            client.load_network(doubler(), devices=["gpu"])

        kept = first.run({"x": X}, keep=["y"])["y"]
        assert_array_equal(both.run({"x": kept}, keep=["y"])["y"].numpy(), 4 * X)

        io = both.bind({"x": X.shape})
        io.run()
        # With the preferred device held, the same imports go to the other.
        (tmp_path / "hang1").touch()
        held = pool.submit(both.run, {"x": X})
        wait_until(lambda: server.metric("clinfer_running_requests", network="both") == 1)
        for step in range(6):
            if step == 3:
                assert not held.done()
                (tmp_path / "hang1").unlink()
                assert_array_equal(held.result()["y"], 2 * X)
            io.inputs["x"][...] = X + step
            io.run()
            assert_array_equal(io.outputs["y"], 2 * (X + step))

        results = pool.map(lambda step: everywhere.run({"x": X + step})["y"], range(300))
        assert_array_equal(list(results), [2 * (X + step) for step in range(300)])
        assert server.metric("clinfer_batches_total", network="everywhere") > 0
        for network in networks:
            network.unload()
        assert server.stop() == 0


@pytest.mark.parametrize("fault", ["lost1", "hang1"])
def test_a_lost_device_takes_only_its_own_networks(start, tmp_path, fault):
    with (
        ThreadPoolExecutor(2) as pool,
        start("--max-run-seconds", 2, CLINFER_DEVICE="portable computing; 1") as server,
        server.connect() as client,
    ):
        first, second, both = load_three(client)
        (tmp_path / fault).touch()
        struck = [pool.submit(both.run, {"x": X}), pool.submit(second.run, {"x": X})]
        wait_until(client.load_failures)
        wait_until(lambda: client.network("both").info.settings["devices"] == "0")
        assert list(client.load_failures()) == ["second"]
        for network in (first, both, client.load_network(doubler(), name="later")):
            assert_array_equal(network.run({"x": X})["y"], 2 * X)
        with pytest.raises(clinfer.NotFoundError, match="was lost"):
            second.run({"x": X})
        with pytest.raises(clinfer.UnavailableError, match="was lost"):
            client.load_network(doubler(), devices=["1"])
        both.unload()
        assert server.stop() == 0
        assert isinstance(struck[1].exception(), clinfer.Error)
