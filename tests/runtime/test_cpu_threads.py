"""ONNX Runtime's threads are started only for work that can use them."""

import numpy as np

from clinfer_server.backends.cgroups import usable_cores
from tests.runtime.models import scale
from tests.runtime.test_workers import workers


def test_small_networks_start_no_threads_and_large_inputs_do(start_server):
    server = start_server("--backends", "cpu")
    small = np.ones((2, 2), np.float32)

    def threads():
        return sum(child.num_threads() for child in workers(server.process))

    with server.connect() as client:
        network = client.load_network(scale(15), shapes=[{"x": (2, 2)}])
        assert network.run({"x": small})["y"].sum() == 60
        loaded = threads()
        assert (network.run({"x": np.tile(small, (100, 100))})["y"] == 15).all()
        assert threads() - loaded == usable_cores() - 1
