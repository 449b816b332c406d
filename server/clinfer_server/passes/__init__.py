"""Passes over the graph that do not depend on input shapes or on a backend."""

from clinfer_server.passes.order import simplify
from clinfer_server.passes.spill import spill_constants

__all__ = ["simplify", "spill_constants"]
