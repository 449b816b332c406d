"""Dynamic batching: joins queued requests along their proved batch axes, and never waits for more."""

import contextlib
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from time import perf_counter_ns

import numpy as np

from clinfer.errors import Error, ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer_server.backends.run_slot import WouldWaitError, without_waiting
from clinfer_server.passes.batch_axis import Proof
from clinfer_server.runtime.pipeline import Pipeline
from clinfer_server.runtime.profiling.profiler import Profiler, Trace
from clinfer_server.runtime.request import Request, Stack, Value, array_of

Execute = Callable[[Request, Trace | None], dict[str, Array]]

_SMALLEST_GATHERED = 128 << 10
"""Smaller inputs are joined here, which beats a transfer for each."""

_COMPARED_IN_QUEUE = 1024
"""How many elements of an input with no batch axis are compared while the queue is locked."""


class RowBatcher:
    def __init__(
        self, max_rows: int, proof: Proof, pipeline: Pipeline, execute: Execute, profiler: Profiler
    ) -> None:
        """`execute` runs a request on `pipeline`, which is made from the proof's graph."""
        self._max_rows = max_rows
        self._proof = proof
        self._pipeline = pipeline
        self._execute = execute
        self._profiler = profiler
        self._counted = next(iter(proof.inputs.items()))
        self._preparing: Future[None] | None = None
        self._lock = threading.Lock()

    @property
    def is_preparing(self) -> bool:
        return self._preparing is not None and not self._preparing.done()

    def choose(self, first: Request, waiting: Sequence[Request]) -> list[int]:
        shapes = {name: value.shape for name, value in first.values.items()}
        # A slot that is taken for other work has a request with no inputs.
        if not (waiting and shapes and self._proof.holds_for(shapes)):
            return []
        rows, kind, chosen = self._rows(first), self._kind(first), []
        for index, request in enumerate(waiting):
            if rows >= self._max_rows:
                break
            more = self._rows(request) if request.values else 0
            if 0 < more <= self._max_rows - rows and self._kind(request) == kind:
                rows += more
                chosen.append(index)
        return chosen

    def run(self, requests: Sequence[Request]) -> Sequence[dict[str, Array] | Error] | None:
        """None if each has to run alone, which also finds the one at fault."""
        counts = list(map(self._rows, requests))
        trace = self._profiler.begin()
        if (joined := self._run_joined(requests, counts, trace)) is None:
            return None
        outcomes, first, total = [], 0, sum(counts)
        for request, rows in zip(requests, counts, strict=True):
            results = dict(joined)
            for name, axis in self._proof.outputs.items():
                inner = joined[name].shape[axis] // total
                own = slice(first * inner, (first + rows) * inner)
                results[name] = joined[name][(*[slice(None)] * axis, own)]
            outcomes.append(_outcome(self._hand_out, request, results, trace))
            first += rows
        self._pipeline.spec.counters.batches += 1
        self._pipeline.spec.counters.batched_requests += len(requests)
        if trace is not None:
            self._profiler.record(trace)
        return outcomes

    def stop(self, then: Callable[[], None]) -> None:
        """Call `then` as soon as nothing runs in the background."""
        if self._preparing is None or self._preparing.cancel():
            then()
        else:
            self._preparing.add_done_callback(lambda _: then())

    def _rows(self, request: Request) -> int:
        name, axis = self._counted
        return request.values[name].shape[axis]

    def _kind(self, request: Request) -> dict[str, Hashable]:
        """What the requests of a batch have in common. Each must have as many rows in every input."""
        rows, kind = self._rows(request), dict[str, Hashable]()
        for name, value in request.values.items():
            shape = value.shape
            if (axis := self._proof.inputs.get(name)) is None:
                kind[name] = shape, array_of(value).reshape(-1)[:_COMPARED_IN_QUEUE].tobytes()
            else:
                kind[name] = shape[:axis], shape[axis] - rows, shape[axis + 1 :]
        return kind

    def _run_joined(
        self, requests: Sequence[Request], counts: Sequence[int], trace: Trace | None
    ) -> dict[str, Array] | None:
        """The batch's outputs. It is stopped only once all of its requests have expired or been cancelled."""
        deadline = max(math.inf if request.deadline is None else request.deadline for request in requests)
        batch = Request({}, {}, joined=True, deadline=deadline)
        batch.cancelled = lambda: all(request.cancelled and request.cancelled() for request in requests)
        try:
            for name in requests[0].values:
                if (value := self._join(name, [request.values[name] for request in requests])) is None:
                    return None
                batch.values[name] = value
            if self._proof.membership:
                batch.values[self._proof.membership] = np.eye(len(counts), dtype=bool).repeat(counts, 1)
            with without_waiting():
                results = self._execute(batch, trace)
        except WouldWaitError:
            self._prepare(batch)
            return None
        except (Error, MemoryError):
            return None
        sizes = (results[name].shape[axis : axis + 1] for name, axis in self._proof.outputs.items())
        # The proof takes no account of tensors that turn out empty.
        return results if all(size and size[0] and size[0] % sum(counts) == 0 for size in sizes) else None

    def _join(self, name: str, parts: Sequence[Value]) -> Value | None:
        axis = self._proof.inputs.get(name)
        if axis is None:
            # A copy, since its owner can rewrite shared memory after the others were compared with it.
            shared = array_of(parts[0]).copy()
            content = shared.tobytes()
            return shared if all(array_of(part).tobytes() == content for part in parts[1:]) else None
        if axis:
            return np.concatenate([array_of(part) for part in parts], axis)
        stack = Stack(parts)
        return stack.array if math.prod(stack.shape) * stack.dtype.itemsize < _SMALLEST_GATHERED else stack

    def _prepare(self, batch: Request) -> None:
        """Compile for such a batch in the background. Its requests may need no compiler, so none waits."""

        def run() -> None:
            with contextlib.suppress(Error, MemoryError):
                self._execute(Request(values, {}, joined=True, counted=False), None)

        with self._lock, contextlib.suppress(MemoryError):
            if not self.is_preparing:
                values: dict[str, Value] = {**batch.arrays()}
                self._preparing = self._pipeline.spec.background.submit(run)

    def _hand_out(self, request: Request, rows: dict[str, Array], trace: Trace | None) -> dict[str, Array]:
        request.overlaps()
        results = {}
        for name, array in rows.items():
            start = perf_counter_ns()
            # A view would lead its holder to the other requests' rows.
            own = array if name in request.targets and array.flags.c_contiguous else array.copy()
            results[name] = request.deliver(name, own)
            self._pipeline.note_copy(name, "out of a batch", array.nbytes, start, trace)
        return results


def _outcome(action: Callable[..., dict[str, Array]], *arguments: object) -> dict[str, Array] | Error:
    try:
        return action(*arguments)
    except Error as error:
        error.__context__ = None
        return error.with_traceback(None)  # Its frames hold the memory of the whole batch.
    except MemoryError:
        return ResourceExhaustedError("the host is out of memory")
