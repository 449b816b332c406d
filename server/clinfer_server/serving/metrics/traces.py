"""OpenTelemetry traces of workloads. Only a server that is given a collector imports this."""

import os
import threading
from functools import partial
from time import monotonic, time
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from clinfer import __version__
from clinfer.errors import Error, InvalidArgumentError
from clinfer.wire import status
from clinfer_server.runtime import RunSlot
from clinfer_server.runtime.profiling import finished_run
from clinfer_server.serving.workload import Cancellable, Completion, Origin, Result, Submitter, Workload

_FLUSH_SECONDS = 2.0
"""How long a collector that does not answer may hold up the server's exit."""
_PROPAGATOR = TraceContextTextMapPropagator()


class TracingSubmitter:
    """Spans are made once a workload is answered, from the times that were noted, so they delay no reply."""

    def __init__(self, submitter: Submitter, endpoint: str) -> None:
        self._submitter = submitter
        service = {
            "service.name": os.environ.get("OTEL_SERVICE_NAME", "clinfer"),
            "service.version": __version__,
        }
        resource = Resource.create(service)
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(_traces_url(endpoint))))
        self._tracer = self._provider.get_tracer("clinfer", __version__)
        finished_run.is_wanted = True

    def submit(
        self, workload: Workload, origin: Origin, arrived: float, call: Cancellable, done: Completion
    ) -> RunSlot | None:
        traced = partial(self._complete, workload.network[:200], origin, arrived, done)
        return self._submitter.submit(workload, origin, arrived, call, traced)

    def cancel(self, call: Cancellable) -> None:
        self._submitter.cancel(call)

    def close(self) -> None:
        """Send the spans that are left."""
        flush = threading.Thread(target=self._provider.shutdown, name="clinfer-traces", daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)

    def _complete(
        self, network: str, origin: Origin, arrived: float, done: Completion, outcome: Result | Error
    ) -> None:
        answered = monotonic()
        done(outcome)
        epoch = time() - monotonic()

        def at(moment: float) -> int:
            return round((epoch + moment) * 1e9)

        headers = dict(zip(("traceparent", "tracestate"), origin.trace or (), strict=False))
        attributes = {"clinfer.network": network, "clinfer.transport": origin.transport}
        request = self._tracer.start_span(
            "request", _PROPAGATOR.extract(headers), trace.SpanKind.SERVER, attributes, start_time=at(arrived)
        )
        if isinstance(outcome, Error):  # its message may quote the caller's data
            request.set_attribute("error.type", status.code_of(outcome).name)
            request.set_status(trace.StatusCode.ERROR)
        elif request.is_recording() and (run := finished_run.current.get()):
            start = partial(self._tracer.start_span, context=trace.set_span_in_context(request))
            began = max(run.began, arrived)  # it may have joined a batch as that was being formed
            start("queue", start_time=at(arrived)).end(at(began))
            batch = {"clinfer.batch.size": run.requests, "clinfer.batch.id": round(run.began * 1e9)}
            span = start("run", attributes=batch, start_time=at(began))
            if (used := run.on_device).device:
                within, named = trace.set_span_in_context(span), {"clinfer.device": used.device}
                start("device", context=within, attributes=named, start_time=at(used.began)).end(
                    at(used.ended)
                )
            span.end(at(run.ended))
        request.end(at(answered))


def _traces_url(endpoint: str) -> str:
    try:
        parts = urlsplit(endpoint)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts._replace(path=parts.path.rstrip("/") or "/v1/traces").geturl()
    except ValueError:
        pass
    raise InvalidArgumentError("--otlp-endpoint takes a collector's URL, such as http://localhost:4318")
