"""Joins requests along their proved batch axes, padded to one length, and splits the outputs among them."""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from time import perf_counter_ns
from typing import NamedTuple, cast

import numpy as np

from clinfer.descriptions import Shape
from clinfer.errors import Error, ResourceExhaustedError
from clinfer.runtime_api import Outputs
from clinfer_server.passes.batch_axis import Proof
from clinfer_server.passes.length_axis import LengthProof, RequestSizes
from clinfer_server.runtime.batching.lazy_pipeline import LazyPipeline
from clinfer_server.runtime.batching.padding import Padding
from clinfer_server.runtime.batching.policy import Block
from clinfer_server.runtime.memory.device_tensors import DeviceTensor
from clinfer_server.runtime.memory.views import DmaBufView
from clinfer_server.runtime.pipeline import Pipeline
from clinfer_server.runtime.profiling.profiler import Profiler, Trace
from clinfer_server.runtime.request import Request, Stack, Value, array_of
from clinfer_server.runtime.scheduling.job import Outcome
from clinfer_server.tracebacks import detached

_SMALLEST_GATHERED = 128 << 10
"""Smaller inputs are joined here, which beats a transfer for each."""

_COMPARED_IN_QUEUE = 1024
"""How many elements of an input with no batch axis are compared while the queue is locked."""

_KEPT_SHAPES = 1024


class Joiner:
    def __init__(self, proof: Proof, lengths: LengthProof | None, main: Pipeline, profiler: Profiler) -> None:
        self._proof = proof
        self._lengths = lengths
        self._main = main
        self._profiler = profiler
        self._inputs = inputs = tuple(main.spec.graph.inputs)
        self._shared_inputs = [name for name in inputs if name not in proof.inputs]
        self._measure = lru_cache(_KEPT_SHAPES)(partial(_measure, proof, lengths, inputs))
        self._plain = LazyPipeline(main, (lambda: proof.graph) if proof.membership else None)
        in_worker = main.spec.compile_pool.call
        self._padded = LazyPipeline(main, partial(in_worker, lengths.rewritten)) if lengths else self._plain
        self.pipelines = [self._plain, self._padded] if lengths else [self._plain]

    def block_of(self, request: Request) -> Block | None:
        """None if the request cannot be joined."""
        values = request.values
        if not values or request.alone or self._plain.is_refused:  # a slot for other work has no inputs
            return None
        measured = self._measure(*[values[name].shape for name in self._inputs])
        block = measured.exact if self._padded.is_refused else measured.padded
        if block and self._shared_inputs:
            if any(type(values[name]) is DmaBufView for name in self._shared_inputs):
                return None  # reading one may wait or fail, and the queue is locked
            return block._replace(kind=(block.kind, *[_fingerprint(values[x]) for x in self._shared_inputs]))
        return block

    def run(self, requests: Sequence[Request], blocks: Sequence[Block]) -> list[Outcome] | None:
        """None if the batch failed. Raises WouldWaitError if it has to be compiled first."""
        counts = [block.rows for block in blocks]
        is_ragged = any(block.width != blocks[0].width for block in blocks)
        padding = self._padding_for(requests) if is_ragged else None
        if padding and (self._padded.is_refused or not padding.fits):
            return None
        trace = self._profiler.begin()
        if (joined := self._run_joined(requests, counts, padding, trace)) is None:
            return None
        total = sum(counts)
        axes = [
            (name, (slice(None),) * axis, joined[name].shape[axis] // total)
            for name, axis in self._proof.outputs.items()
        ]
        outcomes, first = [], 0
        for index, (request, rows) in enumerate(zip(requests, counts, strict=True)):
            results = joined.copy()
            for name, outer, inner in axes:
                results[name] = joined[name][(*outer, slice(first * inner, (first + rows) * inner))]
            if padding:
                padding.cut(index, results)
            outcomes.append(self._hand_out(request, results, trace))
            first += rows
        if trace is not None:
            self._profiler.record(trace)
        return outcomes

    def _padding_for(self, requests: Sequence[Request]) -> Padding:
        assert self._lengths
        shapes = ([request.values[name].shape for name in self._inputs] for request in requests)
        sizes = [cast(RequestSizes, self._measure(*each).sizes) for each in shapes]
        return Padding(self._lengths, sizes)

    def _run_joined(
        self, requests: Sequence[Request], counts: Sequence[int], padding: Padding | None, trace: Trace | None
    ) -> Outputs | None:
        """The batch's outputs. It is stopped only once all of its requests have expired or been cancelled."""
        batch = Request({}, {}, joined=True, deadline=max(request.deadline for request in requests))
        batch.cancelled = lambda: all(request.cancelled and request.cancelled() for request in requests)
        try:
            for name in self._inputs:
                parts = [request.values[name] for request in requests]
                if (value := self._join(name, parts, padding)) is None:
                    return None
                batch.values[name] = value
            if padding:
                batch.values.update(padding.row_inputs(counts))
            if self._proof.membership:
                batch.values[self._proof.membership] = np.eye(len(counts), dtype=bool).repeat(counts, 1)
            results = (self._padded if padding else self._plain).run(batch, trace)
        except (Error, MemoryError):
            return None
        sizes = (results[name].shape[axis : axis + 1] for name, axis in self._proof.outputs.items())
        # The proof takes no account of tensors that turn out empty.
        return results if all(size and size[0] and size[0] % sum(counts) == 0 for size in sizes) else None

    def _join(self, name: str, parts: Sequence[Value], padding: Padding | None) -> Value | None:
        axis = self._proof.inputs.get(name)
        if axis is None and isinstance(parts[0], DeviceTensor):
            return parts[0] if all(part is parts[0] for part in parts) else None
        if axis is None:
            # A copy, since its owner can rewrite shared memory after the others were compared with it.
            shared = array_of(parts[0]).copy()
            content = shared.tobytes()
            return shared if all(array_of(part).tobytes() == content for part in parts[1:]) else None
        if padding and name in padding.inputs:
            return padding.join(name, list(map(array_of, parts)), axis)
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


def _fingerprint(value: Value) -> Hashable:
    """Equal for inputs that may be equal. A device tensor is not read for this."""
    if isinstance(value, DeviceTensor):
        return id(value)
    return array_of(value).reshape(-1)[:_COMPARED_IN_QUEUE].tobytes()


class _Measured(NamedTuple):
    """The blocks of a request with certain shapes. They are None if it cannot be joined."""

    exact: Block | None
    """Its kind has its length."""
    padded: Block | None
    """Its kind leaves the length out, if it has `sizes`."""
    sizes: RequestSizes | None = None


def _measure(proof: Proof, lengths: LengthProof | None, names: Sequence[str], *given: Shape) -> _Measured:
    shapes = dict(zip(names, given, strict=True))
    if not proof.holds_for(shapes):
        return _Measured(None, None)
    rows = next(shapes[name][axis] for name, axis in proof.inputs.items())
    one_row = proof.with_rows(shapes, 1)
    exact = Block(tuple(one_row.values()), rows, sum(math.prod(one_row[name]) for name in proof.inputs))
    if not lengths or not (sizes := lengths.sizes(shapes)):
        return _Measured(exact, exact)
    for name, axis in lengths.inputs.items():
        one_row[name] = (*one_row[name][:axis], -1, *one_row[name][axis + 1 :])
    return _Measured(exact, exact._replace(kind=(*one_row.values(), sizes.kind)), sizes)
