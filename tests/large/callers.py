"""What the client processes of the measurements do."""

import time
from contextlib import contextmanager
from functools import partial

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


def time_digits(address, way, pause):
    seconds = []
    with calling(address, way, "digits", "image", np.ones((1, 1, 8, 8), "float32")) as run:
        for _ in range(20):
            time.sleep(pause)
            began = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - began)
    return seconds
