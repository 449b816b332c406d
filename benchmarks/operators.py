"""Each operator family on OpenCL, beside ONNX Runtime on the CPU, both in process with bound memory.

python -m benchmarks.operators [PATTERN] [--each] [--profile]
"""

import argparse
import os
import re
from statistics import geometric_mean
from typing import NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

import clinfer
from benchmarks.comparison import distance, take_turns
from benchmarks.operators_cases import FAMILIES, Case, Random
from clinfer_server import Runtime

TOLERANCES = {"float16": 1e-3, "float32": 1e-4, "uint8": 1}
"""Quantised results may round to the next step. Other integers must be exact."""


class Result(NamedTuple):
    case: Case
    ours_ms: float
    peer_ms: float
    is_right: bool

    @property
    def ratio(self):
        return self.ours_ms / self.peer_ms

    def __str__(self):
        verdict = "" if self.is_right else " **wrong**"
        return f"{self.case} | {self.ours_ms:.3f} | {self.peer_ms:.3f} | {self.ratio:.2f}{verdict}"


def build(case):
    """The model, and its inputs by name."""
    graph, random, inputs = clinfer.Graph(opset=case.opset), np.random.default_rng(0), {}

    def operand(given):
        if not isinstance(given, Random):
            return given
        if given.is_constant:
            return given.draw(random)
        inputs[name := f"x{len(inputs)}"] = given.draw(random)
        return graph.input(name, given.shape, given.dtype)

    results = graph.multi_op(case.op, *map(operand, case.inputs), outputs=case.outputs, **case.attributes)
    return graph.to_onnx({f"y{i}": result for i, result in enumerate(results)}), inputs


def onnx_runtime(model, inputs):
    """A call that allocates nothing, and the outputs that it gives."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = len(os.sched_getaffinity(0)), 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    outputs = dict(zip(names, session.run(names, inputs), strict=True))
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    for name, array in outputs.items():
        binding.bind_ortvalue_output(name, onnxruntime.OrtValue.ortvalue_from_numpy(array.copy()))
    return lambda: session.run_with_iobinding(binding), outputs


def compare(runtime, case, arguments):
    model, inputs = build(case)
    peer, expected = onnx_runtime(model, inputs)
    network = runtime.load_network(model, name="case")
    with network.bind({name: array.shape for name, array in inputs.items()}) as io:
        for name, array in inputs.items():
            io.inputs[name][...] = array
        times = take_turns({"ours": io.run, "peer": peer}, arguments.rounds, arguments.seconds)
        is_right = all(
            distance(io.outputs, {name: array}) <= TOLERANCES.get(array.dtype.name, 0)
            for name, array in expected.items()
        )
        if arguments.profile:
            with network.profile() as profile:
                for _ in range(9):
                    io.run()
            print(profile.table())
    network.unload()
    return Result(case, times["ours"], times["peer"], is_right)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help='take the cases whose "family: case" has this')
    parser.add_argument("--each", action="store_true", help="print each case as it is timed")
    parser.add_argument("--profile", action="store_true", help="print the times of each case's kernels")
    parser.add_argument("--device", help="as for the server")
    parser.add_argument("--portable", action="store_true", help="as for the server")
    parser.add_argument("--seconds", type=float, default=0.02, help="for each contender in each round")
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def main():
    arguments, families = parse_arguments(), {}
    with Runtime(backends=["opencl"], device=arguments.device, portable=arguments.portable) as runtime:
        for family, cases in FAMILIES.items():
            for case in (case for case in cases if re.search(arguments.pattern, f"{family}: {case}")):
                families.setdefault(family, []).append(result := compare(runtime, case, arguments))
                if arguments.each:
                    print(f"| {result} |", flush=True)
    print("\n| family | cases | mean ratio | worst case | ms | peer's ms | ratio |\n" + "| --- " * 7 + "|")
    for family, results in families.items():
        worst = max(results, key=lambda result: (not result.is_right, result.ratio))
        print(f"| {family} | {len(results)} | {geometric_mean(r.ratio for r in results):.2f} | {worst} |")
    if not all(result.is_right for results in families.values() for result in results):
        raise SystemExit("some outputs are wrong")


if __name__ == "__main__":
    main()
