"""Run models with named devices' kernels on the present driver, and compare with the `cpu` backend."""

import copy
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from itertools import product

import numpy as np

from benchmarks.inputs import example_values
from clinfer.defaults import BACKENDS
from clinfer.descriptions import NetworkOptions
from clinfer.tensor_info import Array
from clinfer_server.backends.opencl import OpenCLBackend
from clinfer_server.backends.opencl.device.facts import facts_of
from clinfer_server.backends.opencl.targets.named_devices import NAMED_DEVICES, named_target_on
from clinfer_server.backends.protocol import HostTensor
from clinfer_server.graph import Graph
from clinfer_server.runtime import Engine, Settings
from clinfer_server.runtime.loading.validated_model import ValidatedModel
from clinfer_server.runtime.loading.warm_up import retry_with_fallback
from clinfer_server.runtime.pipeline import Pipeline
from tools.lab.arguments import parser_for


def made_up_inputs(model: ValidatedModel) -> dict[str, Array]:
    """In the shapes that a load would guess. Later inputs of integers may be masks, and stay as at a load."""
    pipeline, report = retry_with_fallback(model.spec, model.preview)
    pipeline.close()
    random, inputs = np.random.default_rng(0), {}
    for info in model.inputs:
        dummy = inputs[info.name] = report.values[info.name]
        if dummy.dtype.kind == "f" or info is model.inputs[0]:
            inputs[info.name] = example_values(info, dummy.shape, {}, random)
    return inputs


def run(model: ValidatedModel, inputs: Mapping[str, Array]) -> tuple[list[Array], int]:
    """The outputs, and how many nodes ran on another backend than the first."""

    def attempt(pipeline: Pipeline) -> list[Array]:
        values = dict(inputs)
        for stage in pipeline.stages:
            arrays = [values[name] for name in stage.graph.inputs]
            plan = stage.executable.plan(arrays, specialise=True)
            result = plan.run(list(map(HostTensor, arrays)), stage.unbound)
            values.update(zip(stage.graph.outputs, result.outputs, strict=True))
        return [values[info.name] for info in model.outputs]

    pipeline, outputs = retry_with_fallback(model.spec, attempt)
    pipeline.close()
    return outputs, len(pipeline.placement.fallbacks)


def largest_error(found: Array, expected: Array) -> float:
    """As a part of the largest value."""
    difference = np.abs(found.astype(np.float64) - expected).max(initial=0)
    return difference / np.abs(expected.astype(np.float64)).max(initial=0.1)


def rms_error(found: Array, expected: Array) -> float:
    return np.linalg.norm(found.astype(np.float64) - expected) / max(np.linalg.norm(expected), 0.1)


def criterion(graph: Graph, precision: str) -> tuple[Callable[[Array, Array], float], float]:
    """A measure of error, and its limit.

    Where two backends quantise one activation differently, the layers after it magnify that. With scales
    that follow the data, it spreads to every value, and single ones tell nothing.
    """
    operators = {node.op for node in graph.nodes}
    if "DynamicQuantizeLinear" in operators:
        return rms_error, 0.25
    return largest_error, 0.1 if "QuantizeLinear" in operators else {"fp32": 1e-3, "fp16": 5e-2}[precision]


def main() -> None:
    arguments = parser_for(__doc__, NAMED_DEVICES).parse_args()
    wrong = 0
    with closing(Engine(Settings(backends=["cpu"]))) as engine, closing(OpenCLBackend()) as present:
        print(f"on {present.device.name}")
        for path in arguments.models:
            backend = copy.copy(present)
            validated = partial(engine.validated_on, backend, path.stem, path)
            inputs = made_up_inputs(validated(NetworkOptions(backends=BACKENDS)))
            reference = validated(NetworkOptions(backends=["cpu", "reference"]))
            expected, _ = run(reference, inputs)
            for name, precision in product(arguments.targets, arguments.precisions):
                backend.target, lacking = named_target_on(name, facts_of(present.device))
                options = NetworkOptions(backends=BACKENDS, precision=precision)
                found, elsewhere = run(validated(options), inputs)
                measure, limit = criterion(reference.spec.graph, precision)
                error = np.max(list(map(measure, found, expected)))
                is_right = error <= limit
                wrong += not is_right
                notes = [f"without {', '.join(sorted(lacking))}"] * bool(lacking)
                notes += [f"{elsewhere} nodes not on OpenCL"] * bool(elsewhere)
                verdict = f"{error:.1e} {'right' if is_right else 'WRONG'}"
                print(f"{path.stem:20} {name:20} {precision} {verdict}  {'; '.join(notes)}", flush=True)
    if wrong:
        sys.exit(f"{wrong} results are wrong")


if __name__ == "__main__":
    main()
