"""The networks and requests of the traffic benchmark."""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks import triton_peer
from benchmarks.inputs import example_values
from clinfer.shapes import guess_shape, narrowed
from clinfer.tensor_info import TensorInfo
from clinfer_server.cli.mixed_shapes import draw_shapes, is_mixed, parse_mixed_shapes

MAX_BATCH = 32
MIXED_REQUESTS = 256
TOKENS = "1x8-256"
VALUES = {"attention_mask": 1, "token_type_ids": 0, "input1": 1}
"""Every token counts, and all are of one sentence. input1 is the mask of gpu_models.py's encoders."""


@dataclass(frozen=True)
class Network:
    path: Path
    peer: triton_peer.Model
    requests: Sequence[dict]

    @property
    def name(self):
        return self.peer.name


@dataclass(frozen=True)
class Case:
    """Clients are dealt to the networks in turn."""

    title: str
    networks: Sequence[Network]
    shared: bool = False


def file_case(path, shape_options, values):
    """An ONNX file, beside ONNX Runtime. With no shapes given, an input of token ids has mixed lengths."""
    peer = triton_peer.onnx_model(path.resolve(), MAX_BATCH)
    names = [tensor.name for tensor in peer.inputs]
    shapes = {name: sizes for name, sizes in parse_mixed_shapes(shape_options).items() if name in names}
    if not shapes and "input_ids" in names:
        shapes = parse_mixed_shapes([f"input_ids={TOKENS}"])
    return Case(path.stem, [Network(path, peer, _requests(peer.inputs, shapes, VALUES | values))])


def gpu_cases(folder, images, texts):
    """`images` and `texts` each name two networks of gpu_models.py. The first is also timed alone."""
    images = [_gpu_network(folder, name, np.float32, ["1x3x224x224"]) for name in images]
    texts = [_gpu_network(folder, name, np.int64, [TOKENS, TOKENS]) for name in texts]
    return {
        "images": Case(f"images, {images[0].name}", images[:1]),
        "texts": Case(f"texts, {texts[0].name}", texts[:1]),
        "four": Case("four networks", images + texts),
        "shared": Case(f"shared memory, {images[0].name}", images[:1], shared=True),
    }


def export_missing(networks):
    """In another process, since every client would import PyTorch if this one did."""
    if missing := [network for network in networks if not network.path.exists()]:
        names = [network.name for network in missing]
        command = [sys.executable, "-m", "benchmarks.gpu_models", missing[0].path.parent, *names]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"the export failed:\n{done.stderr}")


def _gpu_network(folder, name, dtype, sizes):
    shapes = parse_mixed_shapes([f"input{i}={text}" for i, text in enumerate(sizes)])
    inputs = [
        TensorInfo(key, np.dtype(dtype), tuple(size if isinstance(size, int) else None for size in shape))
        for key, shape in shapes.items()
    ]
    outputs = [TensorInfo("output", np.dtype(np.float32), (1, None))]
    peer = triton_peer.Model(
        name, "benchmarks.triton_cuda_graphs", name, inputs, outputs, MAX_BATCH, is_mixed(shapes), instances=2
    )
    return Network(folder / f"{name}.onnx", peer, _requests(inputs, shapes, VALUES))


def _requests(inputs, shapes, values):
    """Floats get a scale and an offset for each request, so that no two answers are alike."""
    random, requests = np.random.default_rng(0), []
    for drawn in islice(draw_shapes(inputs, shapes, 0), MIXED_REQUESTS if is_mixed(shapes) else MAX_BATCH):
        request = {}
        for tensor in inputs:
            x = example_values(tensor, guess_shape(narrowed(tensor, inputs, drawn)), values, random)
            if tensor.dtype.kind == "f" and tensor.name not in values:
                x *= random.uniform(0.5, 2)
                x += random.normal(size=x.shape[:2] + (1,) * (x.ndim - 2))
            request[tensor.name] = x
        requests.append(request)
    return requests
