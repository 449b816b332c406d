"""Networks of a real size, with random weights and an open batch. Each takes "x"."""

import math

import numpy as np

import clinfer


def _weights(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32") / math.sqrt(math.prod(shape[1:]))


def mobilenet():
    """The layers of MobileNet v1."""
    graph = clinfer.Graph()

    def conv(x, shape, stride=1, group=1):
        options = {"strides": [stride] * 2, "pads": [shape[-1] // 2] * 4, "group": group}
        return graph.relu(graph.op("Conv", x, _weights(*shape), _weights(shape[0]), **options))

    x, channels = conv(graph.input("x", ("batch", 3, 224, 224)), (32, 3, 3, 3), 2), 32
    for wider in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        x = conv(x, (channels, 1, 3, 3), 2 if 64 <= channels < wider else 1, channels)
        x, channels = conv(x, (wider, channels, 1, 1)), wider
    pooled = graph.op("Flatten", graph.op("GlobalAveragePool", x))
    graph.output("y", graph.op("MatMul", pooled, _weights(1024, 1000)))
    return graph.to_onnx()


def encoder(width=384, heads=12):
    """The six layers of MiniLM, for any length."""
    graph = clinfer.Graph()
    x = graph.input("x", ("batch", "length", width))

    def dense(x, before=width, after=width):
        return graph.op("MatMul", x, _weights(before, after)) + _weights(after)

    def by_head(x, *perm):
        split = graph.op("Reshape", dense(x), np.int64([0, 0, heads, width // heads]))
        return graph.op("Transpose", split, perm=perm)

    for _ in range(6):
        scores = graph.op("Softmax", graph.op("MatMul", by_head(x, 0, 2, 1, 3), by_head(x, 0, 2, 3, 1)))
        mixed = graph.op("Transpose", graph.op("MatMul", scores, by_head(x, 0, 2, 1, 3)), perm=(0, 2, 1, 3))
        x = x + dense(graph.op("Reshape", mixed, np.int64([0, 0, width])))
        x = graph.op("LayerNormalization", x, _weights(width))
        x = x + dense(graph.relu(dense(x, after=4 * width)), before=4 * width)
        x = graph.op("LayerNormalization", x, _weights(width))
    graph.output("y", x)
    return graph.to_onnx()
