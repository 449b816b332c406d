"""Requests of different lengths as one padded batch, without a runtime."""

import pickle

import numpy as np

from clinfer_server.passes.batch_axis import prove
from clinfer_server.passes.length_axis import prove_lengths
from clinfer_server.runtime.batching.padding import Padding


class PaddedBatch:
    """`inputs` is None if the proofs' guards keep the requests apart."""

    def __init__(self, graph, requests):
        proof = prove(graph)
        proof, lengths = pickle.loads(pickle.dumps((proof, prove_lengths(proof))))  # as from a compile worker
        self.proof = proof
        self.graph, self.inputs = lengths.rewritten(), None
        name, axis = next(iter(proof.inputs.items()))
        self._rows = rows = [request[name].shape[axis] for request in requests]
        shapes = [{name: array.shape for name, array in request.items()} for request in requests]
        sizes = [lengths.sizes(each) if proof.holds_for(each) else None for each in shapes]
        self._padding = None not in sizes and Padding(lengths, sizes)
        if not (self._padding and self._padding.fits):
            return
        self.inputs = requests[0] | self._padding.row_inputs(rows)
        for name, axis in proof.inputs.items():
            parts = [request[name] for request in requests]
            is_padded = name in lengths.inputs
            self.inputs[name] = (
                self._padding.join(name, parts, axis) if is_padded else np.concatenate(parts, axis)
            )
        if proof.membership:
            self.inputs[proof.membership] = np.eye(len(rows), dtype=bool).repeat(rows, 1)

    def split(self, outputs):
        """Each request's own outputs."""
        results = [dict(outputs) for _ in self._rows]
        for name, axis in self.proof.outputs.items():
            ends = np.cumsum(self._rows[:-1]) * outputs[name].shape[axis] // sum(self._rows)
            for result, part in zip(results, np.split(outputs[name], ends, axis), strict=True):
                result[name] = part
        for index, result in enumerate(results):
            self._padding.cut(index, result)
        return results
