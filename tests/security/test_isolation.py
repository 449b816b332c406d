"""What one client does, or suffers, touches no other. Each case goes through a real server."""

import os
import secrets
import socket
from pathlib import Path

import grpc
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clinfer
from clinfer.descriptions import Import
from clinfer.v1 import runtime_pb2 as pb
from tests.runtime.models import COUNT, parse, scale, shared
from tests.servers import wait_until
from tests.serving.models import X, Y
from tests.serving.test_local_socket import TENSOR, connected, frame, reply

GUARD = 0xA5


@pytest.mark.parametrize("action", ["clear", "unload", "close"])
def test_a_request_outlives_its_imports(capped, caller, action):
    network = caller.load_network(COUNT, name="count")
    with capped.connect() as owner:
        io = owner.network("count").bind()
        io.inputs["iterations"][...] = 100_000
        run = network.submit(io.input_imports, io.output_imports)
        wait_until(lambda: run.done() or capped.metric("clinfer_running_requests"))
        {"clear": io.close, "unload": network.unload, "close": owner.close}[action]()
        run.result()
    assert io.outputs["y"] == 100_000
    wait_until(lambda: "memfd:clinfer" not in Path(f"/proc/{capped.process.pid}/maps").read_text())


@pytest.mark.parametrize(
    "method", ["clinfer.v1.Runtime/EnqueueWorkload", "inference.GRPCInferenceService/ModelInfer"]
)
def test_a_refused_request_keeps_no_later_ones_memory_mapped(capped, method):
    with capped.connect() as owner, capped.connect(transport="grpc") as caller:
        io, network = owner.network("relu").bind({"x": (4,)}), caller.network("relu")
        with grpc.insecure_channel(capped.address) as channel, pytest.raises(grpc.RpcError):
            channel.unary_unary(f"/{method}")(b"\xff")
        network.run(io.input_imports, io.output_imports)
    wait_until(lambda: "memfd:clinfer" not in Path(f"/proc/{capped.process.pid}/maps").read_text())


def test_guessing_and_cleaning_up_leave_others_memory_alone(capped, caller):
    io = caller.network("relu").bind({"x": (4,)})
    io.inputs["x"][...], io.outputs["y"][...] = X, -10
    real = io.output_imports["y"].id
    with capped.connect() as other:
        network = other.network("relu")
        former = network.bind({"x": (4,)})
        for guess in (
            "",
            "0",
            "y",
            real[:-1],
            real + "0",
            f"{int(real, 16) + 1:032x}",
            secrets.token_hex(16),
        ):
            with pytest.raises(clinfer.NotFoundError):
                network.run({"x": X}, {"y": Import(guess, True)})
            with pytest.raises(clinfer.NotFoundError):
                network.clear_imported(Import(guess, True))
        network.clear_imported()
    wait_until(lambda: capped.metric("clinfer_imports") == 2)
    with pytest.raises(clinfer.NotFoundError, match="import the memory again"):  # as after a client's restart
        caller.network("relu").run(former.input_imports)
    assert (io.outputs["y"] == -10).all()
    assert_array_equal(io.run()["y"], Y)


def test_a_client_that_stops_reading_holds_up_no_one(capped, caller):
    ones = {"shape": [1 << 20], "data": np.ones(1 << 20, "float32").tobytes()}
    request = pb.WorkloadRequest(network="relu", inputs=[TENSOR | ones]).SerializeToString()
    with connected(capped) as deaf:
        deaf.sendall(frame(5, request))
        deaf.recv(1, socket.MSG_PEEK)
        assert_array_equal(caller.network("relu").run({"x": X}, timeout=20)["y"], Y)


@pytest.fixture
def segment():
    path = Path("/dev/shm", f"clinfer-test-{secrets.token_hex(8)}")
    path.write_bytes(bytes([GUARD]) * 64)
    yield path
    path.unlink(missing_ok=True)


def into(import_id):
    return pb.WorkloadRequest(
        network="relu", inputs=[TENSOR | {"data": X.tobytes()}], outputs={"y": import_id}
    )


def output_at(offset, **memory):
    return pb.ImportRequest(network="relu", tensors=[TENSOR | {"name": "y", "offset": offset, **memory}])


