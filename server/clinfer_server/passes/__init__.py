"""Graph rewrites, partitioning and the batching proof. None depends on input shapes or on a backend."""

from clinfer_server.passes.expansion import expand
from clinfer_server.passes.pipeline import simplify
from clinfer_server.passes.spill import spill_constants

__all__ = ["expand", "simplify", "spill_constants"]
