"""NVIDIA's targets as they are on an H100, and models that reach each of their kernels."""

import numpy as np

import clinfer
from clinfer_server.backends.opencl.compiler.target import Hardware
from clinfer_server.backends.opencl.targets.choice import GPUS
from clinfer_server.backends.opencl.targets.gpu import matmul, tilings
from tests.opencl.harness import noise

H100 = Hardware(132, 4, max_group_size=1024, local_memory=48 << 10)
MMA, HOPPER = (GPUS[name].target_for(H100) for name in ("mma", "hopper"))


def prefer_tilings(monkeypatch, kind):
    """Matmuls get only tilings of that class, if they have any."""

    def ranked(space, problem):
        every = tilings.ranked(space, problem)
        return [tiling for tiling in every if type(tiling) is kind] or every[:1]

    monkeypatch.setattr(matmul, "ranked", ranked)


def attention(head, *, queries="queries", keys="keys", axis=-1, zeroes_nan=False, between=None):
    graph = clinfer.Graph()
    q, k = graph.input("q", (2, 3, queries, head)), graph.input("k", (2, 3, keys, head))
    v, mask = graph.input("v", (2, 3, keys, head)), graph.input("mask", (2, 1, queries, keys))
    scores = graph.op("MatMul", q, graph.op("Transpose", k, perm=[0, 1, 3, 2])) * head**-0.5 + mask
    weights = graph.op("Softmax", scores, axis=axis)
    if zeroes_nan:
        weights = graph.op("Where", graph.op("IsNaN", weights), np.float32(0), weights)
    graph.output("y", graph.op("MatMul", graph.op(between, weights) if between else weights, v))
    return graph.to_onnx()


def attention_inputs(head, queries, keys):
    mask = np.where(noise(2, 1, queries, keys) > 1, -np.inf, 0).astype(np.float32)
    mask[0, 0, 0], mask[1, 0, :, : keys // 2] = -np.inf, -np.inf
    q, k, v = (noise(2, 3, n, head, seed=seed) for seed, n in enumerate((queries, keys, keys)))
    return {"q": q * 3, "k": k, "v": v, "mask": mask}


def bottleneck():
    """No size is a multiple of a tile, and a work-group gets several tiles. K is one step, then many."""
    graph = clinfer.Graph()
    first = graph.relu(graph.conv(graph.input("x", ("batch", 8, 61, "width")), noise(24, 8, 1, 1)))
    second = graph.relu(graph.conv(first, noise(72, 24, 1, 1) / 5, noise(72)))
    third = graph.relu(graph.conv(second, noise(264, 72, 3, 3) / 25, noise(264), padding=1))
    graph.output("y", graph.conv(third, noise(24, 264, 1, 1) / 16) + first)
    return graph.to_onnx(), {"x": noise(19, 8, 61, 67)}


def similarities():
    """A batched matmul of two computed operands, with an infinity in each."""
    graph = clinfer.Graph()
    a, b = (graph.relu(graph.input(name, ("batch", rows, 136))) for name, rows in (("a", 150), ("b", 44)))
    graph.output("y", a @ graph.op("Transpose", b, perm=[0, 2, 1]))
    feeds = {"a": noise(300, 150, 136), "b": noise(300, 44, 136)}
    feeds["a"][299, 149, 135] = feeds["b"][7, 43, 0] = np.inf
    return graph.to_onnx(), feeds


def one_matmul(rows, weights):
    graph = clinfer.Graph()
    graph.output("y", graph.op("MatMul", graph.input("x", (rows, len(weights))), weights))
    return graph.to_onnx()


def small_layers(side, batch=1):
    """Layers that each take less time than a launch, and so go into a persistent kernel."""
    graph = clinfer.Graph()
    tensor = graph.input("x", (batch, 32, side, side))
    for layer in range(12):
        tensor = tensor + graph.relu(graph.conv(tensor, noise(32, 32, 3, 3, seed=layer) / 30, padding=1))
        tensor = graph.softmax(tensor, axis=1) * 8 if layer % 4 == 3 else tensor
    graph.output("y", tensor)
    # A kernel too large for the persistent kernel leaves other contents in local memory before the next run.
    graph.output("wide", graph.conv(tensor, noise(2048, 32, 3, 3) / 30, padding=1))
    return graph.to_onnx()
