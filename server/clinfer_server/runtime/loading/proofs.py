"""The proofs by which a network's requests can be batched, found in a compile worker."""

from functools import partial
from typing import NamedTuple

from clinfer import fast_paths
from clinfer_server.backends.worker.compile_pool import CompilePool
from clinfer_server.graph import Graph
from clinfer_server.passes.batch_axis import Proof, UnprovedError, prove
from clinfer_server.passes.length_axis import LengthProof, prove_lengths


class Proofs(NamedTuple):
    rows: Proof | None = None
    lengths: LengthProof | None = None
    unbatched_reason: str = ""
    unpadded_reason: str = ""


def find_proofs(pool: CompilePool, graph: Graph) -> Proofs:
    return pool.call(partial(_proofs, graph, pads=fast_paths.enabled().padded_batches))


def _proofs(graph: Graph, *, pads: bool) -> Proofs:
    try:
        rows = prove(graph)
    except UnprovedError as error:
        return Proofs(unbatched_reason=str(error))
    try:
        return Proofs(rows, prove_lengths(rows) if pads else None)
    except UnprovedError as error:
        return Proofs(rows, unpadded_reason=str(error))
