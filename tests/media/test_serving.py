"""Folders and settings as `clinfer serve` finds them, and the Open Inference Protocol."""

import base64

import numpy as np

from clinfer_server.serving.models.scan import scan
from clinfer_server.serving.models.versions import Model
from tests.docs.pages import ROOT, blocks
from tests.http.calls import call
from tests.media import models
from tests.media.models import frame, saved

PHOTO = frame(30, 50)


def infer(server, network, name, strings, outputs=()):
    tensor = {"name": name, "datatype": "BYTES", "shape": [len(strings), 1], "data": strings}
    answer = call(server, f"/v2/models/{network}/infer", {"inputs": [tensor], "outputs": list(outputs)})
    return {each["name"]: np.reshape(each["data"], each["shape"]) for each in answer.json["outputs"]}


def test_a_front_end_does_the_work_for_http(served):
    outputs = infer(served, "embedder", "text", ["a b"], [{"name": "embedding"}])
    np.testing.assert_allclose(outputs["embedding"], [models.embedding("ab")], atol=1e-5)
    outputs = infer(served, "classifier", "image", [base64.b64encode(saved(PHOTO)).decode()])
    np.testing.assert_allclose(outputs["seen"], [models.seen(PHOTO)], atol=1e-5)
    (front_end,) = served.front_ends()
    libraries = " ".join(mapping.path for mapping in front_end.memory_maps())
    assert "tokenizers" in libraries
    assert "PIL" in libraries


def test_the_manuals_settings_and_the_names_in_a_repository(tmp_path, start_server):
    (block,) = blocks(ROOT / "docs/text-and-images.md", "toml")
    repository = models.write(
        tmp_path / "models",
        {"mobilenet.onnx": models.echo((1, 8, 8, 3)), "yolo.onnx": models.echo(dtype="float16")},
    )
    models.write(tmp_path, {"settings.toml": block.text.encode(), "labels.txt": b"r\ng\nb\n"})
    files = {"modules.json": None, "onnx/model_fp16.onnx": models.encoder(), "onnx/model.onnx": b""}
    models.embedder(repository / "embedder", **files)
    export = models.classifier(tmp_path / "export")
    server = start_server(repository, export, "--config", tmp_path / "settings.toml", "--backends=cpu")
    with server.connect() as client:
        inputs = {network.name: network.inputs[0].name for network in client.networks()}
        assert inputs == {"embedder": "text", "mobilenet": "image", "yolo": "image", "model": "pixel_values"}
        embedding = client.network("embedder").run({"text": "a"})["embedding"]
        np.testing.assert_allclose(embedding, [models.embedding("a")], atol=1e-5)
        assert client.network("mobilenet").outputs[0].labels == ("r", "g", "b")
        seen = client.network("yolo").run({"image": np.zeros_like(PHOTO)})["seen"]
        np.testing.assert_allclose(seen[0, 0, :, 0] * 255, [114] * 128 + [0] * 384 + [114] * 128, atol=0.1)


def test_a_folder_leaves_its_name_to_a_models_file(tmp_path):
    models.write(tmp_path, {"beside.onnx": models.echo(), "versioned/1/model.onnx": models.echo()})
    for name in ("beside", "named", "alone", "more/versioned"):
        models.classifier(tmp_path / name)
    choices = scan([tmp_path / "more", tmp_path], {"named": tmp_path / "named/model.onnx"})
    served = {name: each.models for name, each in choices.items() if each.models}
    assert served == {
        "beside": [Model(tmp_path / "beside.onnx")],
        "named": [Model(tmp_path / "named/model.onnx")],
        "versioned": [Model(tmp_path / "versioned/1/model.onnx")],
        "alone": [Model(tmp_path / "alone")],
    }
