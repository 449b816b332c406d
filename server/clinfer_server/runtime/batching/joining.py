"""Joins requests along their proved batch axes, and splits the batch's outputs among them."""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from time import perf_counter_ns

import numpy as np

from clinfer.descriptions import Shape
from clinfer.errors import Error, ResourceExhaustedError
from clinfer.runtime_api import Outputs
from clinfer_server.passes.batch_axis import Proof
from clinfer_server.runtime.batching.lazy_pipeline import LazyPipeline
from clinfer_server.runtime.batching.policy import Block
from clinfer_server.runtime.pipeline import Pipeline
from clinfer_server.runtime.profiling.profiler import Profiler, Trace
from clinfer_server.runtime.request import Request, Stack, Value, array_of
from clinfer_server.runtime.scheduling.job import Outcome, detached

_SMALLEST_GATHERED = 128 << 10
"""Smaller inputs are joined here, which beats a transfer for each."""

_COMPARED_IN_QUEUE = 1024
"""How many elements of an input with no batch axis are compared while the queue is locked."""

_KEPT_SHAPES = 1024


class Joiner:
    def __init__(self, proof: Proof, main: Pipeline, profiler: Profiler) -> None:
        self._proof = proof
        self._main = main
        self._profiler = profiler
        self._inputs = inputs = tuple(main.spec.graph.inputs)
        self._shared_inputs = [name for name in inputs if name not in proof.inputs]
        self._block_for = lru_cache(_KEPT_SHAPES)(partial(_block_for, proof, inputs))
        self._pipeline = LazyPipeline(main, proof.graph if proof.membership else None)
        self.pipelines = [self._pipeline]

    def block_of(self, request: Request) -> Block | None:
        """None if the request cannot be joined."""
        values = request.values
        if not values or self._pipeline.is_refused:  # a slot that is taken for other work has no inputs
            return None
        block = self._block_for(*[values[name].shape for name in self._inputs])
        if block and self._shared_inputs:
            starts = (array_of(values[name]).reshape(-1)[:_COMPARED_IN_QUEUE] for name in self._shared_inputs)
            return block._replace(kind=(block.kind, *(start.tobytes() for start in starts)))
        return block

    def run(self, requests: Sequence[Request], blocks: Sequence[Block]) -> list[Outcome] | None:
        """None if the batch failed. Raises WouldWaitError if it has to be compiled first."""
        counts = [block.rows for block in blocks]
        trace = self._profiler.begin()
        if (joined := self._run_joined(requests, counts, trace)) is None:
            return None
        total = sum(counts)
        axes = [
            (name, (slice(None),) * axis, joined[name].shape[axis] // total)
            for name, axis in self._proof.outputs.items()
        ]
        outcomes, first = [], 0
        for request, rows in zip(requests, counts, strict=True):
            results = joined.copy()
            for name, outer, inner in axes:
                results[name] = joined[name][(*outer, slice(first * inner, (first + rows) * inner))]
            outcomes.append(self._hand_out(request, results, trace))
            first += rows
        if trace is not None:
            self._profiler.record(trace)
        return outcomes

    def _run_joined(
        self, requests: Sequence[Request], counts: Sequence[int], trace: Trace | None
    ) -> Outputs | None:
        """The batch's outputs. It is stopped only once all of its requests have expired or been cancelled."""
        batch = Request({}, {}, joined=True, deadline=max(request.deadline for request in requests))
        batch.cancelled = lambda: all(request.cancelled and request.cancelled() for request in requests)
        try:
            for name in self._inputs:
                if (value := self._join(name, [request.values[name] for request in requests])) is None:
                    return None
                batch.values[name] = value
            if self._proof.membership:
                batch.values[self._proof.membership] = np.eye(len(counts), dtype=bool).repeat(counts, 1)
            results = self._pipeline.run(batch, trace)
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

    def _hand_out(self, request: Request, rows: Outputs, trace: Trace | None) -> Outcome:
        try:
            request.overlaps()
            for name, array in rows.items():
                start = 0 if trace is None else perf_counter_ns()
                # A view would lead its holder to the other requests' rows.
                own = array if name in request.targets and array.flags.c_contiguous else array.copy()
                rows[name] = request.deliver(name, own)
                self._main.note_copy(name, "out of a batch", array.nbytes, start, trace)
        except Error as error:
            return detached(error)
        except MemoryError:
            return ResourceExhaustedError("the host is out of memory")
        return rows


def _block_for(proof: Proof, names: Sequence[str], *given: Shape) -> Block | None:
    shapes = dict(zip(names, given, strict=True))
    if not proof.holds_for(shapes):
        return None
    rows = next(shapes[name][axis] for name, axis in proof.inputs.items())
    one_row = proof.with_rows(shapes, 1)
    kind: Hashable = tuple(one_row.values())
    return Block(kind, rows, sum(math.prod(one_row[name]) for name in proof.inputs))
