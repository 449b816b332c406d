"""The local socket's workloads, which need no front end: a request's bytes in, the reply's out."""

from collections.abc import Callable, Hashable
from typing import TypeAlias

from clinfer.errors import Error
from clinfer.wire import workloads
from clinfer.wire.fields import Buffer
from clinfer_server.backends.cancellation import Cancelled
from clinfer_server.runtime import Call, Engine, Outcome, RunSlot
from clinfer_server.serving.metrics.request_log import RequestLog
from clinfer_server.serving.native import Head, read_head

Handlers: TypeAlias = Callable[[str], "WorkloadHandler"]
"""Makes a handler for the named transport."""

Respond: TypeAlias = Callable[[list[Buffer] | Error], None]
"""Takes a reply's pieces. It is called once, on any thread, and must not wait."""


class WorkloadHandler:
    """Thread-safe. Each connection has its own, which learns the layouts of that caller's requests."""

    def __init__(self, engine: Engine, log: RequestLog, transport: str) -> None:
        self._engine = engine
        self._log = log
        self._transport = transport
        self._reader = workloads.Reader(read_head)

    def warm_up(self, message: Buffer) -> None:
        layout = self._reader.layout(message)
        self._engine.warm_up(layout.head.network, layout.tensors(message), layout.head.outputs, layout.whole)

    def submit(
        self,
        message: Buffer,
        arrived: float,
        deadline: float,
        cancelled: Cancelled,
        caller: Hashable,
        respond: Respond,
    ) -> RunSlot | None:
        """As `Engine.submit`. Times are `time.monotonic`'s, and no deadline is infinity."""
        try:
            layout = self._reader.layout(message)
            inputs = layout.tensors(message)
        except Exception as exception:
            respond(self._log.record_failure("", self._transport, arrived, exception))
            return None
        head = layout.head
        deadline = min(deadline, arrived + head.timeout)
        call = Call(
            head.network,
            inputs,
            head.outputs,
            deadline,
            cancelled,
            layout.whole,
            caller,
            retention=head.retention,
        )
        return self._engine.submit(call, lambda outcome: respond(self._reply(head, arrived, outcome)))

    def _reply(self, head: Head, arrived: float, outcome: Outcome) -> list[Buffer] | Error:
        if isinstance(outcome, Exception):
            return self._log.record_failure(head.network, self._transport, arrived, outcome)
        reply: list[Buffer] = [head.reply_head]
        if len(outcome) > len(head.outputs):
            inline = {name: array for name, array in outcome.items() if name not in head.outputs}
            try:
                reply = workloads.encode(head.reply_head, inline)
            except Exception as exception:
                return self._log.record_failure(head.network, self._transport, arrived, exception)
        self._log.record(head.network, self._transport, arrived)
        return reply
