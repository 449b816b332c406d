"""The order of a stream's requests, through front ends in processes of their own."""

from multiprocessing import shared_memory

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from numpy.testing import assert_array_equal
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.oip.models import X, inline, scale
from tests.servers import ServerProcess, wait_until
from tests.serving.models import FOR_EVER, counter


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    (folder / "counter.onnx").write_bytes(counter())
    (folder / "double.onnx").write_bytes(scale(2))
    with ServerProcess(folder, "--backends", "cpu", "--named-shm", "copy", "--workers", 2) as process:
        yield process
        assert "Traceback" not in process.log, process.log


def test_inline_requests_overlap_and_their_replies_keep_the_order(server):
    answers = []
    with triton.InferenceServerClient(server.address) as client:
        endless = client.async_infer("counter", [inline("steps", np.array(FOR_EVER))], lambda **_: None)
        wait_until(lambda: server.metric("clinfer_running_requests"))
        client.start_stream(lambda result, error: answers.append(error or result))
        client.async_stream_infer("counter", [inline("steps", np.array(7))])
        for number in range(20):
            client.async_stream_infer("double", [inline("x", X * number)])
        wait_until(lambda: server.metric("clinfer_requests_total", network="double") == 20)
        assert not answers
        endless.cancel()
        wait_until(lambda: len(answers) == 21)
    assert answers[0].as_numpy("count") == 7
    assert_array_equal([each.as_numpy("y") for each in answers[1:]], [2 * X * number for number in range(20)])


def test_what_streams_read_ahead_leaves_room_in_the_queue_for_256_of_them(server):
    def request(steps):
        tensor = {"name": "steps", "datatype": "INT64"}
        contents = [np.int64(steps).tobytes()]
        return service_pb2.ModelInferRequest(
            model_name="counter", inputs=[tensor], raw_input_contents=contents
        )

    with grpc.insecure_channel(server.address) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        endless = stub.ModelInfer.future(request(FOR_EVER))
        wait_until(lambda: server.metric("clinfer_running_requests"))
        streams = [stub.ModelStreamInfer(iter([request(1)] * 40)) for _ in range(2)]
        wait_until(lambda: server.metric("clinfer_queued_requests") >= 64)
        streams += [stub.ModelStreamInfer(iter([request(1)])) for _ in range(254)]
        wait_until(lambda: server.metric("clinfer_queued_requests") >= 64 + 254)
        endless.cancel()
        assert [reply.error_message for stream in streams for reply in stream] == [""] * (80 + 254)


def test_a_request_reads_the_shared_memory_that_the_one_before_wrote(request, server):
    block, answers = shared_memory.SharedMemory(create=True, size=32), []
    request.addfinalizer(block.unlink)
    block.buf[:16] = X.tobytes()
    with triton.InferenceServerClient(server.address) as client:
        client.register_system_shared_memory("halves", block.name, 32)
        client.start_stream(lambda result, error: answers.append(error))
        for source in [0, 16] * 10:
            x, y = triton.InferInput("x", [4], "FP32"), triton.InferRequestedOutput("y")
            x.set_shared_memory("halves", 16, source)
            y.set_shared_memory("halves", 16, 16 - source)
            client.async_stream_infer("double", [x], outputs=[y])
        wait_until(lambda: len(answers) == 20)
    assert answers == [None] * 20
    assert bytes(block.buf[:16]) == (X * 2**20).tobytes()
