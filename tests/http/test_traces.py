"""Traces, as a collector on loopback gets them."""

import threading
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import clinfer
from clinfer.v1 import runtime_pb2 as pb
from clinfer.v1.runtime_pb2_grpc import RuntimeStub
from clinfer_server.serving.metrics.traces import TracingSubmitter
from tests.http.calls import call, connect, counting, receive, request, send
from tests.servers import run_script, wait_until
from tests.serving.models import FOR_EVER, X, counter, relu

PARENT = "00f067aa0ba902b7"


def traceparent(number, flags="01"):
    return f"00-{number:032x}-{PARENT}-{flags}"


@pytest.fixture
def collector():
    """Its `traces` are by number, each with its spans by name."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            for span in sent.resource_spans[0].scope_spans[0].spans if self.path == "/v1/traces" else ():
                server.traces.setdefault(int.from_bytes(span.trace_id), {})[span.name] = span
            self.send_response_only(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.traces = {}
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def attributes(span):
    return {each.key: each.value.string_value or each.value.int_value for each in span.attributes}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_callers_trace_goes_on_through_the_queue_the_run_and_the_device(start_server, collector, workers):
    endpoint = f"http://127.0.0.1:{collector.server_port}"
    server = start_server("--http-port=0", f"--workers={workers}", "--otlp-endpoint", endpoint)
    with server.connect() as client:
        client.load_network(relu(), name="relu")
        client.load_network(counter(), name="counter", backends=["cpu"])
        device = client.network("relu").info.device
    infer = "/v2/models/relu/infer"
    assert call(server, infer, request([1]), {"Traceparent": traceparent(1)}).status == 200
    assert call(server, infer, request(["secret"]), {"traceparent": traceparent(2)}).status == 400
    assert call(server, infer, request([1]), {"traceparent": traceparent(3, "00")}).status == 200
    assert call(server, infer, request([1]), {"traceparent": "nonsense"}).status == 200
    with grpc.insecure_channel(server.address) as channel:
        message = pb.WorkloadRequest(network="relu")
        message.inputs.add(name="x", dtype=pb.DATA_TYPE_FLOAT32, shape=X.shape, data=X.tobytes())
        RuntimeStub(channel).EnqueueWorkload(message, metadata=[("traceparent", traceparent(4))])
    with ExitStack() as stack:
        first, second = (stack.enter_context(closing(connect(server.http_url))) for _ in range(2))
        send(first, "/v2/models/counter/infer", counting(FOR_EVER), {"traceparent": traceparent(5)})
        wait_until(lambda: server.metric("clinfer_running_requests"))
        send(second, "/v2/models/counter/infer", counting(1), {"traceparent": traceparent(6)})
        wait_until(lambda: server.metric("clinfer_queued_requests"))
        first.close()
        assert receive(second).status == 200
    assert server.stop() == 0

    traces = collector.traces
    assert len(traces) == 6, "the one that was not sampled is left out, and the nonsense starts its own"
    for number, transport in ((1, "http"), (4, "unary"), (6, "http")):
        whole, queue, run = (traces[number][name] for name in ("request", "queue", "run"))
        assert whole.parent_span_id.hex() == PARENT
        assert queue.parent_span_id == run.parent_span_id == whole.span_id
        times = [getattr(span, f"{end}_time_unix_nano") for span in (queue, run) for end in ("start", "end")]
        assert (
            whole.start_time_unix_nano
            <= times[0]
            <= times[1]
            == times[2]
            < times[3]
            <= whole.end_time_unix_nano
        )
        assert attributes(whole)["clinfer.transport"] == transport
        assert attributes(run)["clinfer.batch.size"] == 1
    run, on_device = traces[1]["run"], traces[1]["device"]
    assert on_device.parent_span_id == run.span_id
    assert run.start_time_unix_nano <= on_device.start_time_unix_nano < on_device.end_time_unix_nano
    assert on_device.end_time_unix_nano <= run.end_time_unix_nano
    assert attributes(on_device)["clinfer.device"] == device
    assert "device" not in traces[6], "it ran on `cpu`"
    assert list(traces[2]) == ["request"]
    assert attributes(traces[2]["request"])["error.type"] == "INVALID_ARGUMENT"
    assert "secret" not in str(traces)
    assert attributes(traces[5]["request"])["error.type"] == "CANCELLED"
    assert traces[6]["queue"].start_time_unix_nano < traces[5]["request"].end_time_unix_nano


@pytest.mark.parametrize(
    "endpoint", ["localhost:4318", "ftp://localhost", "http://", "http://localhost:port"]
)
def test_an_endpoint_must_be_a_url(endpoint):
    with pytest.raises(clinfer.InvalidArgumentError, match="a collector's URL"):
        TracingSubmitter(None, endpoint)


def test_a_server_that_does_not_trace_imports_none_of_it():
    code = "import sys, clinfer_server.serving.server; print(*sys.modules, sep='\\n')"
    assert "opentelemetry" not in run_script(code)
