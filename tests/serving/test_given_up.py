"""A request that timed out or was cancelled spoils no later result, and cleared memory is quiet."""

import asyncio
import itertools
import random
import socket
import threading
from contextlib import contextmanager, nullcontext, suppress

import grpc
import numpy as np
import pytest

import clinfer
from clinfer.remote import endpoint
from clinfer.v1 import runtime_pb2 as pb
from clinfer.v1.runtime_pb2_grpc import RuntimeStub
from clinfer_server import Runtime
from tests.runtime.models import parse
from tests.servers import ServerProcess, wait_until

CUBE = parse(
    """g (float[N, N] x) => (float[1, 1] y) {
        square = MatMul(x, x); cube = MatMul(square, x); y = ReduceMax(cube)
    }"""
)
"""Its time goes with its input, and it writes its output last."""
NEGATE = parse("g (float[N, 1] x) => (float[N, 1] y) { y = Neg(x) }")
SLOW = np.ones((1200, 1200), "float32")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("given-up")
    (folder / "cube.onnx").write_bytes(CUBE)
    (folder / "negate.onnx").write_bytes(NEGATE)
    return folder


@pytest.fixture(scope="module")
def mapping(folder):
    with ServerProcess(folder, "--named-shm", "map") as process:
        yield process
        assert "Traceback" not in process.log, process.log


@pytest.fixture(params=["auto", "grpc", "in process"])
def caller(request, mapping):
    """A client, and a function that counts the requests that its runtime holds."""
    if request.param == "in process":
        with Runtime() as runtime:
            runtime.load_network(CUBE, name="cube")
            runtime.load_network(NEGATE, name="negate")
            yield runtime, lambda: sum(n.running + n.queued for n in runtime.statistics().networks)
    else:
        with mapping.connect(transport=request.param) as client:
            yield client, lambda: held(mapping)


def held(server):
    return server.metric("clinfer_running_requests") + server.metric("clinfer_queued_requests")


def cancel_while_running(submit, count):
    """A quick device may finish first, and is then given the request again."""
    for _ in range(20):
        future = submit()
        wait_until(lambda: count() or future.done())  # noqa: B023
        if future.cancel():
            return
    pytest.skip("the device finishes each run before it can be cancelled")


@pytest.mark.parametrize("way", ["import", "shared tensor", "array"])
def test_a_later_request_to_another_network_keeps_its_result(caller, way):
    client, count = caller
    cube, negate = client.network("cube"), client.network("negate")
    result = client.shared_tensor((1, 1), "float32")
    given = {"y": result.array if way == "array" else result}
    first, later = (net.import_outputs(given) if way == "import" else given for net in (cube, negate))
    cancel_while_running(lambda: cube.submit({"x": SLOW}, first), count)
    negate.run({"x": [[7]]}, later)
    wait_until(lambda: not count())
    assert result.array == -7


def test_a_later_result_is_kept_in_a_plain_array_of_a_binding(caller):
    client, count = caller
    io = client.network("cube").bind({"x": SLOW.shape})
    io.inputs["x"][...] = SLOW
    cancel_while_running(io.submit, count)
    assert client.network("negate").run({"x": [[7]]}, {"y": io.outputs["y"][:]}) == {}
    wait_until(lambda: not count())
    assert io.outputs["y"] == -7


def test_a_timeout_holds_for_shared_tensors(mapping):
    """They are cleared after the run, with a request that does not ask not to wait."""
    with mapping.connect() as client:
        cube, y = client.network("cube"), client.shared_tensor((1, 1), "float32")
        for size in (1200, 2400, 4800, 9600):  # until a run outlasts the timeout and the look at the metrics
            x = client.shared_tensor((size, size), "float32")
            for _ in range(3):
                with suppress(clinfer.DeadlineExceededError):
                    cube.run({"x": x}, {"y": y}, timeout=size / 60_000)
                if held(mapping):
                    wait_until(lambda: not held(mapping))
                    return
    pytest.fail("each call waited for its run")


@pytest.mark.parametrize("unanswered", ["nothing", "inline", "shared"])
def test_closing_waits_for_a_silent_server_only_for_writes_and_not_for_ever(mapping, monkeypatch, unanswered):
    monkeypatch.setattr(endpoint, "CLOSE_SECONDS", 0.05 if unanswered == "shared" else 1000)
    client = mapping.connect()
    negate = client.network("negate")
    io = negate.bind({"x": (1, 1)})
    io.run()
    with pytest.raises(clinfer.InvalidArgumentError):
        negate.run({"x": [[1], [2]]}, io.output_imports)
    with mapping.frozen():
        if unanswered != "nothing":
            with pytest.raises(clinfer.DeadlineExceededError):
                negate.run({"x": [[1]]}, io.output_imports if unanswered == "shared" else {}, timeout=0.05)
        (closing := threading.Thread(target=client.close, daemon=True)).start()
        closing.join(20)
        assert not closing.is_alive()


