"""Tiny networks that the runtime's tests share, so that few kernels are compiled."""

from itertools import groupby

import numpy as np

import clinfer
from tests import onnx_text

IMAGE = np.float32([1, 5, 2, 3, 8, 7, 3, 6, 3, 3, 9, 1]).reshape(1, 3, 4, 1)
FILTERED = np.float32([23, 41, 33, 21, 44, 65, 76, 52, 82, 85, 79, 42]).reshape(1, 3, 4, 1)


def convolution():
    graph = clinfer.Graph()
    weights = np.float32([[4, 5, 6], [0, 0, 0], [3, 2, 1]]).reshape(1, 3, 3, 1)
    graph.output(
        "y", graph.conv(graph.input("x", IMAGE.shape), weights, padding=1, layout="NHWC", name="conv")
    )
    return graph


def scale(factor=2):
    """y = x * factor, with open sizes."""
    graph = clinfer.Graph()
    graph.output("y", graph.mul(graph.input("x", ("rows", "columns")), factor, name="scale"))
    return graph


def parse(text, opset=21):
    return onnx_text.parse(text, opset).SerializeToString()


LOOK_UP = parse(
    """g (int64[N] index) => (float[N] y) <float[4] table = {10, 20, 30, 40}> {
        [gather] y = Gather(table, index)
    }"""
)

COUNT = parse(
    """g (int64 iterations, float x) => (float y) <float one = {1}, bool yes = {1}> {
        y = Loop(iterations, yes, x) <body = each (int64 i, bool go, float before) => (bool on, float after) {
            on = Identity(go)
            after = Add(before, one)
        }>
    }"""
)

ROW_LOOP = parse(
    """g (float[N, 1] x) => (float[N, 1] y) <float one = {1}, bool yes = {1}> {
        most = ReduceMax<keepdims = 0>(x)
        iterations = Cast<to = 7>(most)
        y = Loop(iterations, yes, x) <body = each (int64 i, bool go, float[N, 1] a)
            => (bool on, float[N, 1] b) {
            on = Identity(go)
            b = Add(a, one)
        }>
    }"""
)


def shared(runtime, values, offset=0):
    values = np.asarray(values)
    tensor = runtime.shared_memory(offset + values.nbytes).tensor(values.shape, values.dtype, offset)
    tensor.array[...] = values
    return tensor


def event_names(network, run):
    """A device may take several kernels for one operator, so a name that repeats counts once."""
    with network.profile() as profile:
        run()
    return [name for name, _ in groupby(event.name for event in profile.events)]
