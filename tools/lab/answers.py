"""Run models with named devices' kernels on the present driver, and compare with the `cpu` backend."""

import copy
import sys
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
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
from tools.lab.rounding import cut_at_quantisers, dynamically_quantised, with_disturbed_weights, with_outputs

_FLOAT32_LIMIT, _MAX_FLOAT16_LIMIT = 1e-3, 5e-2
_FLOAT16_MARGIN = 5
"""Activations and sums are rounded too, and not only weights."""
_QUANTISED_LIMIT = 0.1
"""Where two backends quantise one activation differently, the layers after it magnify that."""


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


def with_graph(model: ValidatedModel, graph: Graph) -> ValidatedModel:
    return ValidatedModel(
        model.name, replace(model.spec, graph=graph), NetworkOptions(max_batch=1), model.metadata
    )


class Comparison:
    """A model's right answers, and how far rounding may move them. Its dynamic quantisers are cut off."""

    def __init__(self, reference: ValidatedModel, inputs: Mapping[str, Array]) -> None:
        graph = with_outputs(reference.spec.graph, dynamically_quantised(reference.spec.graph))
        self._expected, _ = run(with_graph(reference, graph), inputs)
        self._graph, given = cut_at_quantisers(graph, dict(zip(graph.outputs, self._expected, strict=True)))
        self._reference, self._inputs = reference, {**inputs, **given}

    def error(self, model: ValidatedModel, graph: Graph | None = None) -> tuple[float, int]:
        """On that model's backends. Also how many nodes ran on another than the first."""
        found, elsewhere = run(with_graph(model, graph or self._graph), self._inputs)
        return np.max(list(map(largest_error, found, self._expected))), elsewhere

    def limit(self, precision: str) -> float:
        if any(node.op == "QuantizeLinear" for node in self._graph.nodes):
            return _QUANTISED_LIMIT
        if precision == "fp32":
            return _FLOAT32_LIMIT
        return min(_FLOAT32_LIMIT + _FLOAT16_MARGIN * self._sensitivity, _MAX_FLOAT16_LIMIT)

    @cached_property
    def _sensitivity(self) -> float:
        """How far the reference itself moves if its weights are only as exact as float16."""
        random = np.random.default_rng(0)
        graphs = (with_disturbed_weights(self._graph, random) for _ in range(3))
        return max(self.error(self._reference, graph)[0] for graph in graphs)


def main() -> None:
    arguments = parser_for(__doc__, NAMED_DEVICES).parse_args()
    wrong = 0
    with closing(Engine(Settings(backends=["cpu"]))) as engine, closing(OpenCLBackend()) as present:
        print(f"on {present.device.name}")
        for path in arguments.models:
            backend = copy.copy(present)
            validated = partial(engine.validated_on, backend, path.stem, path)
            inputs = made_up_inputs(validated(NetworkOptions(backends=BACKENDS)))
            comparison = Comparison(validated(NetworkOptions(backends=["cpu", "reference"])), inputs)
            for name, precision in product(arguments.targets, arguments.precisions):
                backend.target, lacking = named_target_on(name, facts_of(present.device))
                options = NetworkOptions(backends=BACKENDS, precision=precision)
                error, elsewhere = comparison.error(validated(options))
                limit = comparison.limit(precision)
                is_right = error <= limit
                wrong += not is_right
                notes = [f"without {', '.join(sorted(lacking))}"] * bool(lacking)
                notes += [f"{elsewhere} nodes not on OpenCL"] * bool(elsewhere)
                verdict = f"{error:.1e} of {limit:.1e} {'right' if is_right else 'WRONG'}"
                print(f"{path.stem:20} {name:20} {precision} {verdict}  {'; '.join(notes)}", flush=True)
    if wrong:
        sys.exit(f"{wrong} results are wrong")


if __name__ == "__main__":
    main()
