"""The table of operators, against the documentation and against ONNX's schemas."""

import onnx

from clinfer_server.backends.opencl.compiler.lowering.operators import OPERATORS
from tools.list_operators import PAGE, with_fresh_table

NEWEST_KNOWN_OPSET = 29


def test_the_documented_table_is_fresh():
    page = PAGE.read_text()
    assert page == with_fresh_table(page), "run `python -m tools.list_operators`"


def test_operators_take_every_attribute_that_onnx_gives_them():
    missing = {
        (op, attribute)
        for op, operator in OPERATORS.items()
        for opset in range(7, NEWEST_KNOWN_OPSET + 1)
        if onnx.defs.has(op, opset)
        for attribute in onnx.defs.get_schema(op, opset).attributes.keys() - operator.parameters
    }
    assert missing == {("Scan", "directions")}  # of opset 8, whose Scan is refused
