"""Tiny models with ONNX Runtime's fused operators, for comparing their expansions with its own results."""

import numpy as np
import onnx

from clinfer_server.formats import read_model
from clinfer_server.graph.onnx_proto import to_model
from clinfer_server.graph.structure import all_nodes
from clinfer_server.passes import expand, simplify
from tests import onnx_text
from tests.opencl.harness import assert_close, reference


def fused_model(body, feeds, outputs="float y", opset=17, **constants):
    """The inputs have the types and ranks of `feeds`, and open sizes. "ms." stands for the domain."""

    def declared(name, array):
        kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(array.dtype)).lower()
        sizes = ",".join(f"{name}{axis}" for axis in range(array.ndim))
        return f"{kind}[{sizes}] {name}" if sizes else f"{kind} {name}"

    inputs = ", ".join(declared(*each) for each in feeds.items())
    results = ", ".join("{}[] {}".format(*each.split()) for each in outputs.split(","))
    text = f"g ({inputs}) => ({results}) {{ {body.replace('ms.', 'com.microsoft.')} }}"
    model = onnx_text.parse(text, opset or 1, **constants)
    if opset is None:
        del model.opset_import[0]
    model.opset_import.add(domain="com.microsoft", version=1)
    model.opset_import.add(domain="com.microsoft.nchwc", version=1)
    return model.SerializeToString()


def expanded(model, keep=()):
    return simplify(expand(read_model(model), keep), keep)


def is_standard(graph):
    return all(not node.domain and onnx.defs.has(node.op, graph.opsets[""]) for node in all_nodes(graph))


def check_expansion(model, feeds, expected=None, tolerance=1e-5):
    """The model becomes valid ONNX, for which ONNX Runtime gives what it gives for the fused one."""
    graph = expanded(model)
    assert is_standard(graph)
    plain = to_model(graph)
    plain.ir_version = 10
    found = reference(plain.SerializeToString())(feeds)
    assert_close(found, reference(model)(feeds) if expected is None else expected, tolerance)
    for name, array in found.items():
        assert len(graph.tensors[name].shape) == np.ndim(array)
    return graph
