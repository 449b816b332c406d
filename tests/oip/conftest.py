import pytest
import tritonclient.grpc as triton

from tests.oip import models
from tests.servers import ServerProcess


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    """A server with "pair" on the device, and an "echo-<datatype>" for each datatype. It maps segments."""
    folder = tmp_path_factory.mktemp("repository")
    models.write(folder / "pair/3/model.onnx", models.pair())
    for datatype, element in models.TYPES.items():
        models.write(folder / f"echo-{datatype}.onnx", models.echo(element))
    config = folder / "settings.toml"
    config.write_text("".join(f'networks.echo-{name}.backends = ["cpu"]\n' for name in models.TYPES))
    with ServerProcess(folder, "--config", config, "--named-shm", "map", "--http-port", 0) as process:
        yield process
        assert process.stop() == 0, process.log
        assert "Traceback" not in process.log, process.log


@pytest.fixture
def triton_client(served):
    with triton.InferenceServerClient(served.address) as client:
        yield client
