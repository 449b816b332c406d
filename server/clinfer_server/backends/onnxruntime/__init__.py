"""The `cpu` backend: ONNX Runtime, so that a rare operator never stops a model from loading."""

from clinfer_server.backends.onnxruntime.backend import CpuBackend

__all__ = ["CpuBackend"]
