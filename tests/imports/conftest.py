"""Servers whose driver imports as another vendor's does, and dma-bufs for them."""

import fcntl
import mmap
import os
import struct
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
import pytest

from tests import layers
from tests.runtime.models import parse
from tests.servers import ServerProcess

HEAP, HEAP_ALLOCATE = "/dev/dma_heap/system", 0xC0184800
SUBTRACT = parse("g (uint8[N] a, uint8[N] b) => (uint8[N] y) { y = Sub(a, b) }")


@pytest.fixture(scope="session")
def settings_for(tmp_path_factory):
    """The environment for one of `importing_driver.c`'s drivers, or for "pocl" as it is."""
    folder = tmp_path_factory.mktemp("layers")
    layer, exporter = (layers.compiled(name, folder) for name in ("importing_driver.c", "dma_buf_exporter.c"))

    def settings(driver):
        common = {"LD_PRELOAD": exporter, "CLINFER_DEVICE": "cpu"}
        return common if driver == "pocl" else common | {"OPENCL_LAYERS": layer, "DRIVER": driver}

    return settings


@pytest.fixture(scope="session")
def server_on(settings_for):
    """One server for each driver. Its network "subtract" gives `y = a - b`, in bytes."""

    @contextmanager
    def running(driver):
        with ServerProcess(env=settings_for(driver)) as server:
            with server.connect() as client:
                client.load_network(SUBTRACT, name="subtract", backends=["opencl"])
            yield server
            assert server.stop() == 0, server.log
            assert "Traceback" not in server.log, server.log

    with ExitStack() as servers:
        yield cache(lambda driver: servers.enter_context(running(driver)))


@pytest.fixture
def client(server_on, driver):
    with server_on(driver).connect() as connected:
        yield connected


@pytest.fixture
def subtract(client):
    return client.network("subtract")


def _from_heap(size):
    request = bytearray(struct.pack("QIIQ", size, 0, os.O_RDWR | os.O_CLOEXEC, 0))
    with os.fdopen(os.open(HEAP, os.O_RDONLY)) as heap:
        fcntl.ioctl(heap, HEAP_ALLOCATE, request)
    return struct.unpack("QIIQ", request)[1]


def _stand_in(size):
    descriptor = os.memfd_create("dma-buf")
    os.ftruncate(descriptor, size)
    return descriptor


@pytest.fixture
def new_dma_buf():
    """`new_dma_buf(pages)` gives a descriptor and its random bytes. It is real where there is a heap."""
    random = np.random.default_rng(0)

    def new(pages, *, stand_in=False):
        size = pages * mmap.PAGESIZE
        descriptor = _stand_in(size) if stand_in or not os.access(HEAP, os.R_OK) else _from_heap(size)
        made.callback(os.close, descriptor)
        contents = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        contents[...] = random.integers(0, 256, size)
        return descriptor, contents

    with ExitStack() as made:
        yield new
