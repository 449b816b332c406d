"""Checks dma-bufs in a process that was started with the layer. The arguments are three descriptors."""

import resource
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clinfer
from clinfer_server import Runtime
from tests.runtime.models import scale
from tests.runtime.test_scheduling import busy, counts
from tests.servers import wait_until

SHAPE = (1, 1024)


def filled(tensor, value):
    with tensor.memory.cpu_access():
        tensor.array[...] = value
    return tensor


def assert_holds(tensor, value):
    with tensor.memory.cpu_access():
        assert_array_equal(tensor.array, np.full(SHAPE, value))


def imported(network, source, target):
    ins, outs = network.import_inputs({"x": source}), network.import_outputs({"y": target})
    assert ins["x"].zero_copy
    return {"x": ins["x"].id}, {"y": outs["y"].id}


def check_order(engine, network, a, b, c):
    """A request waits for an earlier one that writes or reads its dma-buf, through whatever import."""
    first = imported(network, filled(a, 1), b)
    with busy(engine) as queue:
        queue(*first)
        after_writer, after_reader = network.submit({"x": b}, {"y": c}), network.submit({"x": a})
        wait_until(lambda: engine._leases.waiting("n") == 2)
    after_writer.result()
    assert_holds(c, 4)
    assert (after_reader.result()["y"] == 2).all()


def check_batch(engine, network, a, b, c):
    first, second = imported(network, filled(a, 3), c), imported(network, filled(b, 5), c)
    with busy(engine) as queue:
        futures = queue(*first), queue(second[0], {})
    futures[0].result()
    assert_holds(c, 6)
    assert (futures[1].result()["y"] == 10).all()
    assert counts(engine).batched_requests == 2


def check_abandoned_run(engine, network, a, b):
    before = counts(engine).workloads
    call = imported(network, filled(a, 1), filled(b, 7))
    engine.enqueue("n", *call, cancelled=lambda: counts(engine).workloads != before)
    assert_holds(b, 0)


def check_share(network, tensor):
    held = []
    with pytest.raises(clinfer.ResourceExhaustedError, match=r"256 descriptors.*has its share"):
        held.extend(network.import_inputs({"x": tensor}) for _ in range(256))
    network.clear_imported(*held)
    network.import_inputs({"x": tensor})


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))
    with Runtime(backends=["opencl"]) as runtime:
        network = runtime.load_network(scale(), name="n", max_batch=4)
        tensors = [runtime.dma_buf(int(each)).tensor(SHAPE, "float32") for each in sys.argv[1:]]
        check_order(runtime._engine, network, *tensors)
        check_batch(runtime._engine, network, *tensors)
        check_abandoned_run(runtime._engine, network, *tensors[:2])
        check_share(network, tensors[0])
