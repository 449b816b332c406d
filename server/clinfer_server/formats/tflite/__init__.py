"""TFLite files, translated to ONNX's operators."""

from clinfer_server.formats.tflite.reader import read_tflite

__all__ = ["read_tflite"]
