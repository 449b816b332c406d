"""`clinfer run` on text and image files."""

import json
from pathlib import Path

import numpy as np

from tests.media import models


def test_image_files_are_labelled(command, tmp_path):
    folder = models.classifier(tmp_path / "colours")
    Path("green.jpg").write_bytes(models.saved(np.full((9, 20, 3), [0, 255, 0], "uint8"), "JPEG"))
    Path("blue.png").write_bytes(models.saved(np.full((30, 20, 3), [0, 0, 255], "uint8")))
    printed = command("run", folder, "green.jpg", "blue.png", "--backends", "cpu").out
    assert "\n0: green (2.429); blue (" in printed
    assert "\n1: blue (2.64); green (-2.036); red (-2.118)\n" in printed
    np.save("ones.npy", np.ones((1, 3, 14, 14), "float32") * np.float32([1, 3, 2])[:, None, None])
    logits = json.loads(command("run", folder, "ones.npy", "--backends", "cpu", "--json").out)["logits"]
    assert logits["classes"][0][0] == {"label": "green", "score": 3}
    bare = command("run", folder / "model.onnx", "blue.png", "--backends", "cpu")
    assert "blue.png is an image, and this network takes only tensors" in bare.err


def test_text(command, tmp_path):
    folder = models.embedder(tmp_path / "embedder", **{"modules.json": None})
    options = ["--text", "a b", "--text", "c " * 50, "--truncate", "--pooling", "cls", "--backends", "cpu"]
    outputs = json.loads(command("run", folder, *options, "--json").out)
    assert outputs["token_count"]["data"] == [4, models.MAX_LENGTH]
    np.testing.assert_allclose(outputs["embedding"]["data"][0], models.hidden("ab")[0], atol=1e-5)


def test_a_name_without_a_slash_is_the_servers_network(command, tmp_path):
    models.embedder(tmp_path / "embedder")
    by_name = command("run", "embedder", "--text", "a")
    assert "no network" in by_name.err
    assert "write ./embedder" in by_name.err
    assert "embedding float32 [1, 8]" in command("run", "./embedder", "--text", "a", "--backends", "cpu").out
