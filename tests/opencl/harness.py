"""Running a model on the OpenCL backend without a runtime, and checking it against ONNX Runtime."""

import copy
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnxruntime

from clinfer_server.backends.opencl.device.facts import facts_of
from clinfer_server.backends.opencl.targets.cpu.target import CpuTarget
from clinfer_server.backends.opencl.targets.named_devices import named_target_on
from clinfer_server.backends.protocol import CompileOptions, HostTensor
from clinfer_server.formats import read_model
from clinfer_server.passes import expand, simplify


def with_target(backend, target=None, **hardware):
    """A copy of the backend with another target, or with these fields of its `Hardware` replaced."""
    changed, target = copy.copy(backend), target or backend.target
    changed.target = replace(target, hardware=replace(target.hardware, **hardware))
    return changed


def as_device(backend, name):
    """A copy of the backend with a named device's target, less the features that this driver lacks."""
    target, _ = named_target_on(name, facts_of(backend.device))
    return with_target(backend, target)


def is_cpu(backend):
    return isinstance(backend.target, CpuTarget)


def prepare(backend, model, **options):
    """An executable, for a `with` statement."""
    return closing(backend.prepare(simplify(expand(read_model(model))), CompileOptions(**options)))


def run(executable, feeds, *, specialise=False):
    arrays = [feeds[name] for name in executable.graph.inputs]
    plan = executable.plan(arrays, specialise=specialise)
    result = plan.run([HostTensor(array) for array in arrays], [None] * len(executable.graph.outputs))
    return dict(zip(executable.graph.outputs, result.outputs, strict=True))


def reference(model):
    """ONNX Runtime without graph optimisations, as a function from inputs to outputs by name."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    inputs, outputs = ([each.name for each in side] for side in (session.get_inputs(), session.get_outputs()))
    return lambda feeds: dict(zip(outputs, session.run(None, {n: feeds[n] for n in inputs}), strict=True))


def assert_close(found, expected, tolerance=1e-4):
    """Every element is right to within `tolerance` times the largest in its output."""
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        scale = np.abs(array[np.isfinite(array)]).max(initial=0.1)
        np.testing.assert_allclose(
            found[name], array, rtol=0, atol=tolerance * scale, err_msg=name, strict=True
        )


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
