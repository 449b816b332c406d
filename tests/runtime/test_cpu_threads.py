"""ONNX Runtime's threads are started only for work that can use them."""

import os

import numpy as np
import psutil

from tests.runtime.models import scale


def test_small_networks_start_no_threads_and_large_inputs_do(start_server):
    server = start_server("--backends", "cpu")
    process, small = psutil.Process(server.process.pid), np.ones((2, 2), np.float32)
    with server.connect() as client:
        networks = [client.load_network(scale(), name="first")]
        before = process.num_threads()
        networks += (client.load_network(scale(factor), name=str(factor)) for factor in range(16))
        assert networks[-1].run({"x": small})["y"].sum() == 60
        loaded = process.num_threads()
        assert loaded - before < 8
        for network in networks:
            result = network.run({"x": np.tile(small, (100, 100))})["y"]
        assert (result == 15).all()
        assert process.num_threads() - loaded >= 8 * (len(os.sched_getaffinity(0)) - 1)
