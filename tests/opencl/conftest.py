import pytest

from clinfer_server import Runtime
from clinfer_server.backends.opencl import OpenCLBackend


@pytest.fixture(scope="session")
def native():
    """The backend with the kernels that suit the device best."""
    return OpenCLBackend()


@pytest.fixture(scope="session")
def portable():
    return OpenCLBackend(portable=True)


@pytest.fixture(params=["native", "portable"])
def backend(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def runtime():
    with Runtime(backends=["opencl"]) as opened:
        yield opened
