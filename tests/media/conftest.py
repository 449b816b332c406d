import pytest

from clinfer_server import Runtime
from tests.media import models
from tests.servers import ServerProcess


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    return {make.__name__: make(tmp_path_factory.mktemp("folder")) for make in models.FOLDERS}


@pytest.fixture(scope="package")
def served(folders):
    """The three folders, behind one front end. Batches are formed whether or not they gain."""
    named = (f"{name}={folder}" for name, folder in folders.items())
    with ServerProcess(
        *named, "--workers=1", "--backends=opencl", "--max-batch=16", "--http-port=0"
    ) as server:
        yield server
        assert server.stop() == 0, server.log
        assert "Traceback" not in server.log, server.log


@pytest.fixture(params=["auto", "grpc"])
def caller(request, served):
    """The engine preprocesses for the local socket, and the front end for gRPC."""
    with served.connect(transport=request.param) as client:
        yield client


@pytest.fixture(scope="package")
def runtime():
    """For the tests of a folder's files and of settings, which need no kernels compiled."""
    with Runtime(backends=["cpu"]) as opened:
        yield opened
