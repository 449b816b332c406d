"""Outputs that stay on the device."""

import asyncio
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import clinfer
from clinfer_server import Runtime
from tests.onnx_text import parse
from tests.opencl.harness import noise
from tests.servers import environment, wait_until
from tests.state.models import doubler

DOUBLER = doubler()


def network(runtime, name="doubler", model=DOUBLER, **options):
    try:
        return runtime.network(f"kept-{name}")
    except clinfer.NotFoundError:
        return runtime.load_network(model, name=f"kept-{name}", **options)


@pytest.mark.parametrize("shape", [(1, 3), (40, 50), (0, 3)])
def test_a_kept_output_is_an_input_of_any_network_on_any_backend(runtime, shape):
    x, first = noise(*shape), network(runtime)
    results = first.run({"x": x}, keep=["y"])
    y = results["y"]
    assert isinstance(y, clinfer.DeviceTensor)
    assert (y.shape, y.dtype) == (shape, np.float32)
    np.testing.assert_array_equal(results["z"], -x)
    on_host = network(runtime, "on-host", backends=["cpu"])
    with on_host.submit({"x": y}, keep=["y"]).result()["y"] as again:
        np.testing.assert_array_equal(first.run({"x": again})["y"], 8 * x)
    np.testing.assert_array_equal(y.numpy(), 2 * x)


def test_a_kept_tensor_is_not_copied(client):
    net = network(client)
    y = net.run({"x": noise(40, 50)}, keep=["y"])["y"]
    with net.profile() as profile:
        net.run({"x": y}, keep=["y", "z"])
    assert profile.events
    assert "CopyMemGeneric" not in [event.name for event in profile.events]


def test_kept_tensors_decide_shapes_and_pass_through_segments(in_process):
    text = """g (float[N, M] x, int64[2] shape) => (float[?, ?] y, int64[2, ?] places, int64[2] same) {
        y = Reshape(x, shape); places = NonZero(x); same = Identity(shape)
    }"""
    net = network(in_process, "reshape", parse(text).SerializeToString(), backends=["opencl"])
    x = np.maximum(noise(30, 20), 0)
    doubled = network(in_process).run({"x": x}, keep=["y"])["y"]
    for shape in ([20, 30], [600, 1]):
        kept = net.run({"x": x, "shape": shape}, keep=["same"])["same"]
        results = net.run({"x": doubled, "shape": kept}, keep=["places"])
        np.testing.assert_array_equal(results["y"], 2 * x.reshape(shape))
        np.testing.assert_array_equal(results["places"].numpy(), np.nonzero(x))


def test_kept_inputs_join_batches(in_process):
    net = network(in_process, "batched", max_batch=64)
    given = [noise(1, 40_000, seed=seed) for seed in range(8)]
    kept = [net.run({"x": x}, keep=["y"])["y"] if index % 3 else 2 * x for index, x in enumerate(given)]

    def has_joined():
        with ThreadPoolExecutor(8) as threads, net.profile() as profile:
            results = list(threads.map(lambda y: net.run({"x": y})["z"], kept * 3))
        np.testing.assert_array_equal(results, [-2 * x for x in given * 3])
        return any(event.method == "out of a batch" for event in profile.events)

    wait_until(has_joined, 60)


def test_bad_requests_are_refused_by_name(runtime):
    net, x = network(runtime), noise(2, 2)
    with pytest.raises(clinfer.InvalidArgumentError, match="no output 'w'"):
        net.run({"x": x}, keep=["w"])
    with pytest.raises(clinfer.InvalidArgumentError, match="keep is a list"):
        net.run({"x": x}, keep="y")
    with pytest.raises(clinfer.InvalidArgumentError, match="choose one"):
        net.run({"x": x}, {"y": runtime.shared_tensor((2, 2), "float32")}, keep=["y"])
    y = net.run({"x": x}, keep=["y"])["y"]
    y.release()
    y.release()
    for use in (y.numpy, lambda: net.run({"x": y})):
        with pytest.raises(clinfer.NotFoundError, match="was released"):
            use()


def test_they_count_against_the_limit_and_dropped_ones_are_freed():
    with Runtime(max_device_bytes=8 << 20) as runtime:
        net, x = network(runtime), noise(256, 1024)
        held = []
        with pytest.raises(clinfer.ResourceExhaustedError, match="device memory"):
            held.extend(net.run({"x": x}, keep=["y"])["y"] for _ in range(9))
        assert runtime.statistics().device_tensor_bytes == len(held) << 20 > 0
        held.clear()
        gc.collect()
        for _ in range(30):
            np.testing.assert_array_equal(net.run({"x": x}, keep=["y"])["y"].numpy(), 2 * x)
        assert runtime.statistics().device_tensors == 1


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_they_go_with_a_client_that_is_killed(server, client, transport):
    code = f"""if True:
        import clinfer, sys
        client = clinfer.connect({server.address!r}, transport={transport!r})
        y = client.network("kept-doubler").run({{"x": [[1.0]]}}, keep=["y"])["y"]
        print(y.id, flush=True)
        sys.stdin.read()
    """
    network(client)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], text=True, env=environment(), **pipes) as other:
        key = other.stdout.readline().strip()
        assert client._state.api.read_tensor(key) == 2
        other.kill()

    def is_gone():
        try:
            client._state.api.read_tensor(key)
        except clinfer.NotFoundError:
            return True

    wait_until(is_gone, 5)


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_asyncio(server, client, transport):
    async def main():
        async with clinfer.aio.connect(server.address, transport=transport) as connected:
            net = await connected.network(network(client).name)
            async with (await net.run({"x": [[1.0, 2.0]]}, keep=["y"]))["y"] as y:
                assert (await y.numpy()).tolist() == [[2, 4]]
                assert (await net.run({"x": y}))["y"].tolist() == [[4, 8]]
            with pytest.raises(clinfer.NotFoundError):
                await y.numpy()

    asyncio.run(main())
