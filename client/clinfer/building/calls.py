"""A model that a Graph uses as a layer.

The Graph's file holds the model's own as a constant of bytes, and a Call node for each use. The node takes
that constant and then the arguments. Its attributes `inputs` and `outputs` have the model's names for them.
"""

from collections.abc import Mapping
from pathlib import Path

from clinfer.building import onnx_file, tflite_file
from clinfer.errors import InvalidArgumentError, InvalidModelError
from clinfer.shapes import argument_shape, named_sizes, with_sizes
from clinfer.tensor_info import TensorInfo

DOMAIN, CALL = "clinfer", "Call"


class Callee:
    """A model's file, with any external weights copied in, and what the model takes and gives."""

    def __init__(self, model: Path | bytes, signature: str) -> None:
        self.contents = onnx_file.read_file(model) if isinstance(model, Path) else model
        self.signature = signature
        if tflite_file.is_tflite(self.contents):
            self.inputs, self.outputs = tflite_file.inputs_and_outputs(self.contents, signature)
            return
        proto = onnx_file.parse(self.contents)
        if signature:
            raise InvalidArgumentError(f"there is no signature {signature!r}: only TFLite files have them")
        self.inputs, self.outputs = onnx_file.inputs_and_outputs(proto)
        if onnx_file.embed_weights(proto, model if isinstance(model, Path) else None):
            self.contents = onnx_file.serialize(proto)

    def results(self, arguments: Mapping[str, TensorInfo]) -> list[TensorInfo]:
        """The outputs as the file declares them, with the arguments' sizes for those that inputs name."""
        expected = [info.name for info in self.inputs]
        if arguments.keys() != set(expected):
            raise InvalidModelError(f"the model takes the inputs {expected}, but is given {list(arguments)}")
        for info in self.inputs:
            argument_shape(info, arguments[info.name])
        sizes = named_sizes((info, arguments[info.name].shape) for info in self.inputs)
        return [with_sizes(info, sizes) for info in self.outputs]
