"""One of ONNX's cases for each operator that `opencl` takes, merged into few models to share compiles."""

from collections import defaultdict

import onnx
import onnx.compose

import clinfer
from clinfer_server.backends.opencl.compiler.lowering.operators import OPERATORS
from tests.conformance.cases import PASSED, Case, judge


def is_taken(runtime, case):
    try:
        runtime.validate_network(case.model)
    except clinfer.UnsupportedError:
        return False
    return True


def one_for_each_operator(runtime, cases):
    """The first case that is taken, of those with one operator and some output to compare."""
    chosen = {}
    for case in cases:
        *others, last = (node.op_type for node in onnx.load_from_string(case.model).graph.node)
        is_candidate = set(others) <= {"Constant"} and all(output.size for output in case.outputs)
        if is_candidate and last not in chosen and is_taken(runtime, case):
            chosen[last] = case
    return chosen


def merged(cases):
    """The cases side by side in one. They must have the same opset."""
    whole, inputs = onnx.ModelProto(), {}
    for case in cases:
        part = onnx.compose.add_prefix(onnx.load_from_string(case.model), f"{case.name}/")
        whole.ir_version = max(whole.ir_version, part.ir_version)
        whole.graph.MergeFrom(part.graph)
        inputs |= {f"{case.name}/{name}": array for name, array in case.inputs.items()}
    whole.opset_import.extend(part.opset_import)
    return Case("merged", whole.SerializeToString(), inputs, [y for case in cases for y in case.outputs])


def test_every_operator_passes_a_case(cases, opencl):
    chosen = one_for_each_operator(opencl, cases.values())
    assert chosen.keys() >= {op for op in OPERATORS if onnx.defs.has(op)}
    by_opset = defaultdict(list)
    for case in chosen.values():
        by_opset[onnx.load_from_string(case.model).opset_import[0].version].append(case)
    verdicts = {opset: judge(opencl, merged(group)) for opset, group in by_opset.items()}
    assert verdicts == dict.fromkeys(by_opset, (PASSED, ""))
