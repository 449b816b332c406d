"""What workloads are called in placements, profiles and metrics. The names follow Arm NN's."""

COPY = "CopyMemGeneric"
SYNC = "SyncMemGeneric"

_OPERATORS = {
    "Activation": "Relu LeakyRelu Clip Sigmoid HardSigmoid HardSwish Tanh Elu Gelu Softplus Swish",
    "Addition": "Add Sum",
    "BatchMatMul": "MatMul MatMulInteger QLinearMatMul",
    "Convolution2d": "Conv ConvInteger QLinearConv",
    "Division": "Div",
    "FullyConnected": "Gemm",
    "Multiplication": "Mul",
    "Pooling2d": "MaxPool AveragePool LpPool GlobalMaxPool GlobalAveragePool GlobalLpPool",
    "Subtraction": "Sub",
    "TransposeConvolution2d": "ConvTranspose",
}
_NAMES = {op: name for name, ops in _OPERATORS.items() for op in ops.split()}


def workload_name(op: str) -> str:
    """The name of a workload whose anchor is this ONNX operator."""
    return f"{_NAMES.get(op, op)}Workload"
