"""Named segments, from Triton's client and from clinfer's."""

import os
import socket
import subprocess
import sys
from multiprocessing import shared_memory
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.utils.shared_memory as triton_shm
from tritonclient.utils import InferenceServerException

import clinfer
from clinfer_server.serving.oip.callers import Callers
from clinfer_server.serving.oip.regions import Regions
from tests.oip import models
from tests.oip.models import X, inline
from tests.servers import ServerProcess, wait_until

PAGE = 4096


@pytest.fixture
def block():
    block = shared_memory.SharedMemory(create=True, size=4 * PAGE)
    yield block
    block.close()
    block.unlink()


@pytest.fixture(scope="module")
def copying(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "pair.onnx"
    models.write(path, models.pair())
    with ServerProcess(path, "--named-shm", "copy", "--backends", "cpu") as process:
        yield process


@pytest.fixture(params=["served", "copying"])
def either(request):
    return request.getfixturevalue(request.param)


def add_in_place(client, source=("data", 16, 0), target=("data", 16, PAGE)):
    """`a` and `sum` are in shared memory, `b` and `difference` are inline."""
    total = triton.InferRequestedOutput("sum")
    total.set_shared_memory(*target)
    inputs = [triton.InferInput("a", [4], "FP32").set_shared_memory(*source), inline("b", X)]
    return client.infer("pair", inputs, outputs=[total, triton.InferRequestedOutput("difference")])


def is_mapped(server, block):
    return block.name in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_offsets_are_applied_once_and_nothing_is_stale(either, block):
    handle = triton_shm.create_shared_memory_region("data", block.name, block.size)
    with triton.InferenceServerClient(either.address) as client:
        client.unregister_system_shared_memory()
        client.unregister_cuda_shared_memory()
        client.register_system_shared_memory("data", f"/{block.name}", 2 * PAGE, offset=PAGE)
        status = client.get_system_shared_memory_status().regions["data"]
        assert (status.offset, status.byte_size) == (PAGE, 2 * PAGE)
        for n in range(20):
            triton_shm.set_shared_memory_region(handle, [X + n], PAGE)
            np.testing.assert_array_equal(add_in_place(client).as_numpy("difference"), [n] * 4)
            expected = np.zeros((4, PAGE // 4), np.float32)
            expected[1:3, :4] = X + n, 2 * X + n
            assert bytes(block.buf) == expected.tobytes()
        client.unregister_system_shared_memory("data")
        with pytest.raises(InferenceServerException, match="no shared-memory region 'data'"):
            add_in_place(client)
    triton_shm.destroy_shared_memory_region(handle)


def test_mapped_regions_are_not_copied(served, triton_client, block):
    triton_client.register_system_shared_memory("data", block.name, block.size)
    before = served.metric("clinfer_imported_bytes_total", network="pair")
    add_in_place(triton_client)
    assert served.metric("clinfer_imported_bytes_total", network="pair") == before + 32
    triton_client.unregister_system_shared_memory()
    wait_until(lambda: not is_mapped(served, block))


@pytest.mark.parametrize(
    ("slices", "message"),
    [
        ({"source": ("data", 16, -4)}, "do not fit"),
        ({"source": ("data", 16, 2**63 - 1)}, "do not fit"),
        ({"source": ("data", 12, 0)}, "needs 16 bytes"),
        ({"target": ("data", 16, 2 * PAGE - 8)}, "do not fit in a region of 8192"),
        ({"target": ("data", 12, PAGE)}, "expected room for 16 bytes"),
    ],
)
def test_slices_stay_inside_their_region(triton_client, block, slices, message):
    triton_client.register_system_shared_memory("data", block.name, 2 * PAGE, offset=PAGE)
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{message}"):
        add_in_place(triton_client, **slices)
    assert not any(block.buf)


def test_a_bad_registration_is_explained(triton_client, block):
    for arguments, message in [
        (("data", block.name, block.size, 1), "do not fit in segment"),
        (("data", block.name, 16, 2**64 - 8), "do not fit in segment"),
        (("", block.name, 16), "1 to 255 characters"),
        (("data", f"{block.name}-absent", 16), "there is no segment"),
        (("data", f"folder/{block.name}", 16), "one word"),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            triton_client.register_system_shared_memory(*arguments)


def test_a_shrunk_segment_is_an_error(either, block):
    with triton.InferenceServerClient(either.address) as client:
        client.register_system_shared_memory("data", block.name, block.size)
        os.truncate(f"/dev/shm/{block.name}", 8)
        with pytest.raises(InferenceServerException, match="has shrunk"):
            add_in_place(client)


def test_a_process_shares_regions_between_its_connections(served, triton_client, block):
    triton_client.register_system_shared_memory("data", block.name, block.size)
    own_connection = [("grpc.use_local_subchannel_pool", 1)]
    with triton.InferenceServerClient(served.address, channel_args=own_connection) as second:
        add_in_place(second)
    assert bytes(block.buf[PAGE : PAGE + 16]) == X.tobytes()


OTHER = """
import sys, tritonclient.grpc as triton
client = triton.InferenceServerClient(sys.argv[1])
seen = list(client.get_system_shared_memory_status().regions)
client.unregister_system_shared_memory("data")
client.unregister_system_shared_memory()
client.register_system_shared_memory("data", sys.argv[2], 8192)
client.register_system_shared_memory("theirs", sys.argv[2], 8192)
print(seen, flush=True)
input()
"""


def test_another_process_has_its_own_regions_until_it_dies(served, triton_client, block):
    triton_client.register_system_shared_memory("data", block.name, block.size)
    theirs = shared_memory.SharedMemory(create=True, size=2 * PAGE)
    command = [sys.executable, "-c", OTHER, served.address, theirs.name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline() == b"[]\n"
            add_in_place(triton_client)
            assert bytes(block.buf[PAGE : PAGE + 16]) == X.tobytes()
            with pytest.raises(InferenceServerException, match="no shared-memory region 'theirs'"):
                add_in_place(triton_client, target=("theirs", 16, 0))
            assert not any(theirs.buf)
            assert is_mapped(served, theirs)
            other.kill()
            wait_until(lambda: not is_mapped(served, theirs))
        finally:
            theirs.unlink()


def test_a_connection_stands_for_a_process_that_cannot_be_seen():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        callers = Callers(listener.getsockname()[1])
        seen, unseen = (socket.create_connection(listener.getsockname()) for _ in range(2))
        peers = ["ipv4:{}:{}".format(*each.getsockname()) for each in (seen, unseen)]
        sender, receiver = socket.socketpair()
        socket.send_fds(sender, [b"."], [unseen.fileno()])  # in transit, it is open but in no process
        unseen.close()
        process, connection = map(callers.identify, peers)
        assert process.pid == os.getpid()
        assert connection != process
        assert not callers.is_gone(connection)
        sender.close()
        receiver.close()
        with seen, socket.create_connection(listener.getsockname()) as new:
            assert callers.identify("ipv4:{}:{}".format(*new.getsockname())) == process
        assert callers.is_gone(connection)


def test_a_remote_caller_cannot_name_a_segment(block):
    remote = "ipv4:192.0.2.1:5000"  # how gRPC describes one
    with pytest.raises(clinfer.PermissionDeniedError, match="on the server's machine"):
        Regions("map", 8001, 1).register(remote, "data", block.name, 0, 16)


def test_segments_are_off_by_default(server, client, block):
    refused = pytest.raises(InferenceServerException, match=r"PERMISSION_DENIED.*--named-shm")
    with triton.InferenceServerClient(server.address) as other, refused:
        other.register_system_shared_memory("data", block.name, block.size)
    net = client.load_network(models.scale(2), name="oip-scale", backends=["cpu"])
    with pytest.raises(clinfer.PermissionDeniedError, match="--named-shm"):
        net.import_inputs({"x": client.named_memory(block.name).tensor((4,), "float32")})


def test_clinfer_imports_a_multiprocessing_block(either, served, block):
    with either.connect() as client:
        net, memory = client.network("pair"), client.named_memory(block.name)
        source, total = (memory.tensor((4,), "float32", offset) for offset in (0, PAGE))
        ins = net.import_inputs({"a": source, "b": client.shared_tensor((4,), "float32")})
        outs = net.import_outputs({"sum": total})
        assert ins["a"].zero_copy == (either is served)
        block.buf[:16] = X.tobytes()
        net.run(ins, outs)
        assert bytes(block.buf[PAGE : PAGE + 16]) == X.tobytes()
        net.run({"a": source, "b": X}, {"sum": total})
    block.close()
    np.testing.assert_array_equal(total.array, 2 * X)


def test_clinfer_refuses_a_block_that_is_gone(served):
    block = shared_memory.SharedMemory(create=True, size=PAGE)
    with served.connect() as client:
        tensor = client.named_memory(block.name).tensor((4,), "float32")
        block.unlink()
        with pytest.raises(clinfer.InvalidArgumentError, match="was unlinked"):
            client.network("pair").import_inputs({"a": tensor})
        with pytest.raises(clinfer.NotFoundError, match="there is no segment"):
            client.named_memory(block.name)
