"""The engine's side of a front end's workloads: their names are resolved, and their outcomes counted."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from clinfer import strings
from clinfer.errors import CancelledError
from clinfer.retention import KeptTensor
from clinfer.runtime_api import Outputs
from clinfer.wire.messages import dtype_to_proto
from clinfer.wire.workloads import check_total
from clinfer_server.media.preprocessor import StalePreprocessorError
from clinfer_server.runtime import Call, Engine, Outcome, RunSlot
from clinfer_server.runtime.scheduling.scheduler import RetiredError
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
        try:
            return self._submit(workload, origin, arrived, call, done, wait=False)
        except BlockingIOError:
            self._engine.threads.submit(self._submit_and_run, workload, origin, arrived, call, done)
            return None

    def cancel(self, call: Cancellable) -> None:
        """Nothing to do: the engine asks the call."""

    def _submit_and_run(self, *arguments: Any) -> None:
        if slot := self._submit(*arguments, wait=True):
            slot.run_once()

    def _submit(
        self,
        workload: Workload,
        origin: Origin,
        arrived: float,
        call: Cancellable,
        done: Completion,
        *,
        wait: bool,
    ) -> RunSlot | None:
        network, transport, cancelled_keys = workload.network, origin.transport, self._cancelled_keys
        inputs: Mapping[str, Any] = workload.inputs
        outputs: Mapping[str, Any] = workload.outputs
        timeout, only_on, policy = workload.timeout, None, None
        result_of: Callable[[Outputs], Result] = partial(_without_imported, outputs)

        def is_cancelled() -> bool:
            return call.has_ended() or origin.stream_key in cancelled_keys

        def fail(exception: Exception) -> None:
            done(self._log.record_failure(network, transport, arrived, exception))

        def finish(outcome: Outcome) -> None:
            if isinstance(outcome, Exception):
                if isinstance(outcome, RetiredError):
                    self._engine.threads.submit(self._submit_and_run, workload, origin, arrived, call, done)
                    return None
                return done(outcome) if isinstance(outcome, StalePreprocessorError) else fail(outcome)
            try:
                result = result_of(outcome)
            except Exception as exception:
                return fail(exception)
            self._log.record(network, transport, arrived)
            return done(result)

        if workload.error or is_cancelled():
            fail(workload.error or CancelledError("the request was cancelled"))
            return None
        if workload.version is not None:
            try:
                resolved = self._resolver.resolve(workload, origin.peer, wait=wait)
            except Exception as exception:
                if isinstance(exception, BlockingIOError) and not wait:
                    raise
                fail(exception)
                return None
            only_on, inputs, outputs, timeout, policy, result_of = resolved
            network = only_on.info.name
        deadline = min(origin.deadline, arrived + timeout)
        rest = workload.key, origin.peer, workload.preprocessor, only_on, policy, workload.retention
        return self._engine.submit(Call(network, inputs, outputs, deadline, is_cancelled, *rest), finish)


def _without_imported(imported: Mapping[str, object], outputs: Outputs) -> Result:
    """Raises if the protocol cannot carry the rest, so that the request counts as failed."""
    inline = {name: array for name, array in outputs.items() if name not in imported}
    size = 0
    for name, array in inline.items():
        dtype_to_proto(name, array.dtype)
        if not isinstance(array, KeptTensor):
            size += array.nbytes + strings.utf8_bytes(name, array) if array.dtype.hasobject else array.nbytes
    check_total(size)
    return Result(inline)
