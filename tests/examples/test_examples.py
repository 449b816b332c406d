import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import clinfer
from tests.digits import IMAGES, LABELS, MODEL
from tests.servers import environment

ROOT = Path(__file__).parents[2]


def example(name, *arguments, **variables):
    command = [sys.executable, ROOT / "examples" / name, *map(str, arguments)]
    return subprocess.check_output(command, text=True, env=environment(**variables), timeout=120).splitlines()


@pytest.fixture
def digits(client):
    network = client.load_network(MODEL)
    yield network
    network.unload()


def test_classify_image(server, digits, tmp_path):
    names = ["zéro", "un", "deux", "trois", "quatre", "cinq", "six", "sept", "huit", "neuf"]
    (tmp_path / "labels.txt").write_text("\r\n".join(names) + "\r\n\r\n", "utf-8-sig")
    zero = np.uint8(IMAGES[LABELS == 0][0, 0] * 255)
    Image.fromarray(zero).resize((64, 64), Image.Resampling.NEAREST).convert("RGB").save(
        tmp_path / "zero.png"
    )
    lines = example(
        *("classify_image.py", digits.name, tmp_path / "zero.png", "--labels", tmp_path / "labels.txt"),
        *("--mean=0", "--std=1", "--address", server.address),
    )
    assert lines[0].split()[1] == "zéro"


def test_embed_text(server, client, tmp_path):
    vectors = {"[PAD]": [9, 9], "cat": [1, 0], "kitten": [4, 3], "tax": [0, 1]}
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vectors)}, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    graph = clinfer.Graph()
    ids = graph.input("input_ids", ("batch", "length"), "int64")
    graph.output("hidden", graph.op("Gather", graph.constant(list(vectors.values()), "float32"), ids))
    encoder = client.load_network(graph)
    texts = ("cat", "tax tax tax", "kitten", "cat tax")
    lines = example(
        "embed_text.py", encoder.name, tmp_path / "tokenizer.json", *texts, "--address", server.address
    )
    assert lines == [" 0.800  kitten", " 0.707  cat tax", " 0.000  tax tax tax"]


def test_camera_pipeline(server, client):
    lines = example("camera_pipeline.py", "--frames=3", "--address", server.address)
    assert sorted(lines) == [
        f"camera {camera}, frame {frame}: the line is in column {100 * camera + frame}"
        for camera in range(2)
        for frame in range(3)
    ]
    assert server.metric("clinfer_copied_bytes_total", network="brightest-column") == 0
    client.network("brightest-column").unload()


def test_stubs_only(server, digits, tmp_path):
    """Fresh stubs hide the real package, so nothing else of it can be used."""
    outputs = (f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}")
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, "clinfer/v1/runtime.proto"]
    subprocess.run(protoc, cwd=ROOT / "proto", check=True)
    (tmp_path / "clinfer/__init__.py").touch()
    assert example("stubs_only.py", server.address, PYTHONPATH=str(tmp_path)) == ["it is a 7"]
