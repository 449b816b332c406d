"""Translates TFLite subgraphs. A quantised operator becomes QDQ form: dequantise, compute, quantise."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from clinfer.errors import InvalidModelError, UnsupportedError
from clinfer_server.formats.tflite.arithmetic import ARITHMETIC
from clinfer_server.formats.tflite.bits import BITS
from clinfer_server.formats.tflite.builder import Builder, Complex, Quantized, Value
from clinfer_server.formats.tflite.call import TfliteCall, Translation
from clinfer_server.formats.tflite.control_flow import CONTROL_FLOW
from clinfer_server.formats.tflite.detection import DETECTION
from clinfer_server.formats.tflite.file import MALFORMED, Subgraph, TfliteFile, TfliteOperator, TfliteTensor
from clinfer_server.formats.tflite.fourier import FOURIER
from clinfer_server.formats.tflite.movement import CREATION, MOVEMENT
from clinfer_server.formats.tflite.recurrent import RECURRENT
from clinfer_server.formats.tflite.resources import RESOURCES, Handle
from clinfer_server.formats.tflite.segments import SEGMENTS
from clinfer_server.formats.tflite.spatial import SPATIAL
from clinfer_server.formats.tflite.stablehlo import STABLEHLO
from clinfer_server.graph import limits

_ON_STORED_VALUES: dict[str, Translation] = {
    **BITS,
    **CONTROL_FLOW,
    **RESOURCES,
    "CAST": lambda call: call.b.cast(call[0], call.result.dtype),
}
TRANSLATIONS = {
    **ARITHMETIC,
    **CREATION,
    **DETECTION,
    **FOURIER,
    **MOVEMENT,
    **RECURRENT,
    **SEGMENTS,
    **SPATIAL,
    **STABLEHLO,
    **_ON_STORED_VALUES,
}


def check_operators(subgraphs: Sequence[Subgraph]) -> None:
    missing = {operator.code for each in subgraphs for operator in each.operators} - TRANSLATIONS.keys()
    if "custom edgetpu-custom-op" in missing:
        raise UnsupportedError(
            "the model is compiled for the Edge TPU, and only that device can run it; "
            "use the file that it was compiled from, usually named without `_edgetpu`"
        )
    if missing:
        listed = ", ".join(sorted(missing))[:500]
        raise UnsupportedError(
            f"the model uses TFLite operators that are not supported: {listed}; "
            "convert it with other operators, or to ONNX"
        )


def _is_quantized(tensor: TfliteTensor) -> bool:
    """Wider integers with a scale are biases, which the operators that take one convert."""
    return tensor.quantization is not None and tensor.dtype.itemsize <= 2


def _real(tensor: TfliteTensor, stored: Any) -> Any:
    if tensor.quantization and _is_quantized(tensor):
        return Quantized(stored, tensor.dtype, tensor.quantization)
    return stored


def _stored(b: Builder, tensor: TfliteTensor, real: Any) -> Any:
    if tensor.quantization and _is_quantized(tensor):
        if not (
            isinstance(real, Quantized)
            and (real.dtype, real.quantization) == (tensor.dtype, tensor.quantization)
        ):
            real = b.quantize(real, tensor.dtype, tensor.quantization)
        return real.stored
    return real


class Translator:
    def __init__(self, file: TfliteFile) -> None:
        self._file = file
        self._depth = 0

    def inline(self, b: Builder, subgraph: Subgraph, arguments: Sequence[Value]) -> list[Value]:
        """Add the subgraph's nodes to the builder. Arguments and results are as stored."""
        limits.check_nesting(self._depth)
        self._depth += 1
        stored: dict[TfliteTensor, Any] = dict(zip(subgraph.inputs, arguments, strict=True))
        for operator in subgraph.operators:
            b.totals.count_node()
            try:
                b.prefix = next((each.name for each in operator.outputs), "") or operator.code
                inputs = [tensor and _value(b, tensor, stored) for tensor in operator.inputs]
                results = self._translate(TfliteCall(b, operator, inputs, self._file, self.inline))
                stored.update(zip(operator.outputs, results, strict=True))
            except MALFORMED as error:
                raise InvalidModelError(
                    f"the TFLite operator {operator.code} that makes {b.prefix!r} is malformed: {error}"
                ) from None
        self._depth -= 1
        return [_value(b, tensor, stored) for tensor in subgraph.outputs]

    def _translate(self, call: TfliteCall) -> list[Any]:
        code, inputs, outputs = call.operator.code, call.operator.inputs, call.operator.outputs
        if code not in RESOURCES and any(isinstance(value, Handle) for value in call.values):
            call.refuse("a variable or a hash table as an operand")
        if code in MOVEMENT and any(isinstance(value, Complex) for value in call.values):
            real, imaginary = (
                _results(
                    replace(call, values=[x[part] if isinstance(x, Complex) else x for x in call.values])
                )
                for part in (0, 1)
            )
            return list(map(Complex, real, imaginary))
        if code in _ON_STORED_VALUES or (code in MOVEMENT and _keeps_quantization(call.operator)):
            return _results(call)
        values = [tensor and _real(tensor, value) for tensor, value in zip(inputs, call.values, strict=True)]
        results = _results(replace(call, values=values))
        return [_stored(call.b, tensor, value) for tensor, value in zip(outputs, results, strict=True)]


def _results(call: TfliteCall) -> list[Any]:
    results = TRANSLATIONS[call.operator.code](call)
    return results if isinstance(results, list) else [results]


def _keeps_quantization(operator: TfliteOperator) -> bool:
    quantized = [
        tensor for tensor in (*operator.inputs, *operator.outputs) if tensor and _is_quantized(tensor)
    ]
    kinds = {(tensor.dtype, tensor.quantization) for tensor in quantized}
    return len(kinds) == 1 and operator.outputs[0] in quantized


def _value(b: Builder, tensor: TfliteTensor, stored: dict[TfliteTensor, Any]) -> Any:
    if tensor in stored:
        return stored[tensor]
    if tensor.data is not None:
        return tensor.data
    if not tensor.is_variable:
        raise InvalidModelError(
            f"tensor {tensor.name!r} is read before it is made: the graph has a cycle or is damaged"
        )
    shape = [size or 1 for size in tensor.shape]
    b.totals.count_constant(int(np.prod(shape)))
    zeros = np.full(shape, tensor.quantization.zero_point[0] if tensor.quantization else 0, tensor.dtype)
    return b.totals.variables.read(tensor, tensor.name, zeros)
