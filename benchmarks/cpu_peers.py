"""ONNX Runtime, OpenVINO and LiteRT in process, each on every core that the process may use.

A peer is a function of a model's path and its inputs by name. It returns a call that gives outputs by name.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
import openvino
from ai_edge_litert.interpreter import Interpreter, OpResolverType

THREADS = len(os.sched_getaffinity(0))


def onnx_runtime(path, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda: dict(zip(names, session.run(names, inputs), strict=True))


def open_vino(path, inputs):
    """Compiled for the exact shapes, and held to float32: left alone it takes bfloat16 where it can."""
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(model, "CPU", settings | {"INFERENCE_NUM_THREADS": THREADS})
    request = compiled.create_infer_request()
    request.infer(inputs)
    outputs = {name: request.get_tensor(port) for port in compiled.outputs for name in port.names}

    def call():
        request.infer(share_outputs=True)
        return {name: tensor.data for name, tensor in outputs.items()}

    return call


def lite_rt(path, inputs, kernels=OpResolverType.AUTO):
    interpreter = Interpreter(str(path), num_threads=THREADS, experimental_op_resolver_type=kernels)
    ports = {port["name"]: port for port in interpreter.get_input_details()}
    for name, array in inputs.items():
        if tuple(ports[name]["shape"]) != array.shape:
            interpreter.resize_tensor_input(ports[name]["index"], array.shape)
    interpreter.allocate_tensors()
    outputs = {port["name"]: port["index"] for port in interpreter.get_output_details()}

    def call():
        for name, array in inputs.items():
            interpreter.set_tensor(ports[name]["index"], array)
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in outputs.items()}

    return call


def lite_rt_reference(path, inputs):
    return lite_rt(path, inputs, OpResolverType.BUILTIN_REF)


PEERS = {
    ".onnx": {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino},
    ".tflite": {"LiteRT": lite_rt, "OpenVINO": open_vino},
}
"""The first of each gives the expected outputs."""

SECOND_REFERENCES = {".onnx": open_vino, ".tflite": lite_rt_reference}
"""How far these are from the first shows how far rounding alone moves a model's outputs."""
