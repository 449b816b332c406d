"""Writes small TFLite files, and runs them in LiteRT and, translated, in ONNX Runtime."""

import os
from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from clinfer_server.formats import read_model
from clinfer_server.graph.onnx_proto import to_model
from clinfer_server.passes import simplify


@dataclass
class T:
    """A tensor: an input if it is `fed`, else a constant. Without data it is a result."""

    data: np.ndarray | None = None
    dtype: object = np.float32
    shape: tuple = ()
    fed: bool = False
    scale: object = None
    zero_point: int = 0
    axis: int = 0
    open_axes: tuple = ()
    is_variable: bool = False
    sparsity: object = None
    kind: str = ""

    def __post_init__(self):
        if self.data is not None:
            self.data = np.asarray(self.data)
            self.dtype, self.shape = self.data.dtype, self.shape or self.data.shape


def stored(array):
    if not array.dtype.hasobject:
        return array.tobytes()
    texts = [text.encode() for text in array.flat]
    bounds = np.cumsum([8 + 4 * len(texts), *map(len, texts)])
    return np.int32([len(texts), *bounds]).tobytes() + b"".join(texts)


def options(table, **fields):
    value = getattr(schema, f"{table}OptionsT")()
    for name, field in fields.items():
        assert hasattr(value, name), name
        setattr(value, name, field)
    return value


class Model:
    def __init__(self):
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()])
        self.feeds = []
        self.start_subgraph()

    def start_subgraph(self):
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)

    def tensor(self, spec):
        if spec is None or isinstance(spec, int):
            return -1 if spec is None else spec
        index = len(self.graph.tensors)
        kind = getattr(
            schema.TensorType, spec.kind or np.dtype(spec.dtype).name.upper().replace("OBJECT", "STRING")
        )
        tensor = schema.TensorT(shape=list(spec.shape), type=kind, name=f"t{index}", sparsity=spec.sparsity)
        tensor.isVariable = spec.is_variable
        if spec.open_axes:
            tensor.shapeSignature = [-1 if i in spec.open_axes else size for i, size in enumerate(spec.shape)]
        if spec.scale is not None:
            scale = np.atleast_1d(spec.scale).tolist()
            tensor.quantization = schema.QuantizationParametersT(
                scale=scale, zeroPoint=[spec.zero_point] * len(scale), quantizedDimension=spec.axis
            )
        if spec.fed:
            self.graph.inputs.append(index)
            if self.graph is self.model.subgraphs[0]:
                self.feeds.append(spec.data)
        elif spec.data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(data=np.frombuffer(stored(spec.data), np.uint8)))
        self.graph.tensors.append(tensor)
        return index

    def add(self, code, inputs, outputs, settings=None, intermediates=()):
        """Adds an operator, whose results become the outputs. Bytes are a custom operator's options."""
        operator = schema.OperatorT(opcodeIndex=len(self.model.operatorCodes))
        operator.inputs = [self.tensor(spec) for spec in inputs]
        operator.outputs = self.graph.outputs = [self.tensor(spec) for spec in outputs]
        operator.intermediates = [self.tensor(spec) for spec in intermediates]
        is_custom = isinstance(settings, bytes)
        number = getattr(schema.BuiltinOperator, "CUSTOM" if is_custom else code)
        version = 2 if code == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(
            schema.OperatorCodeT(min(number, 127), code if is_custom else None, version, number)
        )
        if is_custom:
            operator.customOptions = list(settings)
        elif settings and hasattr(schema.BuiltinOptions, table := type(settings).__name__[:-1]):
            operator.builtinOptionsType, operator.builtinOptions = (
                getattr(schema.BuiltinOptions, table),
                settings,
            )
        elif settings:
            operator.builtinOptions2Type, operator.builtinOptions2 = (
                getattr(schema.BuiltinOptions2, table),
                settings,
            )
        self.graph.operators.append(operator)
        return operator.outputs

    def serialize(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def single(code, inputs, outputs, settings=None, body=None):
    """`body` is the operator of a second subgraph of two scalars. If it is "", that returns the second."""
    model = Model()
    model.add(code, inputs, outputs, settings)
    if body is not None:
        model.start_subgraph()
        scalars = [model.tensor(T(dtype=inputs[0].dtype, fed=True)) for _ in range(2)]
        model.graph.outputs = model.add(body, scalars, [T(dtype=inputs[0].dtype)]) if body else scalars[1:]
    return model


def run_litert(model, *, delegate=False):
    resolver = OpResolverType.AUTO if delegate else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=model.serialize(), experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    for detail, value in zip(interpreter.get_input_details(), model.feeds, strict=True):
        interpreter.set_tensor(detail["index"], value)
    interpreter.invoke()
    return [  # LiteRT cannot hand out an empty tensor
        interpreter.get_tensor(each["index"])
        if all(each["shape"])
        else np.zeros(each["shape"], each["dtype"])
        for each in interpreter.get_output_details()
    ]


def run_translated(model):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    graph = simplify(read_model(model.serialize()))
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(to_model(graph).SerializeToString(), settings)
    return session.run(None, dict(zip(graph.inputs, model.feeds, strict=True)))


def assert_matches_litert(model, *, tolerance=1e-5, delegate=False):
    """Quantised results may differ by one step."""
    expected = run_litert(model, delegate=delegate)
    for index, ours, theirs in zip(
        model.model.subgraphs[0].outputs, run_translated(model), expected, strict=True
    ):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        step = 1 if model.model.subgraphs[0].tensors[index].quantization else tolerance
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=tolerance, atol=step)


def with_signatures():
    """A file whose three signatures each make `y` of `x`. The last needs TensorFlow."""
    model = Model()
    model.model.signatureDefs = []
    for index, (key, code) in enumerate({"negate": "NEG", "square": "SQUARE", "train": "FlexSave"}.items()):
        if index:
            model.start_subgraph()
        x = T(np.zeros(2, np.float32), fed=True, open_axes=(0,))
        model.add(code, [x], [T()], b"" if key == "train" else None)
        names = [schema.TensorMapT("x", 0)], [schema.TensorMapT("y", 1)]
        model.model.signatureDefs.append(schema.SignatureDefT(*names, key, index))
    return model.serialize()
