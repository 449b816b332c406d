import subprocess

import grpc
import pytest

from clinfer.v1.runtime_pb2_grpc import RuntimeStub
from tests.servers import ServerProcess
from tests.serving import models

MEMORY_CAP = 1500 << 20


@pytest.fixture(scope="session")
def capped():
    """A server on `cpu` that has little memory, takes named segments, and has the network "relu"."""
    cap = ("prlimit", f"--data={MEMORY_CAP}")
    with ServerProcess("--backends", "cpu,reference", "--named-shm", "copy", wrapper=cap) as server:
        with server.connect() as client:
            client.load_network(models.relu(), name="relu")
        yield server
        assert server.stop() == 0, server.log
        assert "Traceback" not in server.log, server.log


@pytest.fixture(params=["auto", "grpc"])
def caller(request, capped):
    with capped.connect(transport=request.param) as client:
        yield client


@pytest.fixture(scope="session")
def stub(capped):
    with grpc.insecure_channel(capped.address) as channel:
        yield RuntimeStub(channel)


@pytest.fixture(scope="session")
def small_disk():
    """`small_disk(folder, size)` is a wrapper under which the server alone has a tmpfs of that size there."""
    private = ("unshare", "--map-root-user", "--mount", "sh", "-c")
    if subprocess.run([*private, "mount -t tmpfs none /dev/shm"], capture_output=True).returncode:
        pytest.skip("this system allows no private mounts")
    script = 'mount -t tmpfs -o "size=$1" none "$0" && shift && exec "$@"'
    return lambda folder, size: (*private, script, str(folder), size)
