"""Checks dma-bufs in a process that was started with the layer. The arguments are three descriptors.

The first is one of `dma_buf_exporter.c`'s, so that it can be given a fence.
"""

import gc
import os
import resource
import stat
import sys
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clinfer
from clinfer_server import Runtime
from clinfer_server.backends.protocol import DmaBufTensor
from clinfer_server.runtime.memory import fences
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


def check_changing_frame(engine, a):
    """A frame that changes during the driver's test neither fails it nor passes it."""
    staging, frames = np.empty(SHAPE, np.float32), iter([1, 2, 3, 4, 4])
    tensor = DmaBufTensor(filled(a, 4).memory.fileno(), 0, staging, lambda: staging.fill(next(frames)))
    with closing(engine._opencl.import_memory(tensor)) as memory:
        assert not memory.is_verified()
        assert memory.is_verified()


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
    before = counts(engine).batched_requests
    first, second = imported(network, filled(a, 3), c), imported(network, filled(b, 5), c)
    with busy(engine) as queue:
        futures = queue(*first), queue(second[0], {})
    futures[0].result()
    assert_holds(c, 6)
    assert (futures[1].result()["y"] == 10).all()
    assert counts(engine).batched_requests == before + 2


def check_abandoned_run(engine, network, a, b):
    before = counts(engine).workloads
    call = imported(network, filled(a, 1), filled(b, 7))
    engine.enqueue("n", *call, cancelled=lambda: counts(engine).workloads != before)
    assert_holds(b, 0)


def check_fence(engine, network, a):
    """A request that waits for a fence leaves the network to others."""
    network.run({"x": filled(a, 2)})
    fences._MOST_SECONDS = 600
    os.fchmod(a.memory.fileno(), stat.S_ISVTX)
    fenced = network.submit({"x": a})
    wait_until(lambda: engine._leases._held)
    assert (network.run({"x": np.ones(SHAPE, np.float32)})["y"] == 2).all()
    assert not fenced.done()
    os.fchmod(a.memory.fileno(), 0)
    assert (fenced.result()["y"] == 4).all()
    fences._MOST_SECONDS = 0
    os.fchmod(a.memory.fileno(), stat.S_ISVTX)
    with pytest.raises(clinfer.InvalidArgumentError, match="still using the dma-buf"):
        network.run({"x": a})
    os.fchmod(a.memory.fileno(), 0)


def check_share(network, tensor):
    held = []
    with pytest.raises(clinfer.ResourceExhaustedError, match=r"256 descriptors.*has its share"):
        held.extend(network.import_inputs({"x": tensor}) for _ in range(256))
    network.clear_imported(*held)
    network.import_inputs({"x": tensor})


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))
    gc.disable()  # nothing may wait for the collector
    with Runtime(backends=["opencl"]) as runtime:
        network = runtime.load_network(scale(), name="n", max_batch=4)
        tensors = [runtime.dma_buf(int(each)).tensor(SHAPE, "float32") for each in sys.argv[1:]]
        check_changing_frame(runtime._engine, tensors[0])
        check_order(runtime._engine, network, *tensors)
        check_batch(runtime._engine, network, *tensors)
        check_abandoned_run(runtime._engine, network, *tensors[:2])
        check_fence(runtime._engine, network, tensors[0])
        check_share(network, tensors[0])
