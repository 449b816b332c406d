"""Joining models by the names of their tensors."""

import numpy as np
import onnx
import pytest

import clinfer
from clinfer.tensor_info import TensorInfo
from clinfer_server.formats import read_model
from clinfer_server.formats.chain import Step, compose
from clinfer_server.formats.ensemble import Ensemble, EnsembleStep
from clinfer_server.formats.reader import open_model
from clinfer_server.graph.evaluator import Evaluator
from clinfer_server.graph.onnx_proto import to_model
from tests.formats.tflite_models import with_signatures
from tests.onnx_text import parse

X = np.float32([[1, 2], [3, 4], [5, 6]])


@pytest.fixture
def total(tmp_path):
    model = parse("g (float[n, 2] x) => (float[n] y) { y = ReduceSum<axes=[1], keepdims=0>(x) }", 11)
    onnx.save(model, tmp_path / "total.onnx")
    return tmp_path / "total.onnx"


@pytest.fixture
def negate(tmp_path):
    (tmp_path / "negate.tflite").write_bytes(with_signatures())
    return tmp_path / "negate.tflite"


def step(source, given, result, **reshapes):
    return EnsembleStep(getattr(source, "stem", "inner"), source, {"x": given}, {"y": result}, reshapes)


def run(ensemble, x):
    graph = read_model(ensemble)
    return [each.tolist() for each in Evaluator(to_model(graph)).run(None, {graph.inputs[0]: x})]


def test_steps_come_in_any_order_and_ensembles_nest(total, negate):
    inner = Ensemble((step(negate, "sum", "y"), step(total, "x", "sum")), (), ("y",))
    outer = Ensemble((step(inner, "A", "B"), step(negate, "B", "C")), (), ("B", "C"))
    assert outer.paths == [negate, total]
    assert run(outer, X) == [[-3, -7, -11], [3, 7, 11]]


def test_reshapes_apply_around_a_step(total):
    reshaped = step(total, "A", "B", x=((-1, 1, 2), (-1, 2)), y=((-1, 1), (-1,)))
    assert run(Ensemble((reshaped,), (), ("B",)), X[:, None]) == [[[3], [7], [11]]]


def test_mistakes_name_the_step(total, negate):
    declared = (TensorInfo("A", np.dtype("int32"), (None, 2)),)
    for steps, inputs, message in [
        ((step(total, "A", "B"),), declared, r"in 'total'.*float32 \[n, 2\].*'A', which is int32"),
        ((step(total, "Z", "B"),), declared, "'total' needs tensor 'Z'"),
        ((step(total, "A", "C"), step(total, "C", "B")), (), r"in 'total'.*'C', which is float32 \[\?\]"),
        ((step(total, "A", "C"),), (), "an output needs tensor 'B'"),
        ((step(total, "A", "B"), step(negate, "C", "B")), (), "'negate' makes tensor 'B'"),
        ((step(negate, "A", "B"), step(negate, "B", "A")), (), "cycle"),
        ((EnsembleStep("one", total, {}, {"y": "B"}),), (), "in 'one': nothing is given for .* 'x'"),
        ((EnsembleStep("one", total, {"x": "A"}, {"z": "B"}),), (), r"no output 'z', only \['y'\]"),
    ]:
        with pytest.raises(clinfer.InvalidModelError, match=message):
            read_model(Ensemble(steps, inputs, ("B",)))


def test_a_step_with_no_name_keeps_its_names(negate):
    model = open_model(negate, None)(None)
    steps = [Step("", model, {"t0": "t0"}, {"t1": "t1"}), Step("again", model, {"x": "t1"}, {"y": "z"})]
    graph, metadata = compose(steps, ["t1", "z"])
    assert {node.name for node in model.graph.nodes} < {node.name for node in graph.nodes}
    assert (metadata.aliases, metadata.signature) == (model.metadata.aliases, "negate")
