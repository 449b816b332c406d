"""Writes what `clinfer.Graph` needs of ONNX's specification, so that it works without the onnx package.

python -m tools.write_onnx_spec
"""

import json
from itertools import groupby
from pathlib import Path

import ml_dtypes
import onnx
from onnx import helper

PATH = Path(__file__).parents[1] / "client/clinfer/building/onnx_spec.jsonl"


def element_types():
    """Each type's code, with NumPy's name and its bits in a file."""
    for code in sorted(helper.get_all_tensor_dtypes()):
        dtype = helper.tensor_dtype_to_np_dtype(code)
        info = ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo
        yield [code, dtype.name, info(dtype).bits if dtype.isbuiltin == 2 else 8 * dtype.itemsize]


def signature(schema):
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    codes = {f"tensor({name.lower()})": code for name, code in onnx.TensorProto.DataType.items()}

    def output_kind(label):
        types = allowed.get(label, [label])
        return codes.get(types[0], label) if len(types) == 1 else label

    return [
        [each.type_str for each in schema.inputs],
        [output_kind(each.type_str) for each in schema.outputs],
        {name: each.type.value for name, each in sorted(schema.attributes.items())},
    ]


def text():
    """A line for the types, one for each opset's IR version, and one whenever a signature changes."""
    opsets = range(1, onnx.defs.onnx_opset_version() + 1)
    ir_versions = [helper.find_min_ir_version_for([helper.make_opsetid("", max(n, 5))]) for n in opsets]
    rows = [list(element_types()), ir_versions]
    schemas = (each for each in onnx.defs.get_all_schemas_with_history() if not each.domain)
    ordered = sorted(schemas, key=lambda each: (each.name, each.since_version))
    for (name, parts), versions in groupby(ordered, lambda each: (each.name, signature(each))):
        rows.append([name, next(versions).since_version, *parts])
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)


if __name__ == "__main__":
    PATH.write_text(text())
