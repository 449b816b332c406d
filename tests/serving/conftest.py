import grpc
import pytest

from clinfer.v1.runtime_pb2_grpc import RuntimeStub
from tests.servers import ServerProcess
from tests.serving import models


@pytest.fixture(scope="module")
def loaded(server):
    """The shared server, with the networks "serving-relu" and "serving-counter"."""
    with server.connect() as client:
        if "serving-relu" not in {network.name for network in client.networks()}:
            client.load_network(models.relu(), name="serving-relu")
            client.load_network(models.counter(), name="serving-counter", backends=["cpu"])
    return server


@pytest.fixture
def net(loaded, each_client):
    return each_client.network("serving-relu")


@pytest.fixture
def counter(loaded, each_client):
    return each_client.network("serving-counter")


@pytest.fixture(scope="module")
def channel(loaded):
    with grpc.insecure_channel(loaded.address, [("grpc.max_receive_message_length", -1)]) as channel:
        yield channel


@pytest.fixture(scope="module")
def stub(channel):
    return RuntimeStub(channel)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "relu.onnx").write_bytes(models.relu().to_onnx())
    (folder / "counter.onnx").write_bytes(models.counter())
    return folder


@pytest.fixture(scope="module")
def private(model_folder):
    """A server whose counts no other module touches, with the networks "relu" and "counter"."""
    with ServerProcess(model_folder, "--backends", "cpu") as process:
        yield process


@pytest.fixture
def frozen(loaded):
    """Within `with frozen():` the shared server answers nothing."""
    return loaded.frozen
