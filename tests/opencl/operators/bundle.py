"""Many operators in one model, so that they cost one compile, compared with another implementation."""

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

import clinfer

_TOLERANCES = {"float16": 5e-3, "float32": 1e-4, "float64": 1e-9}


def onnx_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options).run(None, feeds)


def reference(model, feeds):
    return ReferenceEvaluator(onnx.load_from_string(model)).run(None, feeds)


class Bundle:
    def __init__(self, runtime, opset=22):
        self.graph = clinfer.Graph(opset=opset)
        self.random = np.random.default_rng(0)
        self._runtime = runtime
        self._inputs = {}
        self._steps = {}

    def values(self, shape, dtype="float32", between=None):
        """Normal floats, or uniform values `between` two limits, of which the second is left out."""
        if between is None:
            return np.asarray(self.random.standard_normal(shape), dtype)
        draw = self.random.uniform if np.dtype(dtype).kind == "f" else self.random.integers
        return np.asarray(draw(*between, shape), dtype)

    def weights(self, *shape):
        return self.values(shape) * np.float32(0.3)

    def input(self, shape, dtype="float32", between=None, *, then=lambda values: values):
        """A size that is a string is open. `then` may alter the random values."""
        name = f"input{len(self._inputs)}"
        self._inputs[name] = (shape, lambda sizes: then(self.values(sizes, dtype, between)))
        return self.graph.input(name, shape, dtype)

    def add(self, op, *inputs, outputs=1, steps=0, **attributes):
        """An operator whose results are all compared. Integers may be so many `steps` off."""
        results = self.graph.multi_op(op, *inputs, outputs=outputs, **attributes)
        for result in results:
            name = f"{len(self._steps)}: {op} {attributes}"
            self._steps[name] = steps
            self.graph.output(name, result)
        return results[0] if outputs == 1 else results

    def load(self):
        return self._runtime.load_network(self.graph.to_onnx(), name="bundle")

    def feeds(self, **sizes):
        return {
            name: make([sizes.get(size, size) for size in shape])
            for name, (shape, make) in self._inputs.items()
        }

    def check(self, *runs, oracle=onnx_runtime):
        """Each run gives the open sizes. None but the first may need new kernels."""
        network, builds = self.load(), set()
        for sizes in runs or [{}]:
            feeds = self.feeds(**sizes)
            pairs = zip(network.run(feeds).items(), oracle(self.graph.to_onnx(), feeds), strict=True)
            faults = {name: self._fault(name, actual, expected) for (name, actual), expected in pairs}
            assert not any(faults.values()), f"for {sizes}:\n" + "\n".join(
                f"{name}: {fault}" for name, fault in faults.items() if fault
            )
            statistics = self._runtime.statistics()
            builds.add(statistics.cache_hits + statistics.cache_misses)
            assert len(builds) == 1, f"{sizes} needed new kernels"

    def _fault(self, name, actual, expected):
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"{actual.dtype} {actual.shape}, not {expected.dtype} {expected.shape}"
        if tolerance := _TOLERANCES.get(expected.dtype.name):
            close = np.isclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
        elif steps := self._steps[name]:
            close = abs(actual.astype(int) - expected) <= steps
        else:
            close = actual == expected
        return (
            ""
            if close.all()
            else f"{(~close).sum()} differ: {actual[~close][:3]}, not {expected[~close][:3]}"
        )
