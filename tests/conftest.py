"""Real servers for every test. Share `server` where you can: starting another takes a second."""

import os
from contextlib import ExitStack

import pytest
from hypothesis import settings

from tests.servers import ServerProcess

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("CLINFER_WORKERS", "0")  # the default follows the machine

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("long", max_examples=5000, deadline=None, database=None, print_blob=True)
if settings.get_current_profile_name() != "long":
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def server():
    """One server with default settings. Give networks names of their own."""
    with ServerProcess() as process:
        yield process
        assert process.stop() == 0, process.log
        assert "Traceback" not in process.log, process.log


@pytest.fixture
def start_server():
    """`start_server("--named-shm", "copy", env={...})` gives a server that ends with the test."""
    with ExitStack() as servers:
        yield lambda *arguments, **options: servers.enter_context(ServerProcess(*arguments, **options))


@pytest.fixture
def client(server):
    with server.connect() as connected:
        yield connected


@pytest.fixture(params=["auto", "grpc"])
def each_client(request, server):
    """Runs the test over the local socket, and again over gRPC."""
    with server.connect(transport=request.param) as connected:
        yield connected