@pytest.mark.parametrize("ending", ["clear", "binding", "client", "unload"])
def test_memory_is_quiet_afterwards(caller, ending):
    client, count = caller
    cube = client.load_network(CUBE, name="quiet")
    io = cube.bind({"x": SLOW.shape})
    io.inputs["x"][...] = SLOW
    cancel_while_running(io.submit, count)
    endings = {"binding": io.close, "client": client.close, "unload": cube.unload}
    endings.get(ending, lambda: cube.clear_imported(io.output_imports))()
    assert not count()
    io.outputs["y"][...] = 5
    wait_until(lambda: not count())
    assert io.outputs["y"] == 5


def test_a_late_run_delivers_nothing_of_inputs_that_were_rewritten(caller):
    client, count = caller
    unloaded = client.load_network(NEGATE, name="unloaded")
    unloaded.unload()
    with client.network("cube").bind({"x": SLOW.shape}) as io:
        io.inputs["x"][...] = SLOW
        cancel_while_running(io.submit, count)
        with pytest.raises(clinfer.NotFoundError):  # any later request makes sure that the server has heard
            unloaded.run({"x": [[1]]})
        io.inputs["x"][...] = 2
        wait_until(lambda: not count())
    assert io.outputs["y"].item() in (0, len(SLOW) ** 2)  # the second if it ended just before the cancel


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_requests_that_time_out_on_their_way_never_run(mapping, transport):
    with mapping.connect(transport=transport) as client:
        negate = client.network("negate")
        result = client.shared_tensor((1, 1), "float32")
        outs = negate.import_outputs({"y": result})
        for step in range(1, 6):
            for future in [negate.submit({"x": [[0]]}) for _ in range(8)]:  # which leaves connections open
                future.result()
            with mapping.frozen():
                with pytest.raises(clinfer.DeadlineExceededError):
                    negate.run({"x": [[100]]}, outs, timeout=0.05)
                later = negate.submit({"x": [[step]]}, outs)
            later.result()
            client.networks()
            assert result.array == -step


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_timeouts_at_any_moment_with_asyncio(mapping, transport):
    chance = random.Random(0)

    async def main():
        async with clinfer.aio.connect(mapping.address, transport=transport) as client:
            cube, negate = await client.network("cube"), await client.network("negate")
            result = client.shared_tensor((1, 1), "float32")
            first, later = (
                await cube.import_outputs({"y": result}),
                await negate.import_outputs({"y": result}),
            )
            for step in range(1, 40):
                size = chance.choice([2, 100, 300])
                with suppress(clinfer.DeadlineExceededError):
                    await cube.run({"x": SLOW[:size, :size]}, first, timeout=chance.uniform(0, 0.004))
                await negate.run({"x": [[step]]}, later)
                await cube.run({"x": [[1]]})
                assert result.array == -step

    asyncio.run(main())


@contextmanager
def delaying(server):
    """The address of a proxy to the server, and a lock that holds up its first connection."""
    lock = threading.Lock()

    def pump(source, sink, gate):
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                with gate:
                    sink.sendall(data)

    def accept():
        with suppress(OSError):
            for gate in itertools.chain([lock], itertools.repeat(nullcontext())):
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", server.port))
                for ends in ((near, far, gate), (far, near, nullcontext())):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", lock
        listener.shutdown(socket.SHUT_RDWR)


def test_a_request_that_the_network_delays_past_a_later_one_never_runs(mapping):
    with (
        delaying(mapping) as (address, held_back),
        clinfer.connect(address, transport="grpc") as slow,
        clinfer.connect(address) as other,
    ):
        first, later = slow.network("negate"), other.network("negate")
        result = other.shared_tensor((1, 1), "float32")
        outs = later.import_outputs({"y": result})
        with held_back:
            with pytest.raises(clinfer.DeadlineExceededError):
                first.run({"x": [[100]]}, outs, timeout=0.2)
            later.run({"x": [[7]]}, outs)
        first.run({"x": [[0]]})
        assert result.array == -7


def test_a_stream_can_be_cancelled_before_it_arrives(mapping):
    request = pb.WorkloadRequest(
        network="negate", inputs=[{"name": "x", "dtype": 1, "shape": [1, 1], "data": bytes(4)}]
    )
    with grpc.insecure_channel(mapping.address) as channel:
        stub = RuntimeStub(channel)
        stub.CancelStreams(pb.CancelStreamsRequest(keys=["late"]))
        with pytest.raises(grpc.RpcError, match="CANCELLED"):
            list(stub.StreamWorkloads(iter([request]), metadata=[("clinfer-stream", "late")]))
        assert next(stub.StreamWorkloads(iter([request]), metadata=[("clinfer-stream", "other")])).outputs
        with pytest.raises(grpc.RpcError, match="1 to 64 characters"):
            stub.CancelStreams(pb.CancelStreamsRequest(keys=["k" * 65]))
