"""Lowering: ONNX's operators as tensors of the IR."""
