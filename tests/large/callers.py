"""What the client processes of the measurements do."""

import time
from contextlib import contextmanager
from functools import partial
from statistics import median

import numpy as np

import clinfer

WAYS = ("shared memory", "local socket", "gRPC stream")
REQUESTS = 200


@contextmanager
def calling(address, way, network, name, value):
    """Gives a function that runs the network on that one input."""
    with clinfer.connect(address, transport="grpc" if way == "gRPC stream" else "auto") as client:
        if way == "shared memory":
            io = client.network(network).bind({name: value.shape})
            io.inputs[name][...] = value
            yield io.run
        else:
            yield partial(client.network(network).run, {name: value})


def repeat(address, way, everyone):
    with calling(address, way, "scale", "x", np.full((1, 4), 21, "float32")) as run:
        everyone.wait()
        for _ in range(REQUESTS):
            assert run()["y"][0, 3] == 42
        everyone.wait()
        everyone.wait()


def time_requests(address, way, name, shape, gap):
    """The first request, the median of 19 more with `gap` before each, and that of 5 more after pauses."""
    seconds = []
    with calling(address, way, "first", name, np.ones(shape, "float32")) as run:
        for pause in [gap] * 20 + [0.05] * 5:
            time.sleep(pause)
            began = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - began)
    return seconds[0], median(seconds[1:20]), median(seconds[20:])