def test_an_offset_is_applied_once_or_refused(capped, stub, segment):
    memory = clinfer.SharedMemory(64)
    block = memory.tensor((64,), "uint8").array
    block[...] = GUARD
    with connected(capped) as sock:
        for offset in (49, 64, 2**32, 2**63, 2**64 - 16, 2**64 - 1, 20):
            socket.send_fds(
                sock, [frame(3, output_at(offset, descriptor=0).SerializeToString())], [memory.fileno()]
            )
            status, body = reply(sock)
            if offset != 20:
                assert status == grpc.StatusCode.INVALID_ARGUMENT.value[0]
                with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
                    stub.ImportOutputs(output_at(offset, segment=segment.name))
        ids = [
            made.imports["y"].id
            for made in (
                pb.ImportResponse.FromString(body),
                stub.ImportOutputs(output_at(20, segment=segment.name)),
            )
        ]
        for import_id in ids:
            stub.EnqueueWorkload(into(import_id))
        stub.ClearImported(pb.ClearImportedRequest(ids=ids))
    assert block.tobytes() == segment.read_bytes() == bytes([GUARD]) * 20 + Y.tobytes() + bytes([GUARD]) * 28


def test_a_named_segment_is_shrunk_and_unlinked(stub, segment):
    import_id = stub.ImportOutputs(output_at(32, segment=segment.name)).imports["y"].id
    os.truncate(segment, 40)
    with pytest.raises(grpc.RpcError, match="has shrunk"):
        stub.EnqueueWorkload(into(import_id))
    assert segment.stat().st_size == 40
    segment.unlink()
    with pytest.raises(grpc.RpcError, match="was unlinked"):
        stub.EnqueueWorkload(into(import_id))
    stub.ClearImported(pb.ClearImportedRequest(ids=[import_id]))


@pytest.mark.parametrize("shift", [0, 4])
def test_overlapping_slices(each_client, shift):
    network, memory = each_client.load_network(scale(), name="isolation"), each_client.shared_memory(4096)
    x, y = (memory.tensor((2, 64), "float32", offset) for offset in (0, shift))
    x.array.flat = range(128)
    network.run({"x": x}, {"y": y})
    assert_array_equal(y.array.ravel(), np.arange(128) * 2)


def test_nan_stays_nan_and_reaches_no_later_request(each_client):
    model = parse("g (float[N,M] x) => (float[N,M] y, float[N,M] z) { y = Relu(x) z = Softmax(y) }")
    network = each_client.load_network(model, name="isolation", backends=["opencl"])
    for width in (1, 7, 33):
        spoilt = network.run({"x": np.resize(np.float32([np.nan, np.inf]), (8, 40))})
        assert_array_equal(spoilt["y"], np.resize([np.nan, np.inf], (8, 40)))
        assert np.isnan(spoilt["z"]).all()
        clean = network.run({"x": np.zeros((3, width), "float32")})
        assert not clean["y"].any()
        assert np.allclose(clean["z"], 1 / width)


@pytest.mark.parametrize("node", ["Gather(x, i)", "ScatterElements(x, i, u)"])
def test_an_index_out_of_range_on_the_device(each_client, node):
    model = parse(f"g (float[4] x, int64[1] i) => (float[N] y) <float[1] u = {{2}}> {{ y = {node} }}")
    network = each_client.load_network(model, name="isolation", backends=["opencl"])
    for index in (4, -5, 2**32 + 1, -(2**63)):
        for given in (np.int64([index]), shared(each_client, np.int64([index]))):
            with pytest.raises(clinfer.InvalidArgumentError, match="out of range"):
                network.run({"x": X, "i": given})
    assert network.run({"x": X, "i": [1]})["y"].tolist() in ([2], X.tolist())


