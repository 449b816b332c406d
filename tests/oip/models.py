"""Tiny models, and short ways to call them with tritonclient."""

import numpy as np
import onnx.parser
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

X = np.float32([-1, 2, -3, 4])

TYPES = {
    "BOOL": "bool",
    **{name.upper(): name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
    "FP16": "float16",
    "FP32": "float",
    "FP64": "double",
    "BYTES": "string",
}


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {text}').SerializeToString()


def scale(factor):
    return parse(f"scale (float[n] x) => (float[n] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}")


def pair():
    return parse("""pair (float[n] a, float[n] b) => (float[n] sum, float[n] difference) {
        sum = Add(a, b)
        difference = Sub(a, b)
    }""")


def echo(element):
    return parse(f"echo ({element}[n, m] x) => ({element}[n, m] y) {{ y = Identity(x) }}")


def write(path, model):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model)


def inline(name, array):
    tensor = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return tensor.set_data_from_numpy(array)
