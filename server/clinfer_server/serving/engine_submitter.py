"""The engine's side of a front end's workloads: their names are resolved, and their outcomes counted."""

from collections.abc import Mapping
from functools import partial

from clinfer.errors import CancelledError
from clinfer.runtime_api import Outputs
from clinfer.wire.messages import dtype_to_proto
from clinfer.wire.workloads import check_total
from clinfer_server.runtime import Call, Engine, Outcome, RunSlot
from clinfer_server.serving.grpc.stream_keys import CancelledKeys
from clinfer_server.serving.metrics.request_log import RequestLog
from clinfer_server.serving.oip.resolver import Resolver
from clinfer_server.serving.workload import Cancellable, Completion, Origin, Result, Workload


class EngineSubmitter:
    def __init__(
        self, engine: Engine, log: RequestLog, resolver: Resolver, cancelled_keys: CancelledKeys
    ) -> None:
        self._engine = engine
        self._log = log
        self._resolver = resolver
        self._cancelled_keys = cancelled_keys

    def submit(
        self, workload: Workload, origin: Origin, arrived: float, call: Cancellable, done: Completion
    ) -> RunSlot | None:
        network, inputs, outputs, timeout, key, version, _, error = workload
        transport, peer, deadline, stream_key = origin
        log, cancelled_keys = self._log, self._cancelled_keys
        result_of = partial(_without_imported, outputs)

        def is_cancelled() -> bool:
            return call.has_ended() or stream_key in cancelled_keys

        def finish(outcome: Outcome) -> None:
            if not isinstance(outcome, Exception):
                try:
                    result = result_of(outcome)
                except Exception as exception:
                    done(log.record_failure(network, transport, arrived, exception))
                    return
                log.record(network, transport, arrived)
                done(result)
            else:
                done(log.record_failure(network, transport, arrived, outcome))

        if error or is_cancelled():
            finish(error or CancelledError("the request was cancelled"))
            return None
        if version is not None:
            try:
                inputs, outputs, result_of = self._resolver.resolve(workload, peer)  # type: ignore[assignment]
            except Exception as exception:
                finish(exception)
                return None
        deadline = min(deadline, arrived + timeout)
        return self._engine.submit(Call(network, inputs, outputs, deadline, is_cancelled, key, peer), finish)  # type: ignore[arg-type]

    def cancel(self, call: Cancellable) -> None:
        """Nothing to do: the engine asks the call."""


def _without_imported(imported: Mapping[str, object], outputs: Outputs) -> Result:
    """Raises if the protocol cannot carry the rest, so that the request counts as failed."""
    inline = {name: array for name, array in outputs.items() if name not in imported}
    for name, array in inline.items():
        dtype_to_proto(name, array.dtype)
    check_total(sum([array.nbytes for array in inline.values()]))
    return Result(inline)
