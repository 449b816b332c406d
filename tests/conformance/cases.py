"""ONNX's own operator cases, and a runtime's verdict on each."""

import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import clinfer
from clinfer_server import Runtime

PASSED, REFUSED, WRONG = "passed", "refused", "wrong"


class Case(NamedTuple):
    name: str
    model: bytes
    inputs: dict
    outputs: list


def collect():
    """The cases of the default domain on NumPy's types, less those that are random, train or are expanded."""
    with warnings.catch_warnings(action="ignore"):
        originals = collect_testcases(None)
    return sorted(filter(None, map(_case, originals)), key=lambda case: case.name)


def _case(original):
    graph = original.model.graph
    is_random = any("Random" in n.op_type or n.op_type in ("Bernoulli", "Multinomial") for n in graph.node)
    if is_random or "_expanded" in original.name or "training" in original.name:
        return None
    if any(node.domain for node in graph.node):
        return None
    if not all(port.type.HasField("tensor_type") for port in (*graph.input, *graph.output)):
        return None
    inputs, outputs = (list(map(_array, values)) for values in original.data_sets[0])
    if not all(x.dtype.kind in "biuf" and x.dtype.isbuiltin != 2 for x in (*inputs, *outputs)):
        return None
    feeds = dict(zip((port.name for port in graph.input), inputs, strict=False))
    return Case(original.name.removeprefix("test_"), original.model.SerializeToString(), feeds, outputs)


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def judge(runtime, case):
    """The verdict and its reason. Only a load may refuse; any later error counts as wrong."""
    try:
        network = runtime.load_network(case.model, name="case")
    except clinfer.UnsupportedError as error:
        return REFUSED, str(error)
    except clinfer.Error as error:
        return WRONG, f"at load: {error}"
    try:
        for (name, actual), expected in zip(network.run(case.inputs).items(), case.outputs, strict=True):
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5, err_msg=name, strict=True)
            else:
                np.testing.assert_array_equal(actual, expected, err_msg=name, strict=True)
    except (AssertionError, clinfer.Error) as error:
        return WRONG, " ".join(str(error).split())
    return PASSED, ""


@cache
def _runtime_for(backends):
    return Runtime(backends=backends.split(","))


def verdict_on(backends, case):
    """`judge` for a worker process, which keeps one runtime for each list of backends."""
    return judge(_runtime_for(backends), case)
