"""Expands the fused operators that ONNX Runtime's tools write into ONNX's own, which every pass knows."""

from clinfer_server.passes.expansion.rewrite import expand

__all__ = ["expand"]
