"""External weights, reloads, and shapes that a binding works out."""

import numpy as np
import onnx
import pytest

import clinfer
from clinfer_server import Runtime

WEIGHTS = np.arange(1000, dtype="float32")


def adding(weights):
    graph = clinfer.Graph()
    graph.output("y", graph.input("x", (1,)) + weights)
    return graph.to_onnx()


@pytest.fixture
def split(tmp_path):
    """As PyTorch's exporter writes a model."""
    (folder := tmp_path / "model").mkdir()
    model = onnx.load_from_string(adding(WEIGHTS))
    onnx.save(model, folder / "split.onnx", save_as_external_data=True, location="split.onnx.data")
    return folder / "split.onnx"


def test_external_weights_are_uploaded_with_their_model(client, split):
    assert client.validate_network(split, backends=["cpu"]).weight_bytes == WEIGHTS.nbytes
    net = client.load_network(split, backends=["cpu"])
    assert (net.name, net.run({"x": [1]})["y"].tolist()) == ("split", (WEIGHTS + 1).tolist())
    net.unload()


def test_bytes_have_no_folder_for_external_weights(client, split):
    with pytest.raises(clinfer.ExternalWeightsError, match=r"split\.onnx\.data"):
        client.load_network(split.read_bytes())


@pytest.mark.parametrize("location", ["missing", "../outside", "link", "short"])
def test_only_whole_weights_in_the_models_folder_are_uploaded(client, split, location):
    (outside := split.parent.with_name("outside")).write_bytes(WEIGHTS.tobytes())
    split.with_name("link").symlink_to(outside)
    split.with_name("short").write_bytes(b"1234")
    model = onnx.load(split, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    split.write_bytes(model.SerializeToString())
    with pytest.raises(clinfer.InvalidModelError, match=r"external (weights|file)"):
        client.load_network(split)


def test_a_reload_reads_the_servers_file_again(start_server, tmp_path):
    (path := tmp_path / "adder.onnx").write_bytes(adding(1))
    with start_server(path, "--backends=cpu").connect() as client:
        path.write_bytes(adding(2))
        assert client.reload_network("adder").run({"x": [1]})["y"] == 3
    with Runtime(backends=["cpu"]) as runtime, pytest.raises(clinfer.UnsupportedError, match="load_network"):
        runtime.reload_network("adder")


def test_a_named_size_is_given_to_bind_once(client):
    graph = clinfer.Graph()
    graph.output("y", graph.input("a", ("rows", "n")) + graph.input("b", ("n",)))
    net = client.load_network(graph, backends=["cpu"])
    with net.bind({"a": (2, 5)}) as io:
        assert io.inputs["b"].shape == (5,)
    with net.bind({"a": (2, 5), "b": (1,)}) as io:
        assert io.inputs["b"].shape == (1,)
    with pytest.raises(clinfer.InvalidArgumentError, match=r"'a' has the open shape \[rows, 5\]"):
        net.bind({"b": (5,)})
    net.unload()


def test_an_address_is_a_host_and_a_port():
    with pytest.raises(clinfer.InvalidArgumentError, match="got 8001"):
        clinfer.connect(8001)
