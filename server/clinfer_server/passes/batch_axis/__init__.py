"""Proves that requests can be joined, by following the batch axis through a graph.

The claim is this: if a run of the joined inputs succeeds, each request would succeed alone, and would give
its own rows of the joined outputs. Whatever no rule covers is not proved.
"""

from clinfer_server.passes.batch_axis.proof import Proof, prove
from clinfer_server.passes.batch_axis.sizes import UnprovedError

__all__ = ["Proof", "UnprovedError", "prove"]
