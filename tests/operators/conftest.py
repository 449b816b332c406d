from functools import partial

import pytest

from clinfer_server import Runtime
from tests.operators.bundle import Bundle


@pytest.fixture(scope="session")
def opencl():
    with Runtime(backends=["opencl"]) as runtime:
        yield runtime


@pytest.fixture
def bundle(opencl):
    """`bundle(opset)` starts a model."""
    return partial(Bundle, opencl)
