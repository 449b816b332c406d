from functools import partial

import pytest

from clinfer_server import Runtime
from tests.opencl.operators.bundle import Bundle


@pytest.fixture(scope="session")
def opencl():
    with Runtime(backends=["opencl"]) as runtime:
        yield runtime


@pytest.fixture(scope="session")
def portable():
    with Runtime(backends=["opencl"], portable=True) as runtime:
        yield runtime


@pytest.fixture(params=["opencl", "portable"])
def each_bundle(request):
    """A model for the device's own kernels, and one for those that any GPU runs."""
    return Bundle(request.getfixturevalue(request.param))


@pytest.fixture
def bundle(opencl):
    """`bundle(opset)` starts a model."""
    return partial(Bundle, opencl)
