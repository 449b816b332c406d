"""A request that Triton's client cancelled spoils no later result, and an unregistered region is quiet."""

from multiprocessing import shared_memory

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

import clinfer
from tests.servers import ServerProcess, wait_until
from tests.serving.test_given_up import CUBE, NEGATE, SLOW, held


@pytest.fixture(scope="module", params=["map", "copy"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("given-up")
    (folder / "cube.onnx").write_bytes(CUBE)
    (folder / "negate.onnx").write_bytes(NEGATE)
    with ServerProcess(folder, "--named-shm", request.param) as process:
        yield process
        assert "Traceback" not in process.log, process.log


@pytest.mark.parametrize("then", ["infer", "unregister"])
def test_a_cancelled_request_spoils_no_later_result(request, server, then):
    block = shared_memory.SharedMemory(create=True, size=4)
    request.addfinalizer(block.unlink)
    result = clinfer.Client.named_memory(block.name).tensor((), "float32").array

    def operands(x, region):
        tensor = triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
        output = triton.InferRequestedOutput("y")
        output.set_shared_memory(region, 4)
        return {"inputs": [tensor], "outputs": [output]}

    with triton.InferenceServerClient(server.address) as client:
        for region in ("first", "later"):
            client.register_system_shared_memory(region, block.name, 4)
        answers = []
        call = client.async_infer("cube", callback=lambda **_: answers.append(1), **operands(SLOW, "first"))
        wait_until(lambda: held(server) or answers)
        call.cancel()
        if then == "infer":
            client.infer("negate", **operands(np.float32([[7]]), "later"))
        else:
            client.unregister_system_shared_memory("first")
            assert not held(server)
            result[...] = -7
            with pytest.raises(InferenceServerException, match="no shared-memory region"):
                client.infer("cube", **operands(SLOW[:1, :1], "first"))
        wait_until(lambda: not held(server))
    assert result == -7
