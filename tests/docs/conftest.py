"""A folder with a tiny dummy for each file that the manual names, and a server that was started there."""

import shutil

import numpy as np
import pytest

import clinfer
from tests.digits import IMAGES, MODEL
from tests.media import models as media
from tests.servers import ServerProcess


def classifier():
    graph = clinfer.Graph()
    pixels = graph.input("pixel_values", ("batch", 3, 224, 224))
    graph.output("logits", graph.op("ReduceMax", pixels, graph.constant([2, 3]), keepdims=0))
    return graph


def encoder():
    graph = clinfer.Graph()
    ids, mask = (graph.input(name, ("batch", "length"), "int64") for name in ("input_ids", "attention_mask"))
    graph.output("hidden", ids * mask)
    return graph


def difference():
    graph = clinfer.Graph()
    a, b, c = (graph.input(name, (12,)) for name in "abc")
    graph.output("out", graph.sub(c, graph.add(a, b, name="add"), name="sub"))
    return graph


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    models = {
        **dict.fromkeys(("resnet50", "better", "models/resnet50/1/model"), classifier()),
        **dict.fromkeys(("model", "models/detector.v2", "model_repository/a/1/model"), difference()),
        "models/minilm": encoder(),
    }
    for name, graph in models.items():
        (path := folder / f"{name}.onnx").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(graph.to_onnx())
    shutil.copy(MODEL, folder)
    (folder / "cat.jpg").write_bytes(media.saved(media.frame(30, 40), "JPEG"))
    tokens = np.ones((1, 5), "int64")
    np.save(folder / "image.npy", IMAGES[:1])
    np.save(folder / "ids.npy", tokens)
    np.savez(folder / "tokens.npz", input_ids=tokens, attention_mask=tokens)
    return folder


@pytest.fixture(scope="package")
def served(folder):
    named = (f"{make.__name__}={make(folder / make.__name__)}" for make in media.FOLDERS)
    with ServerProcess(folder / "models", *named, "--named-shm=copy") as server:
        yield server
        assert "Traceback" not in server.log, server.log
