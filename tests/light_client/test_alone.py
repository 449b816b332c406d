"""The client with only its three dependencies, each at its oldest version."""

import asyncio
import os
import pkgutil
import pty
import subprocess
import sys
from importlib import import_module
from importlib.metadata import requires, version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import clinfer

DIGITS = Path(__file__).parents[2] / "server/clinfer_server/cli/digits"
X = np.float32([[1, -2, 3], [-4, 5, -6]])


def rectifier(dtype="float32"):
    graph = clinfer.Graph()
    graph.output("y", graph.op("Max", graph.input("x", ("rows", 3), dtype), 0))
    return graph


def test_the_environment_is_at_the_floors():
    floors = dict(each.split(">=") for each in requires("clinfer-client"))
    assert floors == {name: version(name) for name in ("grpcio", "numpy", "protobuf")}
    assert [name for name in ("clinfer_server", "onnx", "rich", "ml_dtypes") if find_spec(name)] == []


def test_every_module_imports():
    names = {each.name for each in pkgutil.walk_packages(clinfer.__path__, "clinfer.")}
    assert len([import_module(name) for name in names - {"clinfer.building.inference"}]) > 40


def test_every_way_to_run(each_client):
    net = each_client.load_network(rectifier())
    expected = np.maximum(X, 0).tolist()
    assert net.run({"x": X})["y"].tolist() == expected
    assert net.run({"x": np.asfortranarray(X)})["y"].tolist() == expected
    assert net.run({"x": np.ones((1 << 19, 3), np.float32)})["y"].sum() == 3 << 19
    with net.bind({"x": X.shape}) as io, net.profile() as profile:
        io.inputs["x"][...] = X
        assert io.run()["y"].tolist() == io.submit().result()["y"].tolist() == expected
    assert "SyncMemGeneric" in [event.name for event in profile.events]
    with pytest.raises(clinfer.InvalidArgumentError, match="expected shape"):
        net.run({"x": X.T})
    net.unload()
    with pytest.raises(clinfer.NotFoundError):
        net.run({"x": X})


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_asyncio(server, transport):
    async def main():
        async with await clinfer.aio.connect(server.address, transport=transport) as client:
            net = await client.load_network(rectifier("int32"), backends=["cpu"])
            return await asyncio.gather(*(net.run({"x": [[n, -n, 0]]}) for n in range(8)))

    assert [each["y"].tolist() for each in asyncio.run(main())] == [[[n, 0, 0]] for n in range(8)]


def test_sequences_and_device_tensors(each_client):
    graph = clinfer.Graph()
    total = graph.call(rectifier(), {"x": graph.input("x", (1, 3))})["y"] + graph.input("past", (1, 3))
    graph.output("y", total)
    graph.output("present", total)
    net = each_client.load_network(graph, state={"past": "present"})
    kept = each_client.load_network(rectifier()).run({"x": X[:1]}, keep=["y"])["y"]
    with net.sequence() as sequence:
        assert [sequence.run({"x": x})["y"].tolist() for x in (kept, X[1:])] == [[[1, 0, 3]], [[1, 5, 3]]]


def test_strings(each_client):
    graph = clinfer.Graph()
    graph.output("y", graph.op("StringConcat", graph.input("x", (None,), object), "é"))
    net = each_client.load_network(graph, backends=["cpu"])
    assert net.run({"x": ["caf", ""]})["y"].tolist() == ["café", "é"]


def test_a_chain_is_built_without_onnx(client):
    graph = clinfer.Graph()
    frames = graph.op("Cast", graph.input("frame", ("batch", 16, 16, 1), "uint8"), to=np.float32) / 255
    small = graph.pool(graph.conv(frames, np.ones((1, 1, 1, 1)), layout="NHWC"), "average", 2, layout="NHWC")
    [logits] = graph.call(DIGITS / "digits.onnx", {"image": graph.reshape(small, (-1, 1, 8, 8))}).values()
    graph.output("digit", digit := graph.op("ArgMax", logits, axis=1, keepdims=0))
    assert (small.dtype, small.shape, digit.dtype) == (np.float32, None, np.int64)
    with np.load(DIGITS / "held_out.npz") as held_out:
        images, labels = held_out["image"][:8, 0, :, :, None], held_out["label"][:8]
    net = client.load_network(graph, backends=["cpu"])
    assert net.run({"frame": np.uint8(images * 255).repeat(2, 1).repeat(2, 2)})["digit"].tolist() == [*labels]


def test_external_weights_are_uploaded(client, tmp_path):
    (tmp_path / "whole.onnx").write_bytes(rectifier().to_onnx())
    split = "onnx.save(onnx.load('whole.onnx'), 'split.onnx', save_as_external_data=True, size_threshold=0)"
    subprocess.run([os.environ["SERVER_PYTHON"], "-c", f"import onnx; {split}"], cwd=tmp_path, check=True)
    with pytest.raises(clinfer.ExternalWeightsError):
        client.load_network((tmp_path / "split.onnx").read_bytes())
    net = client.load_network(tmp_path / "split.onnx", backends=["cpu"])
    assert net.run({"x": X})["y"].tolist() == np.maximum(X, 0).tolist()


def test_the_progress_bar(client, monkeypatch):
    screen, terminal = pty.openpty()
    with os.fdopen(terminal, "w") as stderr, os.fdopen(screen, "rb", 0) as shown:
        monkeypatch.setattr(sys, "stderr", stderr)
        client.load_network(DIGITS / "digits.onnx", backends=["cpu"], progress=True)
        assert b"=] 100%" in shown.read(4096)