@pytest.mark.parametrize("node", ["Gather(x, i)", "ScatterElements(x, i, u)"])
def test_a_failed_request_is_shown_nothing_of_the_one_before(each_client, node):
    """Memory that is not aligned is filled from the network's own buffer, which every caller shares."""
    model = parse(f"g (float[4] x, int64[1] i) => (float[N] y) <float[1] u = {{2}}> {{ y = {node} }}")
    network = each_client.load_network(model, name="isolation", backends=["opencl"])
    secret = network.run({"x": np.full(4, 77, "float32"), "i": [1]})["y"]
    y = shared(each_client, np.zeros_like(secret), offset=4)
    with pytest.raises(clinfer.InvalidArgumentError, match="out of range"):
        network.run({"x": X, "i": [9]}, {"y": y})
    assert 77 not in y.array


SLICE = parse(
    """g (float[4] x, int64[1] start, int64[1] end, int64[1] axis, int64[1] step) => (float[N] y) {
        y = Slice(x, start, end, axis, step)
    }"""
)


@pytest.mark.parametrize("backend", ["opencl", "cpu"])
def test_a_slice_is_clamped_as_onnx_says_or_refused(each_client, backend):
    network = each_client.load_network(SLICE, name="isolation", backends=[backend])

    def run(start, end, axis=0, step=1):
        return network.run({"x": X, "start": [start], "end": [end], "axis": [axis], "step": [step]})["y"]

    for start, end in ((-(2**63), 2**63 - 1), (1, 2**32 + 2), (-9, 3), (9, 2**40)):
        assert_array_equal(run(start, end), X[start:end])
    for wrong in ({"axis": 1}, {"axis": -2}, {"axis": 2**32}, {"step": 0}):
        with pytest.raises(clinfer.InvalidArgumentError):
            run(0, 4, **wrong)


@pytest.mark.parametrize("backend", ["opencl", "cpu"])
@pytest.mark.parametrize("node", ["Gather(x, i)", "ScatterElements(x, i, u)", "Slice(x, i, end)"])
def test_an_index_that_changes_during_a_run(each_client, node, backend):
    constants = "<float[1] u = {2}, int64[1] end = {4}>"
    model = parse(f"g (float[4] x, int64[1] i) => (float[N] y) {constants} {{ y = {node} }}")
    network = each_client.load_network(model, name="isolation", backends=[backend])
    index = shared(each_client, np.int64([1]))
    inputs = {"x": X, **network.import_inputs({"i": index})}
    right = [network.run(inputs)["y"].tolist(), *([[]] if "Slice" in node else [])]
    for _ in range(30):
        run = network.submit(inputs)
        while not run.done():
            index.array[...] = 2**40
            os.sched_yield()
            index.array[...] = 1
            os.sched_yield()
        if not isinstance(run.exception(), clinfer.InvalidArgumentError):
            assert run.result()["y"].tolist() in right


def test_a_new_shape_compiles_nothing(server, each_client):
    def compiled():
        wait_until(lambda: not server.metric("clinfer_specialising"), 60)
        return sum(server.metric(f"clinfer_program_cache_{kind}_total") for kind in ("hits", "misses"))

    network = each_client.load_network(scale(), name="isolation")
    before = compiled()
    for shape in ((1, 1), (3, 700), (129, 17)):
        assert (network.run({"x": np.ones(shape, "float32")})["y"] == 2).all()
    assert compiled() == before


def test_floats_that_are_rewritten_during_a_sort(caller):
    """The sort works on a copy, so its answer is in order, whatever mixture the copy caught."""
    model = parse(
        "g (float[50000] x) => (float[N] y, int64[N] i) <int64[1] k = {50000}> { y, i = TopK(x, k) }"
    )
    io = caller.load_network(model, name="sort").bind()
    versions = np.random.default_rng(0).normal(size=(3, 50000))
    for _ in range(5):
        run = io.submit()
        for version in versions[np.arange(60) % 3]:
            io.inputs["x"][...] = version
        run.result()
        assert (np.diff(io.outputs["y"]) <= 0).all()
        assert_array_equal(np.sort(io.outputs["i"]), np.arange(50000))


def test_binding_does_not_need_ones_to_be_valid(caller):
    model = parse("g (int64[N] i) => (float[N] y) <float[1] table = {7}> { y = Gather(table, i) }")
    assert caller.load_network(model, name="one row").bind({"i": (3,)}).run()["y"].tolist() == [7] * 3
