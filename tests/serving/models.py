"""The few tiny models that the serving tests share."""

import numpy as np
import onnx.parser

import clinfer

X = np.float32([-1, 2, -3, 4])
Y = np.float32([0, 2, 0, 4])
FOR_EVER = 2**62


def relu(shape=("n",), dtype="float32"):
    graph = clinfer.Graph()
    graph.output("y", graph.relu(graph.input("x", shape, dtype)))
    return graph


def identity(shape, dtype):
    graph = clinfer.Graph()
    graph.output("y", graph.op("Identity", graph.input("x", shape, dtype)))
    return graph


def counter():
    """Counts to its input one step at a time, so a request can be made as slow as a test needs."""
    return onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17]>
        counter (int64 steps) => (int64 count) <bool go = {1}, int64 zero = {0}, int64 one = {1}> {
            count = Loop(steps, go, zero) <body = step (int64 i, bool on, int64 n) => (bool ok, int64 next) {
                ok = Identity(on)
                next = Add(n, one)
            }>
        }
    """).SerializeToString()
