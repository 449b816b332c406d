"""Proves that requests of different lengths can be batched, and rewrites the graph to mask their padding.

It builds on the proof of the batch axis, whose symbolic shapes it reads. Each request is padded at the end to
the longest. The invariant: without its padding, a request's part of any tensor is what it would have alone.
Padding may hold anything, NaN included, so it is overwritten wherever an operator would read it.

`formulas.py` says how each size follows from the length, `masks.py` emits the masks, and `rules/` has a rule
for each operator. What no rule covers is not proved.
"""

from clinfer_server.passes.length_axis.proof import LengthProof, RequestSizes, prove_lengths

__all__ = ["LengthProof", "RequestSizes", "prove_lengths"]
