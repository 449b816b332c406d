"""What the client, the server and the command line agree on. It has no slow import, so --help can use it."""

from typing import Literal, TypeAlias

HOST, PORT, METRICS_PORT = "127.0.0.1", 8001, 8002
ADDRESS = f"{HOST}:{PORT}"
BACKENDS = ("opencl", "cpu", "reference")
MODEL_SUFFIXES = (".onnx", ".tflite")
DRAIN_SECONDS = 25.0
MAX_RUN_SECONDS = 300.0

Precision: TypeAlias = Literal["fp32", "fp16"]
