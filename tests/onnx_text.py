"""Models from ONNX's text form, for what `clinfer.Graph` cannot build or would refuse."""

import numpy as np
import onnx.parser
from onnx import numpy_helper


def parse(text, opset=20, /, **constants):
    """Nodes may be parted by ";", and may be in the domain `custom`. Keywords are initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "custom": 1]>'
    model = onnx.parser.parse_model(header + text.replace(";", " "))
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    return model
