import pytest

from tests.servers import ServerProcess
from tests.serving.models import counter, identity, relu

PAGE = "https://app.example"
ECHOED = ("bool", "int8", "uint64", "float16", "float32")


@pytest.fixture(scope="package", params=[0, 2], ids=["one process", "front ends"])
def served(request):
    """It has "relu" on the device, "counter", and an "echo-<type>" for some types."""
    options = ("--http-port", 0, "--allow-origin", PAGE, "--allow-host", "Models.example:8443")
    with ServerProcess(*options, "--workers", request.param) as process:
        with process.connect() as client:
            client.load_network(relu(), name="relu")
            client.load_network(counter(), name="counter", backends=["cpu"])
            for dtype in ECHOED:
                client.load_network(identity(("n", "m"), dtype), name=f"echo-{dtype}", backends=["reference"])
        yield process
        assert process.stop() == 0, process.log
        assert "Traceback" not in process.log, process.log
