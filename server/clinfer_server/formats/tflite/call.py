"""One TFLite operator with its translated inputs, as a translation function sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np

from clinfer.errors import UnsupportedError
from clinfer.tensor_info import Array
from clinfer_server.formats.tflite.builder import Builder, Complex, Quantized, Value
from clinfer_server.formats.tflite.file import (
    Subgraph,
    TfliteFile,
    TfliteOperator,
    TfliteOptions,
    TfliteTensor,
)

Translation: TypeAlias = Callable[["TfliteCall"], Value | list[Value] | list[Complex]]
Inliner: TypeAlias = Callable[[Builder, Subgraph, Sequence[Value]], list[Value]]

ACTIVATIONS = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH")
ONE_STEP = ("LSTM", "RNN", "SVDF")
"""Each call of these computes one time step, so they are of no use unless their state is kept."""
CLAMPS = {"RELU_N1_TO_1": (-1, 1), "RELU6": (0, 6), "RELU_0_TO_1": (0, 1)}


@dataclass(frozen=True)
class TfliteCall:
    """`call[i]` is input i, dequantised. A translation returns dequantised values too."""

    b: Builder
    operator: TfliteOperator
    values: Sequence[Any]
    file: TfliteFile
    inline: Inliner

    def __getitem__(self, index: int) -> Value:
        value: Value | None = self.values[index]
        if value is None:
            raise ValueError(f"input {index} is missing")
        return value

    @property
    def options(self) -> TfliteOptions:
        return self.operator.options

    @property
    def result(self) -> TfliteTensor:
        return self.operator.outputs[0]

    def has(self, index: int) -> bool:
        return index < len(self.values) and self.values[index] is not None

    def tensor(self, index: int) -> TfliteTensor:
        tensor = self.operator.inputs[index]
        if tensor is None:
            raise ValueError(f"input {index} is missing")
        return tensor

    def subgraph(self, role: str) -> Subgraph:
        return self.file.subgraph(self.options[f"{role}SubgraphIndex"])

    def rank(self, index: int) -> int:
        return len(self.tensor(index).shape)

    def is_real(self, index: int) -> bool:
        return self.tensor(index).dtype.kind == "f" or isinstance(self[index], Quantized)

    def number(self, value: float, like: int = 0) -> Array:
        """A constant of the type that input `like` is computed in."""
        return np.array(value, np.float32 if isinstance(self[like], Quantized) else self.tensor(like).dtype)

    def indices(self, index: int) -> Value:
        """Input `index` as int64, which is what ONNX takes for sizes and axes."""
        return self.b.cast(self[index], np.int64)

    def vector(self, index: int) -> Value:
        """The same, with a scalar taken as one element."""
        return self.indices(index) if self.rank(index) == 1 else self.b.reshape(self.indices(index), [-1])

    def ints(self, index: int) -> list[int]:
        value = self[index]
        if not isinstance(value, np.ndarray):
            self.refuse(f"input {index} ({self.tensor(index).name!r}) computed at run time")
        return [int(each) for each in value.flat]

    def sizes(self, index: int) -> list[Value | int]:
        """Each size as a number, or as a one-element tensor where it is open."""
        return [
            self.b.op("Shape", self.stored(index), start=axis, end=axis + 1) if size is None else size
            for axis, size in enumerate(self.tensor(index).shape)
        ]

    def stored(self, index: int) -> Value:
        value = self[index]
        return value.stored if isinstance(value, Quantized) else value

    def weights(self, index: int, data: int = 0) -> Value:
        value = self[index]
        # The first dynamic-range models stored signed weights under the unsigned type.
        hybrid = self.tensor(data).dtype.kind == "f" and self.tensor(index).dtype == np.uint8
        if hybrid and isinstance(value, Quantized) and isinstance(value.stored, np.ndarray):
            return Quantized(value.stored.view(np.int8), np.dtype(np.int8), value.quantization)
        return value

    def bias(self, index: int) -> Value | None:
        if not self.has(index):
            return None
        value, tensor = self[index], self.tensor(index)
        if tensor.quantization is None or isinstance(value, Quantized):
            return value
        scale = np.array(tensor.quantization.scale, np.float32)
        if isinstance(value, np.ndarray):
            return np.asarray(value * scale, np.float32)
        return self.b.op("Mul", self.b.cast(value, np.float32), scale)

    def activated(self, value: Value, like: int = 0) -> Value:
        code = self.options["FusedActivationFunction"]
        if code not in range(len(ACTIVATIONS)):
            self.refuse(f"the fused activation {code}")
        return self.activation(ACTIVATIONS[code], value, like)

    def activation(self, name: str, value: Value, like: int = 0) -> Value:
        if name in CLAMPS:
            return self.b.op("Clip", value, *(self.number(bound, like) for bound in CLAMPS[name]))
        return value if name == "NONE" else self.b.op(name.title(), value)

    def update(self, index: int, value: Value) -> Value:
        """Store a value in the variable that is input `index`, and return it as it was rounded."""
        tensor, variables = self.tensor(index), self.b.totals.variables
        if tensor.quantization and tensor.dtype.kind != "f":
            value = self.b.quantize(value, tensor.dtype, tensor.quantization)
        if tensor.is_variable and self.b is variables.main:
            variables.assigned[tensor] = value.stored if isinstance(value, Quantized) else value
        elif self.operator.code in ONE_STEP:
            self.refuse("a state that is no variable, or that is updated in a branch or a loop")
        return value

    def refuse(self, what: str) -> NoReturn:
        which = f" that makes {self.result.name!r}" if self.operator.outputs else ""
        raise UnsupportedError(
            f"the TFLite operator {self.operator.code}{which} is not supported with {what}"
        )
