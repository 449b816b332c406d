"""The types and shapes of a node's results, by the onnx package, which also finds what is wrong with it."""

import math
from collections.abc import Mapping

import onnx
from onnx import shape_inference

from clinfer.building.messages import from_type, to_value_info
from clinfer.building.onnx_pb2 import NodeProto, TensorProto, TypeProto
from clinfer.tensor_info import TensorInfo

_LARGEST_DECIDING_CONSTANT = 1 << 16
"""In elements. A larger one decides no shape, and is not worth copying."""


def knows(opset: int) -> bool:
    return bool(opset <= onnx.defs.onnx_opset_version())


def infer_results(
    node: NodeProto, opset: int, inputs: Mapping[str, TensorInfo], constants: Mapping[str, TensorProto]
) -> list[TensorInfo]:
    """Raises ValueError for a node that ONNX's rules refuse."""
    types = {
        name: onnx.TypeProto.FromString(to_value_info(info).type.SerializeToString())
        for name, info in inputs.items()
    }
    data = {
        name: onnx.TensorProto.FromString(constants[name].SerializeToString())
        for name in inputs
        if name in constants and math.prod(constants[name].dims) <= _LARGEST_DECIDING_CONSTANT
    }
    schema, own = (
        onnx.defs.get_schema(node.op_type, opset),
        onnx.NodeProto.FromString(node.SerializeToString()),
    )
    try:
        inferred = shape_inference.infer_node_outputs(schema, own, types, data)
    except (onnx.checker.ValidationError, shape_inference.InferenceError) as error:
        raise ValueError(error) from None
    if not all(name in inferred and inferred[name].tensor_type.elem_type for name in node.output):
        raise ValueError("its result is not a tensor of a known type")
    results = [
        from_type(name, TypeProto.FromString(inferred[name].SerializeToString())) for name in node.output
    ]
    for result in results:
        _check_result(node, result, inputs)
    return results


def _check_result(node: NodeProto, result: TensorInfo, inputs: Mapping[str, TensorInfo]) -> None:
    """The mistakes that ONNX's inference lets through."""
    sizes = _fixed_sizes(result)
    if any(size < 0 for size in sizes):
        raise ValueError(f"its result would have the sizes {sizes}")
    if node.op_type == "Reshape" and result.is_fixed:
        before = inputs[node.input[0]]
        if before.is_fixed and math.prod(_fixed_sizes(before)) != math.prod(sizes):
            raise ValueError(f"the shape {tuple(sizes)} has a different number of elements")


def _fixed_sizes(info: TensorInfo) -> list[int]:
    return [size for size in info.shape or () if isinstance(size, int)]
