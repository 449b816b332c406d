"""Model files -> Graph."""

from clinfer_server.formats.reader import read_model

__all__ = ["read_model"]
