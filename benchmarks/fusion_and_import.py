"""What fusion and imported memory each gain: three networks through a server, with each on and off.

python -m benchmarks.fusion_and_import      # it builds its own networks, with random weights
"""

import argparse
import math
import time
from functools import partial
from statistics import median

import numpy as np

import clinfer
from tests.servers import ServerProcess

random = np.random.default_rng(0)


def weights(*shape, fan_in=1):
    return random.standard_normal(shape, np.float32) / math.sqrt(fan_in)


def frame_preparation(g):
    """A 1080p frame of bytes to normalised planes."""
    x = g.op("Cast", g.input("x", (1, 1080, 1920, 3), "uint8"), to=np.float32)
    return g.op("Clip", (g.op("Transpose", x, perm=[0, 3, 1, 2]) / 255 - weights(3, 1, 1)) * 4, -3, 3)


def inverted_residuals(g):
    """Four blocks as in EfficientNet, with SiLU."""

    def silu(y):
        return y * g.sigmoid(y)

    x = g.input("x", (1, 32, 112, 112))
    for _ in range(4):
        y = silu(g.conv(x, weights(128, 32, 1, 1, fan_in=32), weights(128)))
        y = silu(g.conv(y, weights(128, 1, 3, 3, fan_in=9), weights(128), padding=1, groups=128))
        x = x + g.conv(y, weights(32, 128, 1, 1, fan_in=128), weights(32))
    return x


def feed_forward_layers(g):
    """Four of a transformer's, with GELU spelled out as exporters write it."""
    x = g.input("x", (1, 256, 384))
    for _ in range(4):
        y = g.dense(x, weights(384, 1536, fan_in=384), weights(1536))
        y = y * 0.5 * (g.op("Erf", y / math.sqrt(2)) + 1)
        y = g.dense(y, weights(1536, 384, fan_in=1536), weights(384))
        x = g.op("LayerNormalization", x + y, weights(384), weights(384))
    return x


def median_times(calls, rounds):
    """Each call's median in ms, over alternating turns of five."""
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            for _ in range(5):
                started = time.perf_counter()
                call()
                own.append(time.perf_counter() - started)
    return [median(own) * 1e3 for own in times]


def measure(client, build, rounds):
    graph = clinfer.Graph()
    graph.output("y", build(graph))
    networks = [client.load_network(graph, name=f"fusion {on}", fusion=on) for on in (False, True)]
    (info,) = networks[0].inputs
    x = (random.random(info.shape) * (255 if info.dtype == np.uint8 else 1)).astype(info.dtype)
    bindings = [network.bind() for network in networks]
    for io in bindings:
        io.inputs["x"][...] = x
    calls = [*(partial(network.run, {"x": x}) for network in networks), *(io.run for io in bindings)]
    expected = calls[0]()["y"]
    for call in calls:
        assert np.linalg.norm(call()["y"] - expected) <= 1e-4 * np.linalg.norm(expected)
    times = median_times(calls, rounds)
    kernels = " to ".join(str(len(network.placement)) for network in networks)
    cells = [*(f"{ms:.3f}" for ms in times), f"{times[2] / times[3]:.2f}x", f"{times[1] / times[3]:.2f}x"]
    print(f"| {build.__name__.replace('_', ' ')} | {kernels} | {' | '.join(cells)} |", flush=True)
    for network in networks:
        network.unload()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=10)
    rounds = parser.parse_args().rounds
    with ServerProcess("--backends", "opencl") as server, server.connect() as client:
        print(
            "| network | kernels | neither ms | fusion ms | import ms | both ms | fusion buys | import buys |"
        )
        print("| --- | --- | --- | --- | --- | --- | --- | --- |")
        for build in (frame_preparation, inverted_residuals, feed_forward_layers):
            measure(client, build, rounds)


if __name__ == "__main__":
    main()
