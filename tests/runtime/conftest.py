import pytest

from clinfer_server import Runtime
from clinfer_server.runtime import Engine, Settings


@pytest.fixture(scope="session")
def in_process():
    with Runtime() as runtime:
        yield runtime


@pytest.fixture(params=["server", "in process"])
def runtime(request):
    """Runs the test through a real server, and again in process."""
    return request.getfixturevalue("client" if request.param == "server" else "in_process")


@pytest.fixture
def engine():
    """For what does not depend on the device: it has room for four waiting requests."""
    engine = Engine(Settings(backends=("cpu", "reference"), queue_depth=4, max_imports=8, max_networks=3))
    yield engine
    engine.close()
