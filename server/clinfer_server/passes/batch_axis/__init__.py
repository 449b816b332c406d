"""Proves that requests can be batched, by abstract interpretation that follows the batch axis.

The claim: if a run of the joined inputs succeeds, each request would succeed alone, and would give its own
rows of the joined outputs. `facts.py` and `sizes.py` are the abstract domain, and `transfer/` has a transfer
function for each operator. The analysis is conservative: what none of them covers is not proved.
"""

from clinfer_server.passes.batch_axis.proof import Proof, prove
from clinfer_server.passes.batch_axis.sizes import UnprovedError

__all__ = ["Proof", "UnprovedError", "prove"]
