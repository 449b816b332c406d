"""Type and shape inference: ONNX's own, with its gaps filled and its mistakes corrected."""

from clinfer_server.graph.inference.infer import infer_tensors, size_names

__all__ = ["infer_tensors", "size_names"]
