import pytest

from clinfer_server import Runtime


@pytest.fixture(scope="session")
def in_process():
    with Runtime() as runtime:
        yield runtime


@pytest.fixture(params=["auto", "grpc", "in process"])
def runtime(request):
    """Runs the test over the local socket, over gRPC, and with no server."""
    if request.param == "in process":
        yield request.getfixturevalue("in_process")
    else:
        with request.getfixturevalue("server").connect(transport=request.param) as client:
            yield client
